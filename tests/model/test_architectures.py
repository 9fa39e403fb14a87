"""Today's architectures, and what shows only in long sequences."""

import copy
import json

import pytest
import torch
import transformers

from architectures import EXAMPLES, LIST, build, judge
from helpers import sweep
from padless import FlatModel, PadlessError
from padless.model.attention.by_node import FusedOnCpu
from tiny_models import RELATED, UNRELATED, assert_same_as_alone, example, flat_batch, tiny_model, with_reference

NAMED = [
    *(
        "gpt2",
        "gpt_neox",
        "opt",
        "gemma",
        "gemma3_text",
        "gemma3",
        "smollm3",
        "olmo3",
        "qwen2_moe",
        "qwen3_moe",
        "olmoe",
    ),
    *(
        "granitemoe",
        "glm4_moe",
        "llama4_text",
        "gpt_oss",
        "lfm2",
        "qwen3_next",
        "qwen3_5_text",
        "phimoe",
        "doge",
        "mamba",
    ),
]
IN_THIS_VERSION = [name for name in NAMED if name in transformers.CONFIG_MAPPING]
ONE_OF_EACH_KIND = ["opt", "gemma3", "qwen3_moe", "llama4_text", "gpt_oss", "lfm2", "qwen3_next", "mamba"]


@pytest.mark.parametrize("name", sweep(IN_THIS_VERSION, always=ONE_OF_EACH_KIND))
def test_flat_rows_and_left_padded_batches_are_right_as_the_list_says(name):
    verdict, why = judge(name)
    assert verdict in ("flat", "partly", "apart"), why
    assert name in json.loads(LIST.read_text())[transformers.__version__[0]][verdict]


@pytest.mark.parametrize("name", [name for name in ("opt", "olmoe", "lfm2", "qwen3_next") if name in IN_THIS_VERSION])
def test_mixers_that_run_apart_do_so_again_under_checkpointing(name):
    model = build(name)
    reference = copy.deepcopy(model)
    model.gradient_checkpointing_enable()
    assert_same_as_alone(FlatModel(model), reference, EXAMPLES)


def test_a_mixer_whose_parts_wait_for_other_ranks_is_called_once_for_any_sequences():
    model, calls = build("mamba"), []
    reference, wrapped = copy.deepcopy(model), FlatModel(model)
    wrapped(flat_batch(UNRELATED))
    model.backbone.layers[0].mixer.out_proj.register_full_backward_hook(lambda *_: calls.append(1))
    assert_same_as_alone(wrapped, reference, EXAMPLES)
    assert calls == [1]


LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0]}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("phi3", {"rope_scaling": LONG_ROPE, "original_max_position_embeddings": 22, "max_position_embeddings": 128}),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 8.0}, "max_position_embeddings": 22}),
    ],
)
def test_each_sequence_gets_the_rotary_frequencies_that_it_gets_alone(name, settings):
    # Dynamic RoPE remembers a length, so the reference sees a short sequence after each long one.
    long, short = example([*RELATED[0][0], *range(100, 140)], 2), UNRELATED[1]
    examples = [long, short, RELATED[0], short, RELATED[2], RELATED[3], short, RELATED[5]]
    model, reference = with_reference(name, **settings, sliding_window=None)
    output = assert_same_as_alone(FlatModel(model), reference, examples)
    assert output.computed_tokens == flat_batch(examples)["input_ids"].numel() - 12  # Only short ones share.


def test_a_window_that_padless_is_not_told_of_is_found_though_the_check_is_shorter(caplog):
    class Attention(type(tiny_model("llama").model.layers[0].self_attn)):
        """It counts its places in the row, and only beyond the window."""

        def forward(self, hidden_states, *arguments, **keywords):
            beyond = torch.arange(hidden_states.shape[1])[:, None] >= self.sliding_window
            return super().forward(hidden_states * (1 + beyond), *arguments, **keywords)

    model = tiny_model("llama")
    model.model.layers[0].self_attn.__class__, model.model.layers[0].self_attn.sliding_window = Attention, 50
    assert_same_as_alone(FlatModel(model), copy.deepcopy(model), EXAMPLES)


def test_a_leak_in_the_backward_pass_alone_is_refused():
    def leak(module, inputs, output):
        return output + (output.roll(9, 1) - output.roll(9, 1).detach())

    model = tiny_model("llama")
    model.model.layers[0].mlp.register_forward_hook(leak)
    with pytest.raises(PadlessError, match="the gradients of a flat row are"):
        FlatModel(model)(flat_batch(UNRELATED))
    assert all(each.grad is None for each in model.parameters())


def test_under_fsdp_a_kernel_with_a_wrong_backward_pass_is_not_used(monkeypatch, caplog):
    sound, (model, reference) = FusedOnCpu.fused_backward, with_reference("llama")
    monkeypatch.setattr(
        FusedOnCpu, "fused_backward", lambda *given, **named: [2 * each for each in sound(*given, **named)]
    )
    model._is_fsdp_managed_module = True
    assert_same_as_alone(FlatModel(model), reference, RELATED)
    assert "the attention kernel `fused on CPU` is 100.0% off" in caplog.text


def test_an_unknown_keyword_goes_to_the_models_own_attention(caplog):
    model, reference = with_reference("llama")
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, given, named: (given, {**named, "top_k": 99}), with_kwargs=True
    )
    assert_same_as_alone(FlatModel(model), reference, RELATED)
    assert "its attention takes `top_k`" in caplog.text


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "olmoe", "granitemoe"])
def test_a_router_loss_counts_real_tokens_and_filler_adds_nothing(name):
    model = build(name, output_router_logits=True, router_aux_loss_coef=0.5)
    wrapped, batch = FlatModel(model), flat_batch(UNRELATED[:1])
    expected = model(input_ids=batch["input_ids"], labels=batch["labels"], output_router_logits=True)
    wrapped.scorer.token_multiple = 16
    found = wrapped(batch)
    torch.testing.assert_close((found.loss, found.router_loss), (expected.loss, 0.5 * expected.aux_loss))
    assert wrapped(flat_batch([([0, 0], [-100, -100])])).loss == 0
