"""Composer's wrapper on many architectures, its metrics, and the model of `padless train`. None needs Foundry."""

import copy
import json

import pytest
import torch
import transformers
from composer.metrics import LanguageCrossEntropy

from architectures import EXAMPLES, LIST, build, error_of
from helpers import sweep
from padless import CausalLM, PadlessError
from padless.cli.model import load_model
from padless.config.model import parse_model
from padless.integrations.composer.train.model import build_model
from tiny_models import RELATED, UNRELATED, flat_batch, loss_alone, tiny_model

LISTED = json.loads(LIST.read_text())[transformers.__version__[0]]
LORA = {"r": 4, "target_modules": ["q_proj"]}


@pytest.mark.parametrize(
    "name",
    sweep(
        LISTED["flat"] + LISTED["partly"] + LISTED["apart"],
        always=["gemma4_unified_text", "gemma3", "qwen3_moe", "mamba", "qwen3_5_text"],
    ),
)
def test_each_listed_architecture_is_right_in_composers_wrapper(name):
    model = build(name)
    reference, wrapped, batch = copy.deepcopy(model), CausalLM(model).train(), flat_batch(EXAMPLES)
    output = wrapped(batch)
    loss = wrapped.loss(output, batch) - (output.router_loss or 0)
    assert error_of(loss, loss_alone(reference, EXAMPLES), model, reference) < 1e-4
    assert not hasattr(wrapped, "flops_per_batch") or wrapped.flops_per_batch(batch) > 0


@pytest.mark.skipif("gemma4_unified_text" not in LISTED["flat"], reason="for transformers 5")
def test_flops_count_each_layers_own_head_size():
    model = build("gemma4_unified_text", global_head_dim=16)
    widths = [layer.self_attn.q_proj.out_features for layer in model.model.layers]
    flops = CausalLM(model).flops_per_batch
    whole, halves = (flat_batch([([5] * length, [-100] * length)] * (8 // length)) for length in (8, 4))
    assert len(set(widths)) == 2
    assert flops(whole) - flops(halves) == 12 * sum(widths) * (64 - 32)


class FromLogits(LanguageCrossEntropy):
    """As a subclass, it is given logits."""


@pytest.mark.parametrize("metric_class", [LanguageCrossEntropy, FromLogits])
def test_evaluation_keeps_logits_only_for_a_metric_that_needs_them(metric_class):
    model = tiny_model("llama")
    wrapped = CausalLM(model, eval_metrics=[metric_class()], metrics=[])
    batch, stranger = flat_batch(RELATED), FromLogits()
    with torch.no_grad():
        expected, outputs = loss_alone(model, RELATED), wrapped.eval().eval_forward(batch)
    assert isinstance(outputs, torch.Tensor) == (metric_class is FromLogits)
    for metric in (*wrapped.get_metrics().values(), stranger):
        wrapped.update_metric(batch, outputs, metric)
        torch.testing.assert_close(metric.compute(), expected)


def test_logits_can_be_asked_for():
    wrapped = CausalLM(tiny_model("llama")).eval()
    with torch.no_grad():
        with pytest.raises(PadlessError, match=r"model\.return_logits = True"):
            wrapped(flat_batch(UNRELATED)).logits.argmax(-1)
        wrapped.return_logits = True
        assert wrapped(flat_batch(UNRELATED)).logits.shape == (1, 25, 512)


def model_keys(folder, **keys):
    return {"name": "padless_causal_lm", "pretrained_model_name_or_path": str(folder), **keys}


def test_lora_on_a_bf16_model_leaves_the_rotary_frequencies_exact(tiny):
    model = load_model(parse_model(model_keys(tiny, master_weights_dtype="bf16", peft_config=LORA)))
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    torch.testing.assert_close(dict(model.base_model.model.named_buffers()), dict(load_buffers(tiny)), atol=0, rtol=0)


def load_buffers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).named_buffers()


@pytest.mark.parametrize(("name", "peft_config"), [("llama", LORA), ("gemma2", None), ("mamba", None)])
def test_a_model_on_meta_starts_as_one_on_the_cpu(name, peft_config, numbers):
    build(name).config.save_pretrained("model")
    keys = model_keys("model", pretrained=False, peft_config=peft_config)
    expected = build_model(keys, numbers, {}).model
    model = build_model({**keys, "init_device": "meta"}, numbers, {}).model
    assert all(weight.is_meta for weight in model.parameters())
    for module in model.modules():  # This is what FSDP does, with memory that holds the worst.
        module.to_empty(device="cpu", recurse=False)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            tensor.data.fill_(torch.nan)
        model.param_init_fn(module)
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()))
    for key, weight in expected.named_parameters():
        assert model.get_parameter(key).isfinite().all(), key
        if ((weight == weight.flatten()[0]).all() and "bias" not in key) or "A_log" in key:
            torch.testing.assert_close(model.get_parameter(key), weight, msg=key)


def test_on_meta_lora_that_starts_in_another_way_is_refused(tiny, numbers):
    keys = model_keys(tiny, pretrained=False, init_device="meta", peft_config={**LORA, "init_lora_weights": "pissa"})
    with pytest.raises(PadlessError, match="Use `mixed`"):
        build_model(keys, numbers, {})


@pytest.mark.sweep
def test_a_compiled_wrapper_runs_a_padded_batch_as_a_tree():
    tokens = torch.tensor([[5, 6, 7, 0, 0], [5, 6, 8, 9, 10]])
    batch = {"input_ids": tokens, "attention_mask": tokens != 0, "labels": tokens.masked_fill(tokens == 0, -100)}
    wrapped = CausalLM(tiny_model("llama"))
    torch.testing.assert_close(torch.compile(wrapped, backend="eager")(batch).loss, tiny_model("llama")(**batch).loss)
    assert wrapped.spared_padded_tokens >= 2
