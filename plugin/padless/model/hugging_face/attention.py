"""padless's attention and mask, as transformers' interfaces call them."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor

from padless.model.attention.attend import attend
from padless.model.attention.options import AttentionOptions
from padless.model.inputs import FlatInputs
from padless.model.patching import check_gradients_can_flow, check_is_own_pass

ATTENTION_NAME = "padless"
HAS_MASK_INTERFACE = hasattr(transformers, "AttentionMaskInterface")

# Layers hand these keywords on without meaning them for attention. Any other keyword may change the result.
_PASSED_THROUGH = {
    *("position_ids", "cache_position", "use_cache", "is_causal", "return_dict", "logits_to_keep"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "position_embeddings", "layer_idx"),
}

_MaskArgument = Any  # What transformers passes to a mask function differs from release to release.


class _AttentionLayer(Protocol):
    """What is read of a model's attention module. The backbone patches `padless_inputs` in."""

    padless_inputs: FlatInputs
    layer_idx: int
    floor_scale: float  # Only Llama 4 has this and the next.
    attn_scale: float


class MaskPlan:
    """What a model's layers are handed in the place of an attention mask.

    Attributes:
        window: The sliding window, if the mask would have one.
        chunk: The size of a chunk, if the mask would keep attention within chunks.
        build: Makes the model's own mask for so many rows and tokens, for a layer that runs per sequence.
        has_own_pattern: Whether `window` and `chunk` may fail to describe the mask.
    """

    def __init__(
        self, window: int | None = None, chunk: int | None = None, build: Callable[[int, int], object] | None = None
    ) -> None:
        self.window = window
        self.chunk = chunk
        self.build = build
        self.has_own_pattern = False


def _plan_mask(config: "transformers.PretrainedConfig", **arguments: _MaskArgument) -> MaskPlan | None:
    """Stand in for a mask function of transformers. None means plain causal attention in every layer."""
    local_size = arguments.get("local_size")
    has_custom_function = bool(arguments.get("use_vmap"))
    original_attention = config.padless_own_attention  # This is None unless some layer runs per sequence.
    if local_size is None and original_attention is None and not has_custom_function:
        return None

    def build(rows: int, tokens: int) -> object:
        resized = {**arguments, "batch_size": rows, "q_length": tokens, "kv_length": tokens, "attention_mask": None}
        if "cache_position" in arguments:
            resized["cache_position"] = arguments["cache_position"][:tokens]
        # The mask function may look up a row's own padding, which it knows for one row.
        is_visible = arguments["mask_function"]
        resized["mask_function"] = lambda row, head, query, key: is_visible(row * 0, head, query, key)
        return transformers.AttentionMaskInterface()[original_attention](config=config, **resized)

    # transformers gives a window and a chunk under one name, so only the config tells which it is.
    is_chunk = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    is_ambiguous = is_chunk and local_size == getattr(config, "sliding_window", None)
    plan = MaskPlan(chunk=local_size, build=build) if is_chunk else MaskPlan(window=local_size, build=build)
    plan.has_own_pattern = has_custom_function or is_ambiguous
    return plan


def _attention(
    module: _AttentionLayer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskPlan | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **other_keywords: object,
) -> tuple[Tensor, None]:
    """Stand in for an attention function of transformers.

    It takes `[1, heads, tokens, size]`, and returns `[1, tokens, heads, size]` and no weights. `s_aux` are the sinks.
    """
    check_is_own_pass()
    inputs = module.padless_inputs
    check_gradients_can_flow(inputs.wants_gradients)
    _refuse_unknown_keywords(other_keywords)
    plan = attention_mask if isinstance(attention_mask, MaskPlan) else MaskPlan()
    # GPT-2 of transformers 4.51 passes on a mask of the padding alone, which has one row.
    is_full_mask = isinstance(attention_mask, Tensor) and attention_mask.shape[-3:-1] != (1, 1)
    if plan.has_own_pattern or is_full_mask:
        raise NotImplementedError("its attention mask has a pattern of its own")
    if scaling is None:
        scaling = _default_scale(module, query.shape[-1])
    if getattr(module, "padless_tunes_temperature", False):
        query = _tune_temperature(module, query, inputs.position_ids)
    window = plan.window if HAS_MASK_INTERFACE else sliding_window
    options = AttentionOptions(scaling, dropout, window, plan.chunk, softcap)
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return attend(query, key, value, inputs.handle, options, s_aux)[None].contiguous(), None


def _refuse_unknown_keywords(keywords: dict[str, object]) -> None:
    for name, value in keywords.items():
        if name not in _PASSED_THROUGH and value is not None and value is not False:
            raise NotImplementedError(f"its attention takes `{name}`, which padless's does not")


def _default_scale(module: _AttentionLayer, head_size: int) -> float:
    """Return the scale of a layer that passes none. GPT-2 leaves its two settings to the attention function."""
    scale = head_size**-0.5 if getattr(module, "scale_attn_weights", True) else 1.0
    if getattr(module, "scale_attn_by_inverse_layer_idx", False):
        scale /= module.layer_idx + 1
    return scale


def _tune_temperature(module: _AttentionLayer, query: Tensor, position_ids: Tensor) -> Tensor:
    """Scale Llama 4's queries by their position in the sequence. The model itself would go by the index in the row."""
    steps = torch.floor((position_ids.to(query.device).float() + 1) / module.floor_scale)
    scales = torch.log1p(steps) * module.attn_scale + 1
    return (query * scales[:, None, :, None]).to(query.dtype)


transformers.AttentionInterface.register(ATTENTION_NAME, _attention)
if HAS_MASK_INTERFACE:
    transformers.AttentionMaskInterface.register(ATTENTION_NAME, _plan_mask)
