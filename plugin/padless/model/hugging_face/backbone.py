"""Keeping the sequences of a flat row apart in any model of transformers.

Attention that goes through transformers' interface becomes padless's. Any other mixer is given each sequence as a row.
"""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from padless.model.backbone import Backbone
from padless.model.hugging_face.attention import ATTENTION_NAME, HAS_MASK_INTERFACE, MaskPlan
from padless.model.hugging_face.caches import protect_cache_from_fsdp
from padless.model.hugging_face.modules import find_mixers, text_modules, uses_attention_interface
from padless.model.hugging_face.per_sequence import PerSequence
from padless.model.hugging_face.rotary import embed_by_length, is_rotary_embedding, length_of_usual_frequencies
from padless.model.inputs import FlatInputs
from padless.model.patching import Patch, patched_attributes

# Settings that show only in long sequences, and what the start-up check makes of them.
_SHRUNK = {r"(sliding|attention)_window(_size)?": 4, "attention_chunk_size": 5, r"floor_scale|.*_n_floor": 3}
_POSITION_TABLES = ("wpe", "embed_positions", "position_embeddings")
_ROUTER_LOSS_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


class HuggingFaceBackbone(Backbone):
    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        self.config = inner.config.get_text_config()
        self._modules = modules = list(text_modules(inner))
        self._mixers = list(find_mixers(inner))
        self._attentions = [each for each in self._mixers if uses_attention_interface(each)]
        self._fused = self._attentions
        configs = (getattr(each, "config", None) for each in modules)
        self._configs = list({id(each): each for each in configs if isinstance(each, PretrainedConfig)}.values())
        self._mask_makers = [each for each in modules if hasattr(type(each), "_update_causal_mask")]
        self._name_keepers = [each for each in modules if "_attn_implementation" in vars(each)]
        self.longest_sharing = length_of_usual_frequencies(self.config)
        within_mixers = {each for mixer in self._mixers for each in mixer.modules()}
        self._rotaries = [each for each in modules if is_rotary_embedding(each) and each not in within_mixers]
        tables = (getattr(each, name, None) for each in modules for name in _POSITION_TABLES)
        if any(isinstance(each, nn.Embedding) for each in tables):
            self.longest_sequence = getattr(self.config, "max_position_embeddings", None)
        protect_cache_from_fsdp(inner)

    def fall_back(self) -> bool:
        if not self._fused:
            return False
        self._fused = []
        return True

    def start_afresh(self) -> None:
        self._fused = self._attentions

    def _apart(self) -> list[nn.Module]:
        return (
            [each for each in self._mixers if each not in self._fused] if len(self._fused) < len(self._mixers) else []
        )

    def why_not_share(self, is_training: bool, *, minds_dropout: bool = True) -> str | None:
        if apart := self._apart():
            return f"{type(apart[0]).__name__} is run on each sequence by itself"
        return super().why_not_share(is_training, minds_dropout=minds_dropout)

    def attention_named(self, name: str) -> list[Patch]:
        patches: list[Patch] = [(each, "_attn_implementation_internal", name) for each in self._configs]
        return patches + [(each, "_attn_implementation", name) for each in self._name_keepers]

    def patches(self, inputs: FlatInputs) -> list[Patch]:
        if getattr(self.config, "z_loss_coefficient", 0):
            raise self.refusal("`z_loss_coefficient` adds a loss over all logits")
        apart, patches = self._apart(), self._rotary_patches(inputs)
        own_name = self._own_attention_name()
        patches += self.attention_named(ATTENTION_NAME)
        patches += [(each, "padless_own_attention", own_name if apart else None) for each in self._configs]
        patches += [(each, "_update_causal_mask", self._mask_planner(each, bool(apart))) for each in self._mask_makers]
        for each in self._fused:
            patches.append((each, "padless_inputs", inputs))
            if getattr(each, "attn_temperature_tuning", False) and not each.use_rope:
                patches += [(each, "attn_temperature_tuning", False), (each, "padless_tunes_temperature", True)]
        if apart:
            rows = PerSequence(inputs, self.attention_named(own_name), self._least_fill(apart))
            patches += [(each, "forward", partial(rows.run, each.forward)) for each in apart]
        return patches

    def _least_fill(self, apart: list[nn.Module]) -> float:
        if any(_waits_for_other_ranks(part) for each in apart for part in list(each.modules())[1:]):
            return 0  # One call, as on every other rank.
        # An attention that picks its own keys may break ties by the length of the row, so it gets no padding.
        return 0.8 if self._fused is self._attentions else 1

    def _own_attention_name(self) -> str:
        """SDPA would ignore a softcap."""
        name = self.config._attn_implementation or "eager"
        return "eager" if name == "sdpa" and getattr(self.config, "attn_logit_softcapping", None) else name

    def _rotary_patches(self, inputs: FlatInputs) -> list[Patch]:
        if self.longest_sharing is None:
            return []
        if not self._rotaries:
            raise self.refusal("its rotary frequencies depend on the length, in a way of its own")
        arguments = inputs.layout.tree, self.longest_sharing
        return [(each, "forward", partial(embed_by_length, each.forward, *arguments)) for each in self._rotaries]

    def _mask_planner(self, owner: nn.Module, may_be_built: bool) -> Callable[..., Any]:
        """What stands for `_update_causal_mask`, in transformers 4.51."""
        own = owner._update_causal_mask
        has_chunks = "chunked_attention_mask" in inspect.unwrap(type(owner)._update_causal_mask).__code__.co_varnames
        if not may_be_built:
            return partial(_no_mask, self.config.attention_chunk_size if has_chunks else None)
        return partial(_plan_mask, own, has_chunks, self.attention_named(self._own_attention_name()))

    def arguments(self, inputs: FlatInputs) -> dict[str, Any]:
        # Without a mask, transformers would wait for the device, to look for packed sequences in the positions. A
        # router's loss also takes its real tokens from the mask.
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

    def shrunk_limits(self) -> list[Patch]:
        # Qwen2 of transformers 4.51 has a window in its mask that its config switches off.
        is_window_off = not HAS_MASK_INTERFACE and getattr(self.config, "use_sliding_window", True) is False
        return [
            (owner, name, small)
            for owner in (*self._configs, *self._modules)
            for name, value in vars(owner).items()
            if type(value) is int and not (is_window_off and "window" in name)
            for pattern, small in _SHRUNK.items()
            if value > 2 * small and re.fullmatch(pattern, name)
        ]

    def router_loss_weight(self) -> float:
        for owner in (self.inner, self.config):
            for name in _ROUTER_LOSS_WEIGHTS:
                if hasattr(owner, name):
                    return getattr(owner, name)
        raise self.refusal("the weight of its router loss is not known")


def _waits_for_other_ranks(module: nn.Module) -> bool:
    """An FSDP unit does, and so do the hooks of Composer's `auto` microbatching."""
    return bool(module._backward_hooks) or hasattr(module, "_fsdp_wrapped_module") or hasattr(module, "unshard")


def _no_mask(chunk: int | None, *arguments: Any, **keywords: Any) -> Any:
    return None if chunk is None else (None, MaskPlan(chunk=chunk))


def _plan_mask(
    own: Callable[..., Any], has_chunks: bool, own_attention: list[Patch], *arguments: Any, **keywords: Any
) -> Any:
    def build(which: int | None, rows: int, tokens: int) -> Any:
        def resized(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if value.ndim == 1:
                return value[:tokens]
            return value.new_ones(()).expand(rows, tokens, *value.shape[2:])  # Only its shape and type are read.

        with patched_attributes(*own_attention):
            mask = own(*map(resized, arguments), **{name: resized(each) for name, each in keywords.items()})
        return mask if which is None else mask[which] if mask[which] is not None else mask[0]

    if has_chunks:
        return MaskPlan(build=partial(build, 0)), MaskPlan(build=partial(build, 1))
    return MaskPlan(build=partial(build, None))
