"""Flat rows in transformers' models, of version 4.51 and 5."""

import inspect
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from padless.model.attention.attend import attend
from padless.model.attention.rules import Rules
from padless.model.backbone import Backbone
from padless.model.caches import protect_cache_from_fsdp
from padless.model.inputs import FlatInputs
from padless.model.patching import Patch, is_checkpointed, patched_attributes

ATTENTION_NAME = "padless"

_HAS_MASK_INTERFACE = hasattr(transformers, "AttentionMaskInterface")


class _Reach(NamedTuple):
    """Stands for a mask, of which only the limits on what a query sees are needed."""

    window: int | None = None
    chunk: int | None = None


def _mask(config: Any = None, local_size: int | None = None, use_vmap: bool = False, **unused: Any) -> _Reach | None:
    if use_vmap:
        raise NotImplementedError("its attention mask has a pattern of its own")
    if local_size is None:
        return None
    return _Reach(chunk=local_size) if local_size == getattr(config, "attention_chunk_size", 0) else _Reach(local_size)


def _no_mask(*arguments: Any, **keywords: Any) -> None:
    return None


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    inputs: FlatInputs = module.padless_inputs
    if inputs.wants_gradients and not (torch.is_grad_enabled() or torch.compiler.is_compiling() or is_checkpointed()):
        raise NotImplementedError("its layers are checkpointed by other means than `torch.utils.checkpoint`")
    if scaling is None:  # GPT-2 leaves this to its own function.
        scaling = query.shape[-1] ** -0.5 if getattr(module, "scale_attn_weights", True) else 1.0
        if getattr(module, "scale_attn_by_inverse_layer_idx", False):
            scaling /= module.layer_idx + 1
    reach = (
        attention_mask
        if isinstance(attention_mask, _Reach)
        else _Reach(None if _HAS_MASK_INTERFACE else sliding_window)
    )
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    rules = Rules(scaling, dropout, reach.window, reach.chunk, softcap)
    return attend(query, key, value, inputs.handle, rules, s_aux)[None], None


transformers.AttentionInterface.register(ATTENTION_NAME, _attention)
if _HAS_MASK_INTERFACE:
    transformers.AttentionMaskInterface.register(ATTENTION_NAME, _mask)


def _uses_attention_interface(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


class HuggingFaceBackbone(Backbone):
    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        modules = list(inner.modules())
        self._attentions = [each for each in modules if _uses_attention_interface(each)]
        self._configs = list({id(each.config): each.config for each in modules if hasattr(each, "config")}.values())
        self._mask_makers = [each for each in modules if hasattr(type(each), "_update_causal_mask")]
        self._name_keepers = [each for each in modules if "_attn_implementation" in vars(each)]
        if inner.config.model_type == "gpt2":
            self.longest_sequence = inner.config.n_positions
        protect_cache_from_fsdp(inner)

    def attention_named(self, name: str) -> list[Patch]:
        patches: list[Patch] = [(each, "_attn_implementation_internal", name) for each in self._configs]
        return patches + [(each, "_attn_implementation", name) for each in self._name_keepers]

    def patches(self, inputs: FlatInputs) -> list[Patch]:
        if not self._attentions:
            raise self.refusal("it has an attention of its own, in which examples would see each other")
        return [
            *self.attention_named(ATTENTION_NAME),
            *((each, "_update_causal_mask", _no_mask) for each in self._mask_makers),
            *((each, "padless_inputs", inputs) for each in self._attentions),
        ]

    def arguments(self, inputs: FlatInputs) -> dict[str, Any]:
        # Without a mask, transformers would wait for the device, to look for packed sequences in the positions.
        return {
            "input_ids": inputs.input_ids,
            "position_ids": inputs.position_ids,
            "attention_mask": inputs.is_real,
            "use_cache": False,
            "return_dict": True,
        }

    def call_unchanged(self, model: nn.Module, input_ids: Tensor, *, is_fused: bool) -> Tensor:
        name = "sdpa" if is_fused and self.inner._supports_sdpa else "eager"
        with patched_attributes(*self.attention_named(name) if self._attentions else ()):
            mask = torch.ones_like(input_ids)
            return model(input_ids=input_ids, attention_mask=mask, use_cache=False, return_dict=True).logits
