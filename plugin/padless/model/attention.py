"""Causal attention that stays within each sequence of a flat row. Needs torch alone."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

_QUERY_BLOCK = 512


class Layout:
    """Where the sequences lie. A sequence with fewer queries than keys has the queries of its last positions.

    Not a dataclass, since FSDP would copy one for every layer.
    """

    def __init__(
        self, query_lengths: Sequence[int], key_lengths: Sequence[int], key_index: Tensor | None, device: torch.device
    ) -> None:
        self.query_lengths, self.key_lengths = list(query_lengths), list(key_lengths)
        self.key_index = key_index  # The token behind each key, where sequences share tokens.
        self.query_bounds, self.key_bounds = (
            torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
            for lengths in (query_lengths, key_lengths)
        )
        self.uses = 0


class Rules(NamedTuple):
    scale: float
    dropout: float = 0.0
    window: int | None = None  # A query sees this many keys, its own among them.
    softcap: float | None = None
    slopes: Tensor | None = None  # ALiBi's, one for each head.


def attend(query: Tensor, key: Tensor, value: Tensor, layout: Layout, rules: Rules) -> Tensor:
    """Takes and gives `[tokens, heads, size]`. Keys and values may have fewer heads."""
    layout.uses += 1
    query, key, value = in_compute_type(query, key, value)
    if layout.key_index is not None:
        key, value = key.index_select(0, layout.key_index), value.index_select(0, layout.key_index)
    if rules.window is not None and rules.window >= max(layout.key_lengths):
        rules = rules._replace(window=None)
    return choose_kernel(query, value, rules)(query, key, value, layout, rules)


def in_compute_type(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rotary embeddings leave queries and keys in fp32 under autocast."""
    device = value.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    return query.to(dtype), key.to(dtype), value.to(dtype)


def choose_kernel(query: Tensor, value: Tensor, rules: Rules) -> Callable[..., Tensor]:
    size = query.shape[-1]
    fits = query.dtype in (torch.float16, torch.bfloat16) and size % 8 == 0 and size <= 256 and size == value.shape[-1]
    if not (query.is_cuda and fits and torch.version.cuda):
        return by_sequence
    capability = torch.cuda.get_device_capability(query.device)
    # Only the A100 and H100 have the shared memory for the backward pass of the largest heads.
    if capability < (8, 0) or (size > 192 and capability not in ((8, 0), (9, 0))):
        return by_sequence
    if _flash_attn() and not (rules.softcap and rules.dropout):
        return with_flash_attn
    return with_torch_kernel if rules.softcap is None and rules.slopes is None else by_sequence


@functools.cache
def _flash_attn() -> Any:
    try:
        import flash_attn
    except ImportError:
        return None
    has_softcap = tuple(map(int, flash_attn.__version__.split(".")[:2])) >= (2, 6)
    return flash_attn if has_softcap else None


def _varlen_arguments(query: Tensor, key: Tensor, value: Tensor, layout: Layout) -> tuple[Any, ...]:
    tensors = (each if each.stride(-1) == 1 else each.contiguous() for each in (query, key, value))
    return *tensors, layout.query_bounds, layout.key_bounds, max(layout.query_lengths), max(layout.key_lengths)


def with_flash_attn(query: Tensor, key: Tensor, value: Tensor, layout: Layout, rules: Rules) -> Tensor:
    return _flash_attn().flash_attn_varlen_func(
        *_varlen_arguments(query, key, value, layout),
        dropout_p=rules.dropout,
        softmax_scale=rules.scale,
        causal=True,
        window_size=(-1, -1) if rules.window is None else (rules.window - 1, 0),
        softcap=rules.softcap or 0.0,
        alibi_slopes=rules.slopes,
    )


def with_torch_kernel(query: Tensor, key: Tensor, value: Tensor, layout: Layout, rules: Rules) -> Tensor:
    window = {} if rules.window is None else {"window_size_left": rules.window - 1, "window_size_right": 0}
    arguments = _varlen_arguments(query, key, value, layout)
    return torch.ops.aten._flash_attention_forward(*arguments, rules.dropout, True, False, scale=rules.scale, **window)[
        0
    ]


def by_sequence(query: Tensor, key: Tensor, value: Tensor, layout: Layout, rules: Rules) -> Tensor:
    # A group of query heads becomes a batch entry, so shared keys need no copy and the fused kernels still apply.
    groups = query.shape[1] // key.shape[1]
    queries = query.unflatten(1, (-1, groups)).split(layout.query_lengths)
    keys, values = (each.unsqueeze(2).split(layout.key_lengths) for each in (key, value))
    results = []
    for pieces in zip(queries, keys, values, strict=True):
        q, k, v = (each.permute(1, 2, 0, 3).expand(-1, groups, -1, -1) for each in pieces)
        results += [each.permute(2, 0, 1, 3) for each in _one_sequence(q, k, v, rules)]
    return torch.cat(results).flatten(1, 2)


def _one_sequence(query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> list[Tensor]:
    queries, keys = query.shape[2], key.shape[2]
    needs_scores = rules.softcap is not None or rules.slopes is not None
    # The fused causal kernel aligns to the top left. Unless a shared prefix is most of the sequence, blank queries
    # in its place are faster than a mask.
    if not needs_scores and keys <= (rules.window or keys) and 3 * queries >= keys:
        query = functional.pad(query, (0, 0, keys - queries, 0)) if queries < keys else query
        result = functional.scaled_dot_product_attention(
            query, key, value, None, rules.dropout, True, scale=rules.scale
        )
        return [result[:, :, keys - queries :] if queries < keys else result]
    results, end = [], keys - queries
    for block in query.split(_QUERY_BLOCK, 2):
        first_key, end = max(0, end + 1 - (rules.window or keys)), end + block.shape[2]
        seen = (key, value) if end - first_key == keys else (key[:, :, first_key:end], value[:, :, first_key:end])
        if queries > _QUERY_BLOCK and torch.is_grad_enabled():  # Kept, the blocks' masks would add up to a square.
            results.append(checkpoint(_last_queries, block, *seen, rules, use_reentrant=False))
        else:
            results.append(_last_queries(block, *seen, rules))
    return results


def _last_queries(query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor:
    positions = torch.arange(key.shape[2], device=key.device)
    distance = positions[-query.shape[2] :, None] - positions
    is_seen = distance >= 0 if rules.window is None else (distance >= 0) & (distance < rules.window)
    bias = None if rules.slopes is None else -rules.slopes.view(*query.shape[:2], 1, 1) * distance
    return masked_attention(query, key, value, is_seen, rules, bias)


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, is_seen: Tensor, rules: Rules, bias: Tensor | None = None
) -> Tensor:
    """Takes and gives `[batch, heads, tokens, size]`."""
    if rules.softcap is None and bias is None:
        return functional.scaled_dot_product_attention(query, key, value, is_seen, rules.dropout, scale=rules.scale)
    scores = (query @ key.mT).float() * rules.scale
    if rules.softcap is not None:
        scores = torch.tanh(scores / rules.softcap) * rules.softcap
    weights = (scores if bias is None else scores + bias).masked_fill(~is_seen, -torch.inf).softmax(-1)
    return functional.dropout(weights, rules.dropout).to(value.dtype) @ value
