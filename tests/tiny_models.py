"""Tiny random models of every supported architecture, and the loss of examples run alone."""

import copy
from itertools import accumulate

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = {**_SIZES, "num_key_value_heads": 2}
_GEMMA = {**_GROUPED, "head_dim": 16, "sliding_window": 6, "query_pre_attn_scalar": 7}
ARCHITECTURES = {
    "llama": _GROUPED,
    "granite": {**_GROUPED, "logits_scaling": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5},
    "mistral": {**_GROUPED, "sliding_window": 6, "head_dim": 8},
    "mixtral": {**_GROUPED, "sliding_window": 6, "head_dim": 8, "num_local_experts": 3},
    "qwen2": {**_GROUPED, "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 0},
    "qwen3": {**_GROUPED, "head_dim": 16, "sliding_window": None},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {**_GEMMA, "sliding_window_pattern": 2},
    "phi3": {**_GROUPED, "sliding_window": 6},
    "olmo2": _GROUPED,
    "gpt_neox": _SIZES,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True}
    | dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
}


def tiny_model(architecture, **overrides):
    torch.manual_seed(0)
    common = {"vocab_size": 512, "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(architecture, **{**common, **ARCHITECTURES.get(architecture, {}), **overrides})
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def with_reference(architecture, **overrides):
    model = tiny_model(architecture, **overrides)
    return model, copy.deepcopy(model)


def example(tokens, context):
    return tokens, [-100] * context + tokens[context:]


_PREFIX, _NESTED = list(range(20, 32)), list(range(40, 49))
UNRELATED = [example(list(range(60, 79)), 5), example([7, 8], 1), example(list(range(90, 101)), 1)]
# Nested prefixes, identical sequences, one that is a prefix of another, and labels inside the prefixes.
RELATED = [
    example([*_PREFIX, *_NESTED, 5, 6, 7], 3),
    example(list(range(60, 70)), 4),
    example([*_PREFIX, 9, 10, 11, 12, 13, 14, 15, 16], 14),
    example([*_PREFIX, *_NESTED, 8, 9], 1),
    example([*_PREFIX, *_NESTED, 5, 6, 7], 20),
    example(_PREFIX, 6),
]


def flat_batch(examples):
    lengths = [len(tokens) for tokens, _ in examples]
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    return {
        "input_ids": torch.tensor([[token for tokens, _ in examples for token in tokens]]),
        "labels": torch.tensor([[label for _, labels in examples for label in labels]]),
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
    }


def loss_alone(model, examples):
    total = 0
    for tokens, labels in examples:
        logits = model(
            input_ids=(ids := torch.tensor([tokens])), attention_mask=torch.ones_like(ids), use_cache=False
        ).logits[0, :-1]
        total = total + torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")
    return total / sum(label != -100 for _, labels in examples for label in labels[1:])


def gradient(model):
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def assert_same_as_alone(wrapped, reference, examples):
    """Returns the wrapper's output."""
    batch = flat_batch(examples)
    output = wrapped.train()(batch)
    found, expected = output.loss, loss_alone(reference.train(), examples)
    found.backward()
    expected.backward()
    assert abs(found - expected) < 1e-5 * expected
    assert (gradient(wrapped) - gradient(reference)).norm() < 1e-4 * gradient(reference).norm()
    return output
