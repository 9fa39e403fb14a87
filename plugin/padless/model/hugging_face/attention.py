"""padless's attention and mask, as transformers' interfaces call them."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from padless.model.attention.attend import attend
from padless.model.attention.options import AttentionOptions
from padless.model.inputs import FlatInputs
from padless.model.patching import check_gradients_can_flow

ATTENTION_NAME = "padless"
HAS_MASK_INTERFACE = hasattr(transformers, "AttentionMaskInterface")

# What layers hand on without its being meant for attention. Any other keyword may change the result.
_PASSED_THROUGH = {
    *("position_ids", "cache_position", "use_cache", "is_causal", "return_dict", "logits_to_keep"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "position_embeddings", "layer_idx"),
}


class MaskPlan:
    """Stands for a mask: the limits on what a query sees, and how to build the model's own for `[rows, tokens]`."""

    def __init__(
        self, window: int | None = None, chunk: int | None = None, build: Callable[[int, int], Any] | None = None
    ) -> None:
        self.window, self.chunk, self.build = window, chunk, build
        self.has_own_pattern = False


def _mask(config: Any, **given: Any) -> MaskPlan | None:
    size, own_name = given.get("local_size"), config.padless_own_attention
    if size is None and own_name is None and not given.get("use_vmap"):
        return None

    def build(rows: int, tokens: int) -> Any:
        sizes: dict[str, Any] = {"batch_size": rows, "q_length": tokens, "kv_length": tokens, "attention_mask": None}
        if "cache_position" in given:
            sizes["cache_position"] = given["cache_position"][:tokens]
        # The pattern may look up a row's own padding, which it knows for one row.
        pattern = given["mask_function"]
        sizes["mask_function"] = lambda row, head, query, key: pattern(row * 0, head, query, key)
        return transformers.AttentionMaskInterface()[own_name](config=config, **{**given, **sizes})

    is_chunk = size is not None and size == getattr(config, "attention_chunk_size", None)
    plan = MaskPlan(None if is_chunk else size, size if is_chunk else None, build)
    plan.has_own_pattern = bool(given.get("use_vmap")) or (is_chunk and size == getattr(config, "sliding_window", None))
    return plan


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
    check_gradients_can_flow(inputs.wants_gradients)
    for name, given in others.items():
        if name not in _PASSED_THROUGH and given is not None and given is not False:
            raise NotImplementedError(f"its attention takes `{name}`, which padless's does not")
    plan = attention_mask if isinstance(attention_mask, MaskPlan) else MaskPlan()
    # GPT-2 of transformers 4.51 passes on a mask of the padding alone, which has one row.
    if plan.has_own_pattern or (isinstance(attention_mask, Tensor) and attention_mask.shape[-3:-1] != (1, 1)):
        raise NotImplementedError("its attention mask has a pattern of its own")
    if scaling is None:  # GPT-2 leaves this to its own function.
        scaling = query.shape[-1] ** -0.5 if getattr(module, "scale_attn_weights", True) else 1.0
        if getattr(module, "scale_attn_by_inverse_layer_idx", False):
            scaling /= module.layer_idx + 1
    if getattr(module, "padless_tunes_temperature", False):  # Llama 4 would go by the place in the row.
        stretches = torch.floor((inputs.position_ids.float() + 1) / module.floor_scale)
        query = (query * (torch.log1p(stretches) * module.attn_scale + 1)[:, None, :, None]).to(query.dtype)
    rules = AttentionOptions(
        scaling, dropout, plan.window if HAS_MASK_INTERFACE else sliding_window, plan.chunk, softcap
    )
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    return attend(query, key, value, inputs.handle, rules, s_aux)[None].contiguous(), None


transformers.AttentionInterface.register(ATTENTION_NAME, _attention)
if HAS_MASK_INTERFACE:
    transformers.AttentionMaskInterface.register(ATTENTION_NAME, _mask)
