"""Keeping the sequences of a flat row apart in any model of transformers.

A mixer is a layer's part that passes information between tokens. Attention that goes through transformers' interface
is replaced by padless's, which runs on the tree. So do short convolutions, gated delta nets and Mamba2. Any other mixer
is given each sequence as a row.
"""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from padless.model.backbone import Backbone
from padless.model.hugging_face.attention import ATTENTION_NAME, HAS_MASK_INTERFACE, MaskPlan
from padless.model.hugging_face.caches import protect_cache_from_fsdp
from padless.model.hugging_face.modules import (
    find_decoder,
    find_mixers,
    picks_keys,
    text_modules,
    uses_attention_interface,
)
from padless.model.hugging_face.per_sequence import PerSequence
from padless.model.hugging_face.recurrent import functions_to_stand_in_for, run_on_tree
from padless.model.hugging_face.rotary import embed_by_length, is_rotary_embedding, length_of_usual_frequencies
from padless.model.hugging_face.router_loss import mask_of_fed_tokens, router_logits_patch
from padless.model.inputs import FlatInputs
from padless.model.patching import Patch, patched_attributes

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Settings that show only in long sequences, and what the start-up check makes of them.
_SHRUNK = {r"(sliding|attention)_window(_size)?": 4, "attention_chunk_size": 5, r"floor_scale|.*_n_floor": 3}
_POSITION_TABLES = ("wpe", "embed_positions", "position_embeddings")
_ROUTER_LOSS_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")

# `_update_causal_mask` of transformers 4.51. Its arguments and its result differ from model to model.
_MaskMaker: TypeAlias = Callable[..., Any]


