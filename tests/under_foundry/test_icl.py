"""Foundry's in-context tasks and other padded batches, which `padless_causal_lm` runs as trees."""

import random

import pytest
import torch
from composer import Trainer
from composer.core import Callback
from composer.metrics import LanguageCrossEntropy
from composer.models import HuggingFaceModel
from llmfoundry.eval.metrics import InContextLearningLMAccuracy
from llmfoundry.utils.builders import build_composer_model, build_icl_evaluators

import padless
from helpers import ROOT, make_number_tokenizer, pairs, run_config, sweep, words, write_rows
from runs import launch, train
from tiny_models import tiny_model, with_reference

SHOTS = words(range(100, 120))


def write_task(kind, *, ending="", **keys):
    """`ending` is put after the first question, which only the first rank gets."""
    draw = random.Random(0)

    def text(longest):
        return words(draw.randrange(3, 500) for _ in range(draw.randint(1, longest)))

    rows = []
    for number in range(6):
        question, options, answer = text(6) + (ending if number == 0 else ""), [text(3) for _ in range(3)], text(2)
        by_kind = {
            "multiple_choice": {"query": question, "choices": options, "gold": number % 3},
            "schema": {"context_options": options, "continuation": answer, "gold": number % 3},
            "language_modeling": {"context": question, "continuation": answer},
            "generation_task_with_answers": {"context": question, "answer": answer, "aliases": []},
        }
        rows.append(by_kind[kind])
    task = {"label": kind, "dataset_uri": write_rows(f"{kind}.jsonl", rows), "icl_task_type": kind}
    return {**task, "num_fewshot": [1], "prompt_string": SHOTS, **keys}


class Answers(Callback):
    """Keeps the logits of every continuation, or the generated texts, and counts the tokens computed."""

    def __init__(self):
        self.logits, self.texts, self.tokens = [], [], 0

    def eval_before_forward(self, state, logger):
        self._calls = []
        embeddings = state.model.model.get_input_embeddings()
        self._hook = embeddings.register_forward_pre_hook(lambda _, inputs: self._calls.append(inputs[0].numel()))

    def eval_after_forward(self, state, logger):
        self._hook.remove()
        self.tokens += self._calls[-1]  # Any before it are the start-up check's.
        if state.batch["mode"] == "generate":
            self.texts += state.outputs
            return
        for logits, indices in zip(state.outputs, state.batch["continuation_indices"], strict=True):
            self.logits.append(logits[indices - 1])


def evaluate(model, tokenizer, task):
    (evaluator,), _ = build_icl_evaluators([dict(task)], tokenizer, 64, 9)
    answers = Answers()
    trainer = Trainer(model=model, callbacks=answers, progress_bar=False)
    trainer.eval(evaluator)
    answers.scores = {
        name: float(metric.compute()) for name, metric in trainer.state.eval_metrics[evaluator.label].items()
    }
    trainer.close()
    return answers


def assert_scores_as_stock(folder, tokenizer, task, *, metrics=(), **keys):
    """Returns padless's tokens over the stock model's."""
    sides = []
    for name, more in (("padless_causal_lm", keys), ("hf_causal_lm", {})):
        model = build_composer_model(name, {"pretrained_model_name_or_path": folder, **more}, tokenizer)
        model.val_metrics.update({type(metric).__name__: metric for metric in metrics})
        sides.append(evaluate(model, tokenizer, task))
    ours, stock = sides
    assert stock.scores
    assert stock.logits or all(stock.texts)
    assert ours.scores == pytest.approx(stock.scores, rel=1e-5)
    assert ours.texts == stock.texts
    torch.testing.assert_close(ours.logits, stock.logits, atol=1e-4, rtol=1e-4)
    return ours.tokens / stock.tokens


@pytest.mark.parametrize("kind", ["multiple_choice", "schema", "language_modeling"])
def test_a_task_has_the_stock_scores_from_a_fraction_of_the_tokens(tiny, numbers, kind):
    assert assert_scores_as_stock(tiny, numbers, write_task(kind)) < 0.25


def test_a_generation_task_has_the_stock_answers(tiny, numbers):
    assert assert_scores_as_stock(tiny, numbers, write_task("generation_task_with_answers")) == 1


def test_without_sharing_only_the_padding_is_left_out(tiny, numbers):
    assert 0.4 < assert_scores_as_stock(tiny, numbers, write_task("multiple_choice"), share_prefixes=False) < 0.6


