"""Foundry's MPT on flat rows."""

import copy

import pytest
import torch
from llmfoundry.models.mpt import ComposerMPTCausalLM

from padless import PadlessError
from padless_foundry.mpt import PadlessMPT
from tiny_models import RELATED, UNRELATED, assert_same_as_alone, flat_batch

ROPE = {"rope": True, "rope_impl": "hf"}
VARIANTS = {
    "learned positions": {"attn_config": {}},
    "alibi": {"attn_config": {"alibi": True, "attn_type": "grouped_query_attention", "kv_n_heads": 2}},
    "rope": {"attn_config": {**ROPE, "attn_type": "multiquery_attention"}, "tie_word_embeddings": False},
    "window and caps": {
        "attn_config": {**ROPE, "sliding_window_size": 5, "attn_logit_softcapping": 0.5, "qk_ln": True},
        "logit_scale": 0.5,
        "final_logit_softcapping": 2.0,
    },
    "reused keys": {
        "attn_config": ROPE,
        "block_overrides": {
            "order": [{"name": "default"}, {"name": "reuse"}],
            "overrides": {"reuse": {"attn_config": {"reuse_kv_layer_idx": -1}}},
        },
    },
}


def build(kind, variant, **keys):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "n_heads": 4, "n_layers": 2, "max_seq_len": 24, "vocab_size": 512}
    variant = copy.deepcopy(variant)
    variant["attn_config"]["attn_impl"] = "torch"
    return kind(**sizes, **variant, loss_fn="torch_crossentropy", **keys)


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_loss_and_gradient_are_those_of_each_example_alone(variant, shares):
    ours, stock = (
        build(PadlessMPT, VARIANTS[variant], share_prefixes=shares),
        build(ComposerMPTCausalLM, VARIANTS[variant]),
    )
    output = assert_same_as_alone(ours, stock.model, RELATED + UNRELATED)
    assert (output.computed_tokens, output.logits) == (66 if shares else 145, None)


@pytest.mark.quick
def test_the_stock_defaults_need_no_flash_attn_and_sequence_ids_are_not_needed():
    model = PadlessMPT(d_model=32, n_heads=4, n_layers=1, vocab_size=512, attn_config={"attn_uses_sequence_id": True})
    assert model.train()(flat_batch(UNRELATED)).loss.isfinite()


def test_temperature_tuning_is_refused():
    tuned = {"attn_config": {"attn_temperature_tuning": {"floor_scale": 4, "attn_scale": 0.1}}}
    with pytest.raises(PadlessError, match="temperature tuning"):
        build(PadlessMPT, tuned)(flat_batch(UNRELATED))
