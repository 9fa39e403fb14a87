"""An objective of one's own, over groups of three sequences."""

import copy
import random

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

import padless
from padless.batching.collators import PaddingFree
from padless.batching.metadata import METADATA, StepCounts, with_metadata
from padless.batching.microbatches import Splitter
from padless.batching.rank_batches import make_batch
from padless.data.examples.encoded import Example
from padless.verify.memory import peak_bytes
from tiny_models import UNRELATED, example, flat_batch, gradient, loss_alone, tiny_model, with_reference

MAX_SEQ_LEN = 32


def draw_groups(count):
    """Each group is a prompt, three answers with the best first, and a weight."""
    draw = random.Random(0)

    def tokens(least, most):
        return [draw.randrange(3, 512) for _ in range(draw.randint(least, most))]

    return [(tokens(16, 24), [tokens(2, 8) for _ in range(3)], 1.0 + number % 3) for number in range(count)]


GROUPS = draw_groups(5)


def as_example(prompt, answers, weight):
    tokens = np.concatenate([prompt, *answers])
    starts = np.cumsum([len(prompt), *map(len, answers)])[1:-1]
    forks = tuple((int(start), len(prompt)) for start in starts)
    return Example(tokens, np.arange(len(tokens)) >= len(prompt), np.full(len(tokens), weight, np.float32), forks)


def microbatches_by_rank(model, ranks, size):
    collator = PaddingFree(None, None)
    split = Splitter(collator, MAX_SEQ_LEN, finds_prefixes=True)
    batches = []
    for rank in range(ranks):
        examples = [as_example(*group) for group in GROUPS[rank::ranks]]
        batches.append(make_batch(examples, [0] * len(examples), collator, keeps_groups_whole=True))
    step = StepCounts(*np.sum([batch[METADATA].own_counts for batch in batches], axis=0).tolist())
    options = model.layout_options()
    return [split(with_metadata(batch, step=step), size, options, loss_scale=ranks) for batch in batches]


def assert_same_gradient(model, ranks, size, plain, expected):
    by_rank = microbatches_by_rank(model, ranks, size)
    # DDP would average the ranks' gradients.
    loss = sum(model(microbatch).loss for microbatches in by_rank for microbatch in microbatches) / ranks
    loss.backward()
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert (gradient(model) - gradient(plain)).norm() < 1e-4 * gradient(plain).norm()


def logprobs_alone(model, prompt, answer):
    logits = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer]


def best_of_three(scores):
    ranking = scores.sequence_logprobs.view(-1, 3).log_softmax(1)
    return -ranking[:, 0].sum() / scores.step_groups, {"ranking": ranking.detach()}


best_of_three.mean_over = "groups"


@pytest.mark.parametrize(("ranks", "size"), [(1, 100), (1, 1), (2, 2), (7, 1)])
def test_a_mean_over_groups_has_the_plain_gradient_on_any_ranks_and_microbatches(ranks, size):
    inner, plain = with_reference("llama")
    expected = 0
    for prompt, answers, _ in GROUPS:
        sums = torch.stack([logprobs_alone(plain, prompt, answer).sum() for answer in answers])
        expected = expected - sums.log_softmax(0)[0] / len(GROUPS)
    assert_same_gradient(padless.FlatModel(inner, objective=best_of_three), ranks, size, plain, expected)


@pytest.mark.parametrize("is_chunked", [True, False])
@pytest.mark.parametrize(("ranks", "size"), [(1, 100), (7, 1)])
def test_a_plain_function_gets_each_targets_logprob_weight_sequence_and_group(ranks, size, is_chunked):
    def policy_loss(scores):
        advantages = 1.0 - (torch.arange(len(scores.group)) - 3 * scores.group)
        return -(advantages[scores.sequence] * scores.weights * scores.logprobs).sum() / scores.step_targets

    inner, plain = with_reference("llama")
    if not is_chunked:
        for model in (inner, plain):
            model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 1.5)
    total = 0
    for prompt, answers, weight in GROUPS:
        for advantage, answer in zip((1, 0, -1), answers, strict=True):
            total = total - advantage * weight * logprobs_alone(plain, prompt, answer).sum()
    targets = sum(len(answer) for _, answers, _ in GROUPS for answer in answers)
    assert_same_gradient(padless.FlatModel(inner, objective=policy_loss), ranks, size, plain, total / targets)


def test_an_objective_may_read_a_classifiers_score():
    def squared_score(scores):
        return scores.score.square().sum() / scores.step_sequences

    squared_score.needs = "score"
    inner = AutoModelForSequenceClassification.from_config(tiny_model("llama", num_labels=1).config)
    plain = copy.deepcopy(inner)
    sequences = [prompt + answer for prompt, answers, _ in GROUPS for answer in answers]
    expected = torch.cat([plain(input_ids=torch.tensor([tokens])).logits for tokens in sequences]).square().mean()
    assert_same_gradient(padless.FlatModel(inner, objective=squared_score), 7, 1, plain, expected)


