"""Preference losses and their reference, in a loop of one's own."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import padless
from helpers import pairs, write_rows
from padless.objectives import weights
from padless.objectives.table import Table
from padless.util.extensions import is_installed
from pair_helpers import pair_loss, preference_rows, reward_loss
from tiny_models import gradient, tiny_model

pytestmark = pytest.mark.quick

ROWS = preference_rows(7)


def steps_of(numbers, rows=ROWS, dataset=(), **keys):
    dataset = {"path": write_rows("a.jsonl", rows), "max_seq_len": 64, **dict(dataset)}
    return padless.Steps("preference", numbers, dataset, **{"global_batch_size": 7, "microbatch_size": 1, **keys})


def backward(model, steps):
    losses = [model(microbatch).loss for microbatch in steps_first(steps)]
    for loss in losses:
        loss.backward()
    return sum(losses).item()


def steps_first(steps):
    return next(iter(steps))[:]


def move(model):
    torch.manual_seed(1)
    for each in model.parameters():
        each.data += 0.03 * torch.randn_like(each) * each.requires_grad


def assert_same(found, model, expected, plain):
    expected.backward()
    assert found == pytest.approx(expected.item(), rel=1e-4)
    assert (gradient(model) - gradient(plain)).norm() < 1e-4 * gradient(plain).norm()


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("llama", {}),
        ("gemma2", {"beta": 0.5, "label_smoothing": 0.2, "sft_alpha": 0.3}),
        ("granite", {"loss_type": "ipo"}),
        ("gpt2", {"loss_type": "simpo", "beta": 2.0}),
        ("qwen3", {"loss_type": "orpo"}),
    ],
)
@pytest.mark.parametrize("ranks", [1, 8])
def test_loss_and_gradient_are_those_of_each_answer_alone(numbers, architecture, keys, ranks):
    dropout = {"resid_pdrop" if architecture == "gpt2" else "attention_dropout": 0.3}
    inner = tiny_model(architecture, **dropout)
    reference, model = copy.deepcopy(inner).eval(), padless.FlatDPO(inner, **keys).train()
    by_rank = [steps_of(numbers, rank=rank, world_size=ranks) for rank in range(ranks)]
    model.compute_reference(*by_rank)
    move(model)
    plain = copy.deepcopy(inner).eval()
    found = sum(backward(model, steps) for steps in by_rank) / ranks
    for each in model.parameters():
        each.grad /= ranks
    assert_same(found, model, sum(pair_loss(plain, reference, row, **keys) for row in ROWS) / 7, plain)


def test_a_prompt_is_computed_once_and_a_rows_weight_scales_its_pair(numbers):
    rows = [{"prompt": "9 " * 20 + "4", "chosen": "5", "rejected": "6", "sure": 3}]
    model = padless.FlatDPO(tiny_model("llama"))
    model.compute_reference(steps := steps_of(numbers, rows, {"weight_field": "sure"}))
    output = model(steps_first(steps)[0])
    assert output.computed_tokens == 21 + 2 + 2
    assert output.loss.item() == pytest.approx(3 * 0.693147, rel=1e-4)


@pytest.mark.parametrize(("architecture", "pad"), [("llama", None), ("qwen3", 2), ("gpt2", 0)])
def test_a_reward_model_scores_as_transformers_does(numbers, architecture, pad):
    inner = AutoModelForSequenceClassification.from_config(
        tiny_model(architecture, num_labels=1, pad_token_id=pad).config
    )
    plain, model = copy.deepcopy(inner), padless.FlatReward(inner).train()
    found = backward(model, steps_of(numbers))
    assert model.scorer.abilities.shares_prefixes
    assert_same(found, model, sum(reward_loss(plain, row) for row in ROWS) / 7, plain)


@pytest.fixture
def written(monkeypatch):
    """The number of log-probabilities in each write to the cache."""
    counts, write = [], Table.write
    monkeypatch.setattr(Table, "write", lambda *given: counts.append(len(given[2])) or write(*given))
    return counts


def test_the_reference_is_cached_by_data_weights_and_precision_and_a_killed_pass_goes_on(numbers, written):
    def computed(inner, rows=ROWS, **keys):
        written.clear()
        padless.FlatDPO(inner, **keys).compute_reference(steps_of(numbers, rows))
        return sum(written)

    assert computed(tiny_model("llama")) == 14
    assert computed(tiny_model("llama"), beta=0.7) == 0
    (file,) = Path("cache/references").glob("*/*/*.v2")
    file.write_bytes(file.read_bytes()[:-40])
    assert computed(tiny_model("llama")) == 4
    assert computed(tiny_model("llama"), preference_rows(8)) == 2
    assert computed(tiny_model("llama", rms_norm_eps=0.1)) == 14
    assert computed(tiny_model("llama", initializer_range=0.1)) == 14
    with torch.autocast("cpu", torch.bfloat16):
        assert computed(tiny_model("llama")) == 14


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("has_cache", [False, True])
def test_a_resumed_loop_has_the_original_reference(tiny, numbers, monkeypatch, lora, has_cache):
    if lora and not is_installed("peft"):
        pytest.skip("needs peft")

    def build():
        inner = AutoModelForCausalLM.from_pretrained(tiny)
        if lora:
            from peft import LoraConfig, get_peft_model

            monkeypatch.setattr(weights, "loaded", None)
            inner = get_peft_model(inner, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
        return padless.FlatDPO(inner), steps_of(numbers)

    first, steps = build()
    first.compute_reference(steps)
    move(first)
    state, expected = steps.state_dict(), backward(first, steps)
    if not has_cache:
        shutil.rmtree("cache/references")
    resumed, steps = build()
    resumed.load_state_dict(first.state_dict())
    steps.load_state_dict(state)
    resumed.compute_reference(steps)
    assert backward(resumed, steps) == pytest.approx(expected, rel=1e-5)
    assert abs(expected - 0.693147) > 0.005
    assert torch.allclose(gradient(resumed), gradient(first), atol=1e-5)

    careless, steps = build()
    careless.load_state_dict(first.state_dict())
    careless.compute_reference(steps)
    steps.load_state_dict(state)
    with pytest.raises(padless.PadlessError, match="another reference"):
        steps_first(steps)


def test_a_named_reference_is_used(tiny, numbers):
    inner = tiny_model("llama")
    plain, model = copy.deepcopy(inner), padless.FlatDPO(inner, reference_model_name_or_path=tiny)
    model.compute_reference(steps := steps_of(numbers))
    reference = AutoModelForCausalLM.from_pretrained(tiny)
    assert_same(backward(model, steps), model, sum(pair_loss(plain, reference, row) for row in ROWS) / 7, plain)


def test_what_does_not_go_together_is_refused_with_the_remedy(numbers):
    (microbatch, *_) = steps_first(steps_of(numbers))
    with pytest.raises(padless.PadlessError, match="FlatDPO"):
        padless.FlatModel(tiny_model("llama"))(microbatch)
    with pytest.raises(padless.PadlessError, match="compute_reference"):
        padless.FlatDPO(tiny_model("llama"))(microbatch)
    plain = {"path": write_rows("b.jsonl", pairs(2)), "max_seq_len": 64}
    with pytest.raises(padless.PadlessError, match="padless_preference"):
        backward(padless.FlatDPO(tiny_model("llama")), padless.Steps("finetuning", numbers, plain, global_batch_size=2))
    with pytest.raises(padless.PadlessError, match="Did you mean `dpo`"):
        padless.FlatDPO(tiny_model("llama"), loss_type="dpoo")


def hinge(chosen, rejected, keys):
    return (keys.beta - chosen.log_prob + rejected.log_prob).relu()


hinge.needs_reference = False


def test_another_package_adds_a_loss(numbers, monkeypatch):
    Path("extra-1.dist-info").mkdir()
    Path("extra-1.dist-info/METADATA").write_text("Name: extra\nVersion: 1\n")
    Path("extra-1.dist-info/entry_points.txt").write_text(f"[padless_preference_losses]\nhinge = {__name__}:hinge\n")
    monkeypatch.syspath_prepend(Path.cwd())
    inner = tiny_model("llama")
    low, high = (
        backward(padless.FlatDPO(inner, loss_type="hinge", beta=beta), steps_of(numbers)) for beta in (500, 503)
    )
    assert high - low == pytest.approx(3, abs=1e-3)
