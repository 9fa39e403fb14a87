"""Flat rows in transformers' models. Needs torch and transformers alone."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from padless.model.attention import Layout, Rules, attend, in_compute_type, masked_attention
from padless.model.backbone import Backbone, Change, patched_attributes
from padless.model.row import Row

ATTENTION_NAME = "padless"

_is_flat = ContextVar("is_flat", default=False)


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    head_mask: Any = None,
    padless_layout: Layout | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """The layout comes as an argument, since a checkpointed layer runs again when `forward` is long over."""
    if scaling is None:  # GPT-2 leaves this to its own function.
        scaling = query.shape[-1] ** -0.5 if getattr(module, "scale_attn_weights", True) else 1.0
        if getattr(module, "scale_attn_by_inverse_layer_idx", False):
            scaling /= module.layer_idx + 1
    rules = Rules(scaling, dropout, sliding_window, softcap)
    layout = next((each for each in (padless_layout, head_mask, attention_mask) if isinstance(each, Layout)), None)
    if layout is not None:
        query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
        return attend(query, key, value, layout, rules)[None], None
    if _is_flat.get():
        raise NotImplementedError("its layers do not hand their arguments on to the attention function")
    return _attend_in_rows(query, key, value, attention_mask, rules).transpose(1, 2).contiguous(), None


def _attend_in_rows(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rules: Rules) -> Tensor:
    """Padded batches and decoding, for which the model has built a mask that includes any window."""
    query, key, value = in_compute_type(query, key, value)
    queries, keys, groups = query.shape[2], key.shape[2], query.shape[1] // key.shape[1]
    if groups > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    is_seen = None if mask is None else mask[..., :keys] > torch.finfo(mask.dtype).min / 2
    if is_seen is None or is_seen.shape[-2] < queries:  # GPT-2's mask marks only the padding.
        causal = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
        is_seen = causal if is_seen is None else is_seen & causal
    # Left padding sees nothing, which would give NaN.
    return masked_attention(query, key, value, is_seen | ~is_seen.any(-1, keepdim=True), rules)


AttentionInterface.register(ATTENTION_NAME, attention)


class HuggingFaceBackbone(Backbone):
    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        self._family = inner.config.model_type
        self._mask_makers = [each for each in inner.modules() if hasattr(type(each), "_update_causal_mask")]
        self._decoder = inner.base_model
        inner.config._attn_implementation = ATTENTION_NAME
        if self._family == "gpt2":
            self._decoder._attn_implementation = ATTENTION_NAME
            self.longest_sequence = inner.config.n_positions

    def call(self, model: nn.Module, row: Row) -> Any:
        # GPT-2 hands its layers no keywords, and GPT-NeoX drops them under checkpointing: there it goes as a mask.
        as_mask = row.layout if self._family == "gpt_neox" else None
        changes: list[Change] = [(each, "_update_causal_mask", lambda *_, **__: as_mask) for each in self._mask_makers]
        keywords = {} if self._family in ("gpt2", "gpt_neox") else {"padless_layout": row.layout}
        if self._family == "gpt2":
            changes.append((self._decoder, "get_head_mask", lambda _, layers: [row.layout] * layers))
        token = _is_flat.set(True)
        try:
            with patched_attributes(*changes):
                return model(
                    input_ids=row.input_ids,
                    position_ids=row.position_ids,
                    use_cache=False,
                    return_dict=True,
                    **keywords,
                )
        finally:
            _is_flat.reset(token)

    def call_unchanged(self, model: nn.Module, input_ids: Tensor) -> Tensor:
        with patched_attributes((self.inner.config, "_attn_implementation_internal", "eager")):
            mask = torch.ones_like(input_ids)
            return model(input_ids=input_ids, attention_mask=mask, use_cache=False, return_dict=True).logits