def test_a_prompt_is_computed_once_and_the_objectives_outputs_are_returned():
    model = padless.FlatModel(tiny_model("llama"), objective=best_of_three)
    ((microbatch,),) = microbatches_by_rank(model, 1, 100)
    output = model(microbatch)
    assert isinstance(output, padless.FlatOutput)
    assert output.computed_tokens == sum(len(as_example(*group).tokens) for group in GROUPS)
    torch.testing.assert_close(output.objective_outputs["ranking"], (-output.sequence_losses).view(5, 3).log_softmax(1))


def test_filler_gives_every_weight_a_zero_gradient_even_under_a_mean():
    model = padless.FlatModel(tiny_model("llama"), objective=lambda scores: scores.logprobs.mean())
    (filler,) = microbatches_by_rank(model, 7, 1)[-1]
    loss = model(filler).loss
    loss.backward()
    assert loss == 0
    assert all(weight.grad is not None and not weight.grad.any() for weight in model.parameters())


def test_a_batch_made_by_hand_is_a_step_by_itself():
    inner, plain = with_reference("llama")
    model = padless.FlatModel(inner, objective=lambda scores: -scores.logprobs.sum() / scores.step_targets)
    torch.testing.assert_close(model(flat_batch(UNRELATED)).loss, loss_alone(plain, UNRELATED))


def test_the_built_in_objectives_refuse_groups_of_three():
    for model, remedy in (
        (padless.FlatModel(tiny_model("llama")), "FlatDPO"),
        (padless.FlatDPO(tiny_model("llama"), loss_type="simpo"), "padless_preference"),
    ):
        ((microbatch,),) = microbatches_by_rank(model, 1, 100)
        with pytest.raises(padless.PadlessError, match=remedy):
            model(microbatch)


def needs_too_much(scores):
    return scores.logprobs.sum()


needs_too_much.needs = "logits"


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (3, "must be a function"),
        ("dpo", "no objective named `dpo`. Name one of your own as `module:function`"),
        ("math:loss", "Cannot import the objective `math:loss`"),
        (needs_too_much, "`needs` is one of"),
        (best_of_three, "keeps each group in one"),
        (lambda scores: scores.logprobs, r"a tensor of the shape \[25\]"),
        (lambda scores: scores.score.sum(), "reads `score`, which was not computed"),
    ],
)
def test_a_mistake_in_an_objective_is_named(objective, message):
    with pytest.raises(padless.PadlessError, match=message):
        padless.FlatModel(tiny_model("llama"), objective=objective)(flat_batch(UNRELATED))


def test_an_objective_is_not_silently_replaced_by_the_stock_loss_of_a_padded_batch():
    model, tokens = padless.FlatModel(tiny_model("llama"), objective=lambda scores: 0), torch.ones(2, 3).long()
    with pytest.raises(padless.PadlessError, match="collator: padding_free"):
        model({"input_ids": tokens, "labels": tokens})


@pytest.mark.parametrize("is_chunked", [True, False])
@pytest.mark.parametrize("architecture", ["granite", "gemma2"])
def test_entropy_and_a_temperature_have_the_plain_gradient(architecture, is_chunked, monkeypatch):
    class WithBonus(padless.Objective):
        needs, temperature = "logprobs+entropy", 0.7

        def __call__(self, scores):
            return -(scores.logprobs + scores.entropy.square()).sum() / scores.step_targets

    monkeypatch.setattr("padless.model.loss._CHUNK_LOGITS", {"cpu": 1})
    inner, plain = with_reference(architecture)
    if not is_chunked:
        for model in (inner, plain):
            model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 1.5)
    terms = []
    for prompt, answers, _ in GROUPS:
        for answer in answers:
            logits = plain(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            distribution = torch.distributions.Categorical(logits=logits / 0.7)
            terms.append(distribution.log_prob(torch.tensor(answer)) + distribution.entropy().square())
    assert_same_gradient(padless.FlatModel(inner, objective=WithBonus), 7, 1, plain, -torch.cat(terms).mean())


@pytest.mark.parametrize(
    "objective",
    [
        lambda scores: scores.logprobs.max(),
        lambda scores: (scores.logprobs / scores.logprobs.std()).sum() + 1,
        lambda scores: (torch.ones(()), {"mean": scores.logprobs.mean(), "count": 1}),
    ],
)
def test_filler_adds_nothing_whatever_the_objective_makes_of_it(objective):
    model = padless.FlatModel(tiny_model("llama"), objective=objective)
    (filler,) = microbatches_by_rank(model, 7, 1)[-1]
    output = model(filler)
    output.loss.backward()
    assert not any([output.loss, *(output.objective_outputs or {}).values()])
    assert all(weight.grad is not None and not weight.grad.any() for weight in model.parameters())


def test_memory_does_not_grow_with_targets_times_vocabulary(monkeypatch):
    def objective(scores):
        return (scores.entropy - scores.logprobs).sum()

    objective.needs = "logprobs+entropy"
    monkeypatch.setattr("padless.model.loss._CHUNK_LOGITS", {"cpu": 1})
    model = padless.FlatModel(tiny_model("llama", vocab_size=20_000, num_hidden_layers=1), objective=objective)
    batch = flat_batch([example(list(range(3 + row, 103 + row)), 1) for row in range(10)])
    model(batch)
    all_logits = 990 * 20_000 * 4
    assert peak_bytes(lambda: model(batch).loss.backward(), torch.device("cpu")) < all_logits / 4