class HuggingFaceBackbone(Backbone):
    """The backbone of a causal language model of transformers."""

    def __init__(self, inner: "PreTrainedModel") -> None:
        super().__init__(inner)
        self.config = inner.config.get_text_config()
        self._fall_backs = 0  # After the first, only attention runs on the tree. After the second, no mixer does.
        self.find_modules()
        self.add_hooks()

    def add_hooks(self) -> None:
        """Add the hooks that stay in the model."""
        protect_cache_from_fsdp(self.inner)

    def find_modules(self) -> None:
        super().find_modules()
        inner = self.inner
        self._modules = modules = list(text_modules(inner))
        self._mixers = list(find_mixers(inner))
        self._attentions = [mixer for mixer in self._mixers if uses_attention_interface(mixer)]
        others = [mixer for mixer in self._mixers if mixer not in self._attentions]
        self._recurrent = {mixer: names for mixer in others if (names := functions_to_stand_in_for(mixer))}
        self._has_key_picker = any(map(picks_keys, self._mixers))
        self._configs = _configs_of(modules)
        self._mask_makers = [module for module in modules if hasattr(type(module), "_update_causal_mask")]
        self._modules_naming_attention = [module for module in modules if "_attn_implementation" in vars(module)]
        self.longest_sharing = length_of_usual_frequencies(self.config)
        within_mixers = {module for mixer in self._mixers for module in mixer.modules()}
        self._rotaries = [module for module in modules if is_rotary_embedding(module) and module not in within_mixers]
        if any(map(_has_position_table, modules)):
            self.longest_sequence = getattr(self.config, "max_position_embeddings", None)

    def fall_back(self) -> bool:
        if not (self._tree_attentions() or self._tree_recurrent()):
            return False
        self._fall_backs = 1 if self._tree_recurrent() else 2
        return True

    def undo_fall_back(self) -> None:
        self._fall_backs = 0

    def _tree_attentions(self) -> list[nn.Module]:
        """Return the attention modules that run on the tree."""
        return self._attentions if self._fall_backs < 2 else []

    def _tree_recurrent(self) -> dict[nn.Module, list[str]]:
        """Return the recurrent mixers that run on the tree, each with the functions that padless stands in for."""
        return {} if self._fall_backs else self._recurrent

    def _per_sequence_mixers(self) -> list[nn.Module]:
        """Return the mixers that are given each sequence as a row."""
        on_tree = {*self._tree_attentions(), *self._tree_recurrent()}
        return [] if len(on_tree) == len(self._mixers) else [mixer for mixer in self._mixers if mixer not in on_tree]

    def has_only_tree_attention(self) -> bool:
        """Tell whether every mixer is attention that padless runs on the tree."""
        return len(self._tree_attentions()) == len(self._mixers)

    @property
    def unfolds_paths(self) -> bool:
        return bool(self._per_sequence_mixers())

    def name_unfolded_mixer(self) -> str | None:
        """Return the class of the first mixer that is given each sequence as a row, if there is one."""
        return next((type(mixer).__name__ for mixer in self._per_sequence_mixers()), None)

    @property
    def picks_keys(self) -> bool:
        """Whether the model's own attention runs, and picks its keys. It may break ties by the length of the row."""
        return self._has_key_picker and self._fall_backs == 2

    def why_never_share(self) -> str | None:
        return "its attention picks keys, and breaks ties by a sequence's length" if self.picks_keys else None

    def attention_named(self, name: str) -> list[Patch]:
        """Return the patches that make the model use this implementation of attention."""
        patches: list[Patch] = [(config, "_attn_implementation_internal", name) for config in self._configs]
        return patches + [(module, "_attn_implementation", name) for module in self._modules_naming_attention]

    def patches(self, inputs: FlatInputs) -> list[Patch]:
        if getattr(self.config, "z_loss_coefficient", 0):
            raise self.refusal("`z_loss_coefficient` adds a loss over all logits")
        per_sequence, stock_name = self._per_sequence_mixers(), self._stock_attention_name()
        patches = self._rotary_patches(inputs) + self.attention_named(ATTENTION_NAME)
        for config in self._configs:
            patches.append((config, "padless_own_attention", stock_name if per_sequence else None))
        for module in self._mask_makers:
            patches.append((module, "_update_causal_mask", self._mask_planner(module, bool(per_sequence))))
        for mixer in self._tree_attentions():
            patches.append((mixer, "padless_inputs", inputs))
            if getattr(mixer, "attn_temperature_tuning", False) and not mixer.use_rope:
                patches += [(mixer, "attn_temperature_tuning", False), (mixer, "padless_tunes_temperature", True)]
        for mixer, names in self._tree_recurrent().items():
            patches.append((mixer, "forward", partial(run_on_tree, mixer, names, mixer.forward, inputs)))
        if self._repeats_router_logits(inputs):
            patches.append(router_logits_patch(find_decoder(self.inner), inputs))
        if per_sequence:
            rows = PerSequence(inputs, self.attention_named(stock_name), self._least_fill(per_sequence))
            patches += [(mixer, "forward", partial(rows.run, mixer.forward)) for mixer in per_sequence]
        return patches

    def _repeats_router_logits(self, inputs: FlatInputs) -> bool:
        return self.has_router_loss and inputs.layout.tree.is_shared

    def _least_fill(self, mixers: list[nn.Module]) -> float:
        """Return the least share of real tokens that a padded call of these mixers may have."""
        parts = (part for mixer in mixers for part in mixer.modules() if part is not mixer)
        if any(map(_waits_for_other_ranks, parts)):
            return 0  # One call, as on every other rank.
        return 1 if self._fall_backs == 2 else 0.8  # Attention with ways of its own may mind the padding.

    def _stock_attention_name(self) -> str:
        name = self.config._attn_implementation or "eager"
        if name == "sdpa" and getattr(self.config, "attn_logit_softcapping", None):
            return "eager"  # SDPA would ignore the softcap.
        return name

    def _rotary_patches(self, inputs: FlatInputs) -> list[Patch]:
        if self.longest_sharing is None:
            return []
        if not self._rotaries:
            raise self.refusal("its rotary frequencies depend on the length, in a way of its own")
        tree = inputs.layout.tree
        return [
            (rotary, "forward", partial(embed_by_length, rotary.forward, tree, self.longest_sharing))
            for rotary in self._rotaries
        ]

    def _mask_planner(self, module: "PreTrainedModel", may_need_mask: bool) -> _MaskMaker:
        """Return what stands for `_update_causal_mask`, in transformers 4.51."""
        has_chunks = "chunked_attention_mask" in inspect.unwrap(type(module)._update_causal_mask).__code__.co_varnames
        if not may_need_mask:
            return partial(_no_mask, self.config.attention_chunk_size if has_chunks else None)
        stock_attention = self.attention_named(self._stock_attention_name())
        return partial(_plan_mask, module._update_causal_mask, has_chunks, stock_attention)

    def arguments(self, inputs: FlatInputs) -> dict[str, object]:
        # Without a mask, transformers would wait for the device, to look for packed sequences in the positions. A
        # router's loss also takes its real tokens from the mask.
        return {
            "input_ids": inputs.input_ids,
            "position_ids": inputs.position_ids,
            "attention_mask": mask_of_fed_tokens(inputs) if self._repeats_router_logits(inputs) else inputs.is_real,
            "use_cache": False,
            "return_dict": True,
        }

    def stock_attention(self, *, is_fused: bool) -> list[Patch]:
        """Return the patches that make the model use eager attention, or a fused one if it has that."""
        name = "sdpa" if is_fused and self.inner._supports_sdpa else "eager"
        return self.attention_named(name) if self._attentions else []

    def call_unchanged(self, model: nn.Module, input_ids: Tensor, *, is_fused: bool) -> Tensor:
        with patched_attributes(*self.stock_attention(is_fused=is_fused)):
            mask = torch.ones_like(input_ids)
            return model(input_ids=input_ids, attention_mask=mask, use_cache=False, return_dict=True).logits

    def shrunk_limits(self) -> list[Patch]:
        # Qwen2 of transformers 4.51 has a window in its mask that its config switches off.
        is_window_off = not HAS_MASK_INTERFACE and getattr(self.config, "use_sliding_window", True) is False
        patches: list[Patch] = []
        for owner in (*self._configs, *self._modules):
            for name, value in vars(owner).items():
                if type(value) is not int or (is_window_off and "window" in name):
                    continue
                for pattern, small in _SHRUNK.items():
                    if value > 2 * small and re.fullmatch(pattern, name):
                        patches.append((owner, name, small))
        return patches

    def router_loss_weight(self) -> float:
        for owner in (self.inner, self.config):
            for name in _ROUTER_LOSS_WEIGHTS:
                if hasattr(owner, name):
                    return getattr(owner, name)
        raise self.refusal("the weight of its router loss is not known")


