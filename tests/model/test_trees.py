"""Microbatches that are budgeted, and computed, as trees."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import sequences, words, write_rows
from padless import FlatModel, Steps
from padless.verify.memory import peak_bytes
from tiny_models import (
    RELATED,
    assert_same_as_alone,
    example,
    flat_batch,
    gradient,
    loss_alone,
    tiny_model,
    with_reference,
)


@st.composite
def forests(draw):
    """Each sequence goes on from any point of an earlier one, or repeats it, or ends within it."""
    found = [[]]
    for _ in range(draw(st.integers(1, 9))):
        parent = draw(st.sampled_from(found))
        kept = parent[: draw(st.sampled_from([len(parent), len(parent) // 2, len(parent) - 1]))]
        found.append(
            (kept + draw(st.lists(st.integers(3, 5), max_size=14)) + [7, 8])[
                : max(2, len(kept) + draw(st.sampled_from([0, 1, 16])))
            ]
        )
    examples = [(each, [token if draw(st.booleans()) else -100 for token in each]) for each in found[1:]]
    return [*examples, example([9, 10], 1)]


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@settings(max_examples=20)
@given(forests())
def test_any_forest_has_the_loss_and_gradient_of_each_example_alone(architecture, examples):
    model, reference = with_reference(architecture)
    assert_same_as_alone(FlatModel(model), reference, examples)


def test_tokens_after_the_last_label_are_not_computed():
    model, reference = with_reference("llama")
    examples = [(list(range(3, 43)), [-100] * 5 + [8, 9] + [-100] * 33), example([5, 6, 7], 1)]
    assert assert_same_as_alone(FlatModel(model), reference, examples).computed_tokens == 7 + 3


def step_behind_a_prefix(tokenizer, count, prefix=100, **keys):
    rows = [{"prompt": words([*range(10, 10 + prefix), 3 + row % 500]), "response": "5"} for row in range(count)]
    dataset = {"path": write_rows(f"{count}.jsonl", rows), "max_seq_len": 2 * prefix}
    return next(
        iter(Steps("finetuning", tokenizer, dataset, **{"global_batch_size": count, "microbatch_size": 1, **keys}))
    )


@pytest.mark.parametrize(("count", "computed"), [(32, [196]), (64, [196, 196])])
def test_the_budget_counts_tokens_computed_and_a_larger_tree_repeats_its_prefix(numbers, count, computed):
    model, reference = with_reference("llama")
    wrapped, step = FlatModel(model), step_behind_a_prefix(numbers, count)
    outputs = [wrapped(each) for each in step]
    assert [each.computed_tokens for each in outputs] == computed
    examples = [pair for each in step for pair in zip(sequences(each), sequences(each, "labels"), strict=True)]
    (sum(each.loss for each in outputs) + loss_alone(reference, examples)).backward()
    assert (gradient(model) - gradient(reference)).norm() < 1e-4 * gradient(reference).norm()


def test_a_model_that_will_not_share_gets_no_such_microbatch_and_always_makes_it_share(numbers, caplog):
    careful = FlatModel(tiny_model("llama", attention_dropout=0.1)).train()
    assert len(step_behind_a_prefix(numbers, 32)) == 32
    assert "`share_prefixes: always`" in caplog.text
    assert "would save 94%" in caplog.text
    always = FlatModel(careful.model, share_prefixes="always")
    (microbatch,) = step_behind_a_prefix(numbers, 32)
    assert always(microbatch).loss != always(microbatch).loss
    assert always(flat_batch(RELATED)).computed_tokens == 44
    assert len(step_behind_a_prefix(numbers, 32, model=careful)) == 32
    assert len(step_behind_a_prefix(numbers, 32, model=careful.eval(), evaluation=True)) == 1


@pytest.mark.parametrize(("lora_dropout", "microbatches"), [(0.1, 32), (0.0, 1)])
def test_the_loader_and_a_peft_model_agree_on_whether_dropout_is_on(numbers, caplog, lora_dropout, microbatches):
    peft = pytest.importorskip("peft")
    # As after `from_pretrained`, the model is in eval mode, and only the modules that PEFT adds are training.
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=lora_dropout)
    wrapped = FlatModel(peft.get_peft_model(tiny_model("llama", attention_dropout=0.1).eval(), config))
    step = step_behind_a_prefix(numbers, 32, model=wrapped)
    assert len(step) == microbatches
    assert max(wrapped(microbatch).computed_tokens for microbatch in step) <= 200
    assert "more memory than its budget" not in caplog.text
    assert len(step_behind_a_prefix(numbers, 32, model=wrapped.train())) == 32
    (microbatch,) = step_behind_a_prefix(numbers, 32, model=wrapped.eval())
    assert wrapped(microbatch).computed_tokens == 196


def test_ranks_are_balanced_by_their_trees_and_make_as_many_microbatches(numbers):
    wrapped = FlatModel(tiny_model("llama"))
    by_rank = [step_behind_a_prefix(numbers, 130, rank=rank, world_size=4) for rank in range(4)]
    assert [len(step) for step in by_rank] == [1] * 4
    assert max(wrapped(step[0]).computed_tokens for step in by_rank) == 100 + 3 * 33


def test_a_tree_takes_no_more_memory_than_a_row_of_as_many_tokens(numbers):
    wrapped = FlatModel(tiny_model("llama"))
    (tree,) = step_behind_a_prefix(numbers, 120, prefix=400)
    row = flat_batch([example([3 + at % 500 for at in range(760)], 760 - 240)])
    assert wrapped(tree).computed_tokens == wrapped(row).computed_tokens
    peaks = [
        peak_bytes(lambda batch=batch: wrapped(batch).loss.backward(), torch.device("cpu")) for batch in (tree, row)
    ]
    assert peaks[0] < 1.1 * peaks[1]
