"""Shared prefixes through convolutions and recurrent layers, and under a router's loss."""

import copy
import functools
import inspect
import sys
import threading

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

import fused_scans
import padless
from architectures import EXAMPLES, build, error_of
from helpers import sweep, words, write_rows
from padded_calls import ROWS, assert_same_call, pad
from padless import FlatModel, PadlessError, Steps
from padless.model.padded.model_patch import patch_of
from padless.verify.memory import peak_bytes
from padless.verify.scans import check_mixers
from tiny_models import RELATED, UNRELATED, assert_same_as_alone, example, flat_batch, loss_alone

needs_v5 = pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 has none of these mixers.")

SMALL = {
    "qwen3_5_text": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "kimi_linear": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "nemotron_h": {"time_step_limit": (0.05, 2.0)},  # A least time step must not let padding decay the state.
    "lfm2": {"conv_bias": True},
    "mamba": {"num_hidden_layers": 1},
}
KERNELS = {
    "qwen3_5_text": ("torch_chunk_gated_delta_rule", fused_scans.chunk_gated_delta_rule),
    "nemotron_h": ("mamba2_chunk_scan", fused_scans.mamba_chunk_scan_combined),
}


def with_long_memory(architecture):
    """A new model's state is gone after a few tokens, which would hide one that is lost."""
    model = build(architecture, **SMALL[architecture])
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.constant_(weight, -3.0)
    return model


@functools.cache
def checked(architecture):
    model = with_long_memory(architecture)
    return FlatModel(model), copy.deepcopy(model)


@st.composite
def forests(draw):
    """Nodes of 1 or 2 tokens are shorter than the convolution, and forks fall on, before and after a chunk's end."""
    sequences = [[3 + index * 7 % 400 for index in range(draw(st.sampled_from([11, 19, 70])))]]
    for number in range(draw(st.integers(1, 5))):
        parent = draw(st.sampled_from(sequences))
        fork = draw(st.sampled_from([len(parent), len(parent) - 1, len(parent) - 2, 0, 9, 15, 16, 17, 63, 65]))
        sequences.append((parent[:fork] or [5, 6]) + [410 + number] * draw(st.sampled_from([0, 1, 2, 20])))
    return [example(tokens, 1) for tokens in sequences]


@pytest.mark.parametrize("architecture", [name for name in SMALL if name in transformers.CONFIG_MAPPING])
@settings(max_examples=10)
@given(forests())
def test_any_forest_has_the_loss_and_gradient_of_each_example_alone(architecture, examples):
    wrapped, reference = checked(architecture)
    wrapped.zero_grad()
    reference.zero_grad()
    assert_same_as_alone(wrapped, reference, examples)
    options = wrapped.layout_options()
    assert (options.shares_prefixes, options.unfolds_paths) == (True, architecture == "mamba")


def modeling_file(model):
    return sys.modules[type(model).__module__]


def install_kernel(monkeypatch, model, architecture, change=lambda keywords: keywords):
    """Returns the list to which each call's keywords are added."""
    (name, kernel), calls = KERNELS[architecture], []

    def recording(*arguments, **keywords):
        calls.append(keywords)
        return kernel(*arguments, **change(keywords))

    monkeypatch.setattr(modeling_file(model), name, recording)
    return calls


def two_levels(width):
    """A root, two nodes below it, and `width` leaves below each."""
    root = list(range(20, 30))
    return [example([*root, *[40 + inner] * 3, 50 + leaf, 9], 1) for inner in range(2) for leaf in range(width)]


@needs_v5
@pytest.mark.parametrize(("architecture", "bounds"), [("qwen3_5_text", "cu_seqlens"), ("nemotron_h", "seq_idx")])
def test_a_fused_scan_is_launched_once_for_each_depth_and_once_for_a_flat_row(monkeypatch, architecture, bounds):
    model = with_long_memory(architecture)
    wrapped, reference = FlatModel(model), copy.deepcopy(model)
    expected = [loss_alone(reference, examples) for examples in (two_levels(2), two_levels(10), UNRELATED)]
    calls = install_kernel(monkeypatch, model, architecture)
    wrapped(flat_batch(UNRELATED))
    for examples, loss, launches in zip((two_levels(2), two_levels(10), UNRELATED), expected, (3, 3, 1), strict=True):
        calls.clear()
        assert error_of(wrapped(flat_batch(examples)).loss, loss, model, reference) < 1e-4
        assert len(calls) == launches
    assert calls[0][bounds] is not None


@needs_v5
def test_mamba2s_fused_call_is_never_given_a_tree(monkeypatch):
    model = with_long_memory("nemotron_h")
    wrapped, reference = FlatModel(model).train(), copy.deepcopy(model)
    expected = loss_alone(reference, RELATED)

    def across_sequences(projected, *arguments, **keywords):
        return torch.zeros(*projected.shape[:2], model.config.hidden_size)

    monkeypatch.setattr(modeling_file(model), "mamba2_split_conv1d_scan_combined", across_sequences)
    assert not torch.isclose(loss_alone(reference, RELATED), expected)  # The stock model takes it.
    assert error_of(wrapped(flat_batch(RELATED)).loss, expected, model, reference) < 1e-4
    assert modeling_file(model).mamba2_split_conv1d_scan_combined is across_sequences


def without_gradient_of_states(keywords):
    return {
        name: value.detach() if "initial" in name and value is not None else value for name, value in keywords.items()
    }