def _configs_of(modules: list[nn.Module]) -> list[PretrainedConfig]:
    """Return each config object that these modules hold, once."""
    by_identity = {}
    for module in modules:
        config = getattr(module, "config", None)
        if isinstance(config, PretrainedConfig):
            by_identity[id(config)] = config
    return list(by_identity.values())


def _has_position_table(module: nn.Module) -> bool:
    return any(isinstance(getattr(module, name, None), nn.Embedding) for name in _POSITION_TABLES)


def _waits_for_other_ranks(module: nn.Module) -> bool:
    """An FSDP unit waits for the other ranks, and so do the hooks of Composer's `auto` microbatching."""
    return bool(module._backward_hooks) or hasattr(module, "_fsdp_wrapped_module") or hasattr(module, "unshard")


def _no_mask(chunk: int | None, *arguments: object, **keywords: object) -> tuple[None, MaskPlan] | None:
    return None if chunk is None else (None, MaskPlan(chunk=chunk))


def _plan_mask(
    make_mask: _MaskMaker, has_chunks: bool, stock_attention: list[Patch], *arguments: object, **keywords: object
) -> MaskPlan | tuple[MaskPlan, MaskPlan]:
    """Put off making the stock mask until the shape of the rows that need it is known.

    A model with chunked attention makes two masks, the whole one and the chunked one.
    """

    def build(mask_index: int | None, rows: int, tokens: int) -> Tensor | None:
        def resized(value: object) -> object:
            if not isinstance(value, Tensor):
                return value
            if value.ndim == 1:
                return value[:tokens]
            return value.new_ones(()).expand(rows, tokens, *value.shape[2:])  # Only its shape and type are read.

        with patched_attributes(*stock_attention):
            masks = make_mask(*map(resized, arguments), **{name: resized(value) for name, value in keywords.items()})
        if mask_index is None:
            return masks
        return masks[0] if masks[mask_index] is None else masks[mask_index]

    if has_chunks:
        return MaskPlan(build=partial(build, 0)), MaskPlan(build=partial(build, 1))
    return MaskPlan(build=partial(build, None))
