"""Each method of the installed PEFT gives what its stock model gives on examples alone, or is refused."""

import copy
import dataclasses
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from helpers import sweep
from padless import FlatModel, PadlessError
from tiny_models import RELATED, UNRELATED, flat_batch, tiny_model

peft = pytest.importorskip("peft")

EXAMPLES = RELATED + UNRELATED
METHODS = {method.value: config for method, config in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
# Each method gets those of these settings that it knows.
COMMON = {"target_modules": ["q_proj", "o_proj", "down_proj"], "r": 4, "num_virtual_tokens": 4, "total_step": 10}
SETTINGS = {
    "ADALORA": {"r": 8},
    "ADAPTION_PROMPT": {"target_modules": None, "adapter_len": 3, "adapter_layers": 2},
    "C3A": {"block_size": 4},
    "CPT": {"cpt_token_ids": [3, 4, 5], "cpt_mask": [1] * 3, "cpt_tokens_type_mask": [1, 2, 3]},
    "FOURIERFT": {"n_frequency": 50, "scaling": 10.0},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm", "norm"]},
    "OFT": {"r": 0, "oft_block_size": 8},
    "P_TUNING": {"encoder_hidden_size": 16},
    "RANDLORA": {"randlora_alpha": 4},
    "ROAD": {"group_size": 8},
    "SHADOW": {"target_modules": None},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [5, 20, 21]},
    "VBLORA": {"vector_length": 8, "num_vectors": 6},
    "WAVEFT": {"n_frequency": 50},
}
VARIANTS = {
    "dora": ("LORA", {"use_dora": True}),
    "activated": ("LORA", {"alora_invocation_tokens": [22, 23]}),
    "head and embeddings": ("LORA", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
    "saved head": ("LORA", {"modules_to_save": ["lm_head"]}),
    "saved attention": ("LORA", {"target_modules": ["up_proj"], "modules_to_save": ["self_attn"]}),
    "tokens": ("LORA", {"trainable_token_indices": [5, 20]}),
    "replicated layers": ("LORA", {"layer_replication": [(0, 2), (1, 2)]}),
    "parameters": ("LORA", {"target_modules": [], "target_parameters": ["up_proj.weight", "lm_head.weight"]}),
    "velora": ("LORA", {"velora_config": {"num_groups": 4}}),
    "random velora": ("LORA", {"velora_config": {"num_groups": 4, "init_type": "random"}}),
    "kasa": ("LORA", {"kasa_config": {}}),
    "shadow without its loss": ("SHADOW", {"auxiliary_loss_weight": 0.0}),
}
REFUSED = {
    *("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "CPT", "CARTRIDGE"),
    *("POLY", "XLORA", "LILY", "SHADOW", "shadow without its loss", "activated", "velora"),
}


def known_settings(method):
    return {field.name for field in dataclasses.fields(METHODS[method])}


CASES = {method: (method, {}) for method in METHODS} | {
    name: (method, settings)
    for name, (method, settings) in VARIANTS.items()
    if method in METHODS and settings.keys() <= known_settings(method)
}


def adapted(case):
    method, variant = CASES[case]
    settings = {name: value for name, value in COMMON.items() if name in known_settings(method)}
    settings |= SETTINGS.get(method, {}) | copy.deepcopy(variant)
    if case == "saved attention":  # Before that, the stock model cannot call such a module.
        pytest.importorskip("peft", minversion="0.17")
    if method == "XLORA":
        for name in "01":
            adapted("LORA").save_pretrained(name)
        settings = {"hidden_size": 32, "adapters": {name: name for name in "01"}}
    model = tiny_model("llama", use_cache=False)
    return peft.get_peft_model(model, METHODS[method](task_type="CAUSAL_LM", **settings))


class KMeansInTurn:
    """AdaMSS needs scikit-learn only to group a weight's rows at the start, and any grouping will do here."""

    def __init__(self, n_clusters, **settings):
        self.n_clusters = n_clusters

    def fit_predict(self, rows):
        return np.arange(len(rows)) % self.n_clusters


def move_weights(model):
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn(weight.shape, generator=generator)


def stock_loss(model):
    """The model's own loss on each example alone, with all that its adapter adds, weighed by the targets."""
    counts = [sum(label != -100 for label in labels[1:]) for _, labels in EXAMPLES]
    losses = [
        model(input_ids=torch.tensor([tokens]), labels=torch.tensor([labels])).loss for tokens, labels in EXAMPLES
    ]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def gradient_of(loss, model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights, materialize_grads=True)])


@pytest.mark.parametrize("case", sweep(CASES, always=["ADALORA", "IA3", "PROMPT_TUNING", "activated", "saved head"]))
def test_a_method_equals_its_stock_model_or_is_refused(case, monkeypatch):
    if case == "ADAMSS":
        monkeypatch.setitem(sys.modules, "sklearn", SimpleNamespace(__spec__=None))
        monkeypatch.setitem(sys.modules, "sklearn.cluster", SimpleNamespace(KMeans=KMeansInTurn))
    model, batch = adapted(case), flat_batch(EXAMPLES)
    model.train(case != "PVERA")  # In training it draws noise.
    if case in REFUSED:
        with pytest.raises(PadlessError, match=r"cannot train on padding-free batches: .*collator: padded"):
            FlatModel(model)(batch)
        return
    wrappers = [FlatModel(model, share_prefixes=shares) for shares in (False, True)]
    with torch.no_grad():  # The check meets the adapter as it starts, and must leave it so.
        untrained = stock_loss(model)
        for wrapped in wrappers:
            torch.testing.assert_close(wrapped(batch).loss, untrained)
    move_weights(model)
    expected = stock_loss(model)
    expected_gradient = gradient_of(expected, model)
    assert expected_gradient.any()
    outputs = []
    for wrapped in wrappers:
        outputs.append(wrapped(batch))
        assert abs(outputs[-1].loss - expected) < 1e-5 * expected
        assert (gradient_of(outputs[-1].loss, model) - expected_gradient).norm() < 1e-4 * expected_gradient.norm()
    assert outputs[1].computed_tokens < outputs[0].computed_tokens