@needs_v5
@pytest.mark.parametrize(
    ("change", "unfolds_paths"),
    [(lambda keywords: {**keywords, "cu_seqlens": None}, False), (without_gradient_of_states, True)],
)
def test_under_fsdp_a_scan_is_not_used_in_a_way_in_which_it_is_wrong(monkeypatch, caplog, change, unfolds_paths):
    model = with_long_memory("qwen3_5_text")
    wrapped, reference = FlatModel(model), copy.deepcopy(model)
    expected = loss_alone(reference, RELATED)
    model._is_fsdp_managed_module = True
    install_kernel(monkeypatch, model, "qwen3_5_text", change)
    output = wrapped(flat_batch(RELATED))
    assert error_of(output.loss, expected, model, reference) < 1e-4
    assert (output.computed_tokens, wrapped.layout_options().unfolds_paths) == (44, unfolds_paths)
    assert ("its scan `recording` is" in caplog.text) == unfolds_paths


@needs_v5
def test_a_mixer_that_is_replaced_after_the_check_is_refused():
    model = with_long_memory("lfm2")
    wrapped = FlatModel(model)
    wrapped(flat_batch(RELATED))
    model.model.layers[0].conv.forward = lambda hidden_states, **keywords: hidden_states.cumsum(1)
    with pytest.raises(PadlessError, match="Lfm2ShortConv does not go through `causal_conv1d_forward`"):
        wrapped(flat_batch(RELATED))


@needs_v5
def test_another_threads_model_keeps_its_own_functions():
    model, input_ids, results = with_long_memory("lfm2"), torch.arange(3, 20)[None], []
    other, wrapped = copy.deepcopy(model), FlatModel(model)
    expected, original = other(input_ids).logits, modeling_file(model).causal_conv1d_forward

    def run_other(*_):
        thread = threading.Thread(target=lambda: results.append(other(input_ids).logits))
        thread.start()
        thread.join()

    wrapped(flat_batch(RELATED))
    model.model.layers[0].conv.in_proj.register_forward_hook(run_other)
    wrapped(flat_batch(RELATED))
    assert torch.equal(results[0], expected)
    assert modeling_file(model).causal_conv1d_forward is original


@needs_v5
@pytest.mark.parametrize("architecture", sweep(["qwen3_5_text", "nemotron_h", "lfm2"], always=["qwen3_5_text"]))
def test_lora_under_checkpointing_on_flat_rows_and_patched(architecture):
    model = with_long_memory(architecture)
    model.gradient_checkpointing_enable()
    targets = ["in_proj_qkv", "in_proj", "q_proj"]
    model = get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False)).train()
    model.enable_input_require_grads()
    reference = copy.deepcopy(model)
    assert assert_same_as_alone(FlatModel(model), reference, RELATED).computed_tokens == 44
    assert_same_call(padless.patch(model), reference, pad(ROWS, "right", has_labels=True))
    assert patch_of(model).counts.computed < patch_of(model).counts.fed


@needs_v5
@pytest.mark.parametrize("architecture", sweep(list(SMALL), always=["nemotron_h"]))
def test_a_model_in_bf16_still_shares_wholly(architecture, fast_bfloat16):
    model = with_long_memory(architecture)
    expected, wrapped = loss_alone(model, RELATED), FlatModel(model.bfloat16())
    output = wrapped(flat_batch(RELATED))
    torch.testing.assert_close(output.loss, expected, atol=0, rtol=0.02)
    assert (output.computed_tokens, wrapped.layout_options().unfolds_paths) == (44, architecture == "mamba")


def test_the_budget_of_a_model_that_unfolds_paths_counts_every_token_that_is_fed(numbers):
    rows = [{"prompt": words([*range(10, 40), 50 + row]), "response": "5"} for row in range(12)]
    dataset = {"path": write_rows("rows.jsonl", rows), "max_seq_len": 100}
    wrapped = FlatModel(with_long_memory("mamba")).train()
    step = next(iter(Steps("finetuning", numbers, dataset, global_batch_size=12, microbatch_size=1)))
    assert [wrapped(microbatch).computed_tokens for microbatch in step] == [30 + 3 * 3] * 4
    tree, row = step[0], flat_batch([example(list(range(3, 103)), 94)])
    peaks = [
        peak_bytes(lambda batch=batch: wrapped(batch).loss.backward(), torch.device("cpu")) for batch in (tree, row)
    ]
    assert peaks[0] < 1.1 * peaks[1]


@pytest.mark.parametrize("architecture", sweep(["mixtral", "qwen3_moe", "olmoe", "granitemoe"], always=["mixtral"]))
def test_the_routers_loss_counts_a_shared_token_once_for_each_sequence(architecture):
    model = build(architecture, output_router_logits=True, router_aux_loss_coef=0.5)
    reference, batch = copy.deepcopy(model), pad([tokens for tokens, _ in EXAMPLES], "right")
    wrapped = FlatModel(model).train()
    wrapped.scorer.token_multiple = 16
    output = wrapped(flat_batch(EXAMPLES))
    assert output.computed_tokens < batch["attention_mask"].sum()
    assert error_of(output.router_loss, 0.5 * reference(**batch).aux_loss, model, reference) < 1e-4


@needs_v5
def test_verify_passes_each_mixer_and_fails_a_scan_that_loses_its_states_gradient(monkeypatch):
    modeling = inspect.getmodule(transformers.NemotronHModel)
    sound = modeling.mamba2_chunk_scan
    monkeypatch.setattr(
        modeling, "mamba2_chunk_scan", lambda *given, **named: sound(*given, **without_gradient_of_states(named))
    )
    verdicts = {result.name: result.verdict for result in check_mixers(torch.device("cpu"))}
    assert verdicts == {
        "short convolution": "ok",
        "gated delta rule, a row for each node": "ok",
        "gated delta rule, with bounds": "no kernel",
        "Kimi's delta rule, a row for each node": "ok",
        "Kimi's delta rule, with bounds": "no kernel",
        "Mamba2, a row for each node": "MISMATCH",
        "Mamba2, with bounds": "no kernel",
    }