def test_a_pad_token_that_begins_and_parts_the_shots_is_masked_as_foundry_masks_it(tiny):
    tokenizer = make_number_tokenizer(template="</s> $A")
    assert assert_scores_as_stock(tiny, tokenizer, write_task("multiple_choice", example_delimiter=" </s> ")) < 0.25


def test_a_batch_that_predicts_from_the_pad_token_is_computed_whole(tiny, numbers, caplog):
    task = write_task("multiple_choice", ending=" </s>", num_fewshot=[0])
    assert 0.5 < assert_scores_as_stock(tiny, numbers, task) < 0.7  # One batch of two.
    assert "`pad_tok_id`" in caplog.text


class ContextLikelihood(InContextLearningLMAccuracy):
    """Reads logits that Foundry's own metrics do not."""

    def update(self, batch, outputs, labels):
        self.correct += outputs[:, 5].log_softmax(-1).gather(1, labels[:, 5:6]).sum()
        self.total += len(outputs)


@pytest.mark.parametrize(("metric", "is_shared"), [(ContextLikelihood, True), (LanguageCrossEntropy, False)])
def test_other_metrics_get_the_logits_that_they_read(tiny, numbers, metric, is_shared):
    task = write_task("language_modeling", metric_names=[metric.__name__])
    assert (assert_scores_as_stock(tiny, numbers, task, metrics=[metric()]) < 1) == is_shared


def test_an_evaluation_whose_labels_hold_padding_has_the_stock_logits():
    model, reference = with_reference("llama")
    tokens = torch.tensor([[5, 6, 7, 0, 0], [5, 6, 8, 9, 10]])

    def logits(wrapper):
        return wrapper.eval().eval_forward({"input_ids": tokens, "attention_mask": tokens != 0, "labels": tokens + 0})

    stock = HuggingFaceModel(reference, use_logits=True, shift_labels=True)
    torch.testing.assert_close(logits(padless.CausalLM(model)), logits(stock))


def test_a_model_that_leaks_runs_its_padded_batches_as_they_are(caplog):
    model, tokens = tiny_model("llama").eval(), torch.tensor([[5, 6, 7, 0, 0], [5, 6, 8, 9, 10]])
    model.model.norm.register_forward_hook(lambda _, inputs, hidden: hidden + hidden.roll(1, 1))
    batch = {"input_ids": tokens, "attention_mask": tokens != 0}
    expected = model(**batch).logits
    assert torch.equal(padless.CausalLM(model)(batch).logits, expected)
    assert "computed whole" in caplog.text


def padded_run(folder, name, **keys):
    rows = [{**row, "prompt": f"{SHOTS} {row['prompt']}"} for row in pairs(8)]
    config = run_config(folder, {"path": write_rows("a.jsonl", rows)}, callbacks={"padless_monitor": {}}, **keys)
    config["model"]["name"], config["train_loader"]["collator"] = name, "padded"
    return config


def assert_trains_as_stock(ours, stock):
    assert ours.losses == pytest.approx(stock.losses, rel=1e-4)
    computed, real = (ours.values(f"padless/tokens/{name}") for name in ("computed", "real"))
    assert sum(computed) == sum(real) - 4 * 20  # Each of four microbatches has the shots twice.
    assert sum(stock.values("padless/tokens/computed")) > sum(real)


def test_padded_training_has_the_stock_losses_and_the_monitor_counts_its_trees(tiny):
    assert_trains_as_stock(*(train(padded_run(tiny, name), name) for name in ("padless_causal_lm", "hf_causal_lm")))


@pytest.mark.parametrize(
    ("version", "eval_first"), sweep([("1", True), ("1", False), ("2", True), ("2", False)], always=[("1", True)])
)
def test_fsdp_ranks_check_together_though_one_computes_its_first_task_batch_whole(tiny, version, eval_first):
    task = write_task("multiple_choice", ending=" </s>", num_fewshot=[0], batch_size=3)
    keys = {"icl_tasks": [task], "eval_first": eval_first}
    stock = train(padded_run(tiny, "hf_causal_lm", **keys), "stock")
    fsdp = {"activation_checkpointing": True, "mixed_precision": "FULL"}
    keys.update(fsdp_config=fsdp, dist_timeout=60, code_paths=[str(ROOT / "tests" / "as_on_gpus.py")])
    ours = launch(padded_run(tiny, "padless_causal_lm", **keys), 2, FSDP_VERSION=version)
    assert_trains_as_stock(ours, stock)
    accuracy = "metrics/multiple_choice/0-shot/InContextLearningMultipleChoiceAccuracy"
    assert ours.values(accuracy) == stock.values(accuracy) != []
