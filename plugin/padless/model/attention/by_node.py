"""Attention node by node, for any device.

A node's tokens and its descendants' are one run, which attends to the node's keys alone, causally from the top left.
Each query's partial results are merged by their log-sum-exp. So no key is copied, and its gradient comes from one node.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from padless.model.attention.options import AttentionOptions, Call
from padless.model.device import at_least_fp32, to_device

_TILE_QUERIES, _TILE_KEYS = 256, 2048

aten = torch.ops.aten


class _Tile(NamedTuple):
    queries: slice
    keys: slice
    is_fused: bool


def _by_group(tensor: Tensor, key_heads: int) -> Tensor:
    """`[tokens, heads, size]` as `[key heads, heads of each, tokens, size]`, so that grouped keys need no copy."""
    return tensor.unflatten(1, (key_heads, -1)).permute(1, 2, 0, 3)


class ByNode:
    """Plain tensor arithmetic, a tile of scores at a time. Subclasses hand whole nodes to a fused operator."""

    name = "plain"

    def suits(self, query: Tensor, rules: AttentionOptions) -> bool:
        return True

    def fused_forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def fused_backward(self, grad: Tensor, *saved: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        """`saved` are the query, key, value, output and log-sum-exp."""
        raise NotImplementedError

    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        key_heads, exact = call.key.shape[1], at_least_fp32(call.query.dtype)
        query, key, value = (_by_group(each, key_heads) for each in call[:3])
        result = call.query.new_zeros(call.query.shape, dtype=exact)
        output, total = _by_group(result, key_heads), query.new_full(query.shape[:3], -torch.inf, dtype=exact)
        plain, written = _PlainTiles(call), 0
        for tile in self._tiles(call):
            q, k, v = query[:, :, tile.queries], key[:, :, tile.keys], value[:, :, tile.keys]
            part, own = self.fused_forward(q, k, v, call.rules.scale) if tile.is_fused else plain.forward(tile, q, k, v)
            if tile.queries.start >= written:  # The first result for these queries.
                output[:, :, tile.queries], total[:, :, tile.queries] = part, own
            else:
                merged = torch.logaddexp(total[:, :, tile.queries], own)
                output[:, :, tile.queries].lerp_(part.to(exact), (own - merged).exp()[..., None])
                total[:, :, tile.queries] = merged
            written = max(written, tile.queries.stop)
        return result.to(call.query.dtype), total.flatten(0, 1)

    def backward(self, call: Call, output: Tensor, log_sum_exp: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        key_heads, exact = call.key.shape[1], at_least_fp32(call.query.dtype)
        query, key, value, output, grad = (_by_group(each, key_heads) for each in (*call[:3], output, grad))
        total = log_sum_exp.unflatten(0, (key_heads, -1))
        results = [each.new_zeros(each.shape, dtype=exact) for each in call[:3]]
        query_grad, key_grad, value_grad = (_by_group(each, key_heads) for each in results)
        plain = _PlainTiles(call)
        for tile in self._tiles(call):
            g, q, o, own = (each[:, :, tile.queries] for each in (grad, query, output, total))
            saved = q, key[:, :, tile.keys], value[:, :, tile.keys], o, own
            if tile.is_fused:
                parts = self.fused_backward(g, *saved, scale=call.rules.scale)
            else:
                parts = plain.backward(tile, g, *saved)
            query_grad[:, :, tile.queries].add_(parts[0])
            key_grad[:, :, tile.keys].add_(parts[1].sum(1, keepdim=True, dtype=exact))
            value_grad[:, :, tile.keys].add_(parts[2].sum(1, keepdim=True, dtype=exact))
        return results[0], results[1], results[2]

    def _tiles(self, call: Call) -> Iterator[_Tile]:
        rules, positions = call.rules, call.tree.positions
        may_fuse = type(self) is not ByNode and not (rules.dropout or rules.softcap) and rules.slopes is None

        def first_seen(position: int) -> int:
            by_window = position + 1 - rules.window if rules.window else 0
            return max(by_window, position - position % rules.chunk if rules.chunk else 0)

        for start, end, subtree_end in call.tree.nodes:
            first = int(positions[start])
            is_cut = (rules.window or rules.chunk) and first_seen(int(positions[start:subtree_end].max())) > first
            if may_fuse and not is_cut:
                yield _Tile(slice(start, subtree_end), slice(start, end), True)
                continue
            for top in range(start, subtree_end, _TILE_QUERIES):
                queries = slice(top, min(top + _TILE_QUERIES, subtree_end))
                left = start + max(0, first_seen(int(positions[queries].min())) - first)
                right = min(end, queries.stop)
                for edge in range(left, right, _TILE_KEYS):
                    yield _Tile(queries, slice(edge, min(edge + _TILE_KEYS, right)), False)


class _PlainTiles:
    """Both passes go through the tiles in one order, so they draw the same dropout."""

    def __init__(self, call: Call) -> None:
        self._tree, self._rules, self._device = call.tree, call.rules, call.query.device
        self._exact = at_least_fp32(call.query.dtype)
        if call.rules.dropout:
            self._generator = torch.Generator(self._device).manual_seed(call.seed)

    def _scores(self, tile: _Tile, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor | None]:
        """Also the slope of the softcap. What is not seen gets the lowest finite score, so that no row gives NaN."""
        rules, cache = self._rules, self._tree.cache
        if ("positions", self._device) not in cache:
            cache["positions", self._device] = to_device(self._tree.positions, self._device)
        at, seen_at = cache["positions", self._device][tile.queries, None], cache["positions", self._device][tile.keys]
        distance = at - seen_at
        is_hidden = distance < 0
        if rules.window:
            is_hidden |= distance >= rules.window
        if rules.chunk:
            is_hidden |= at // rules.chunk != seen_at // rules.chunk
        scores, slope = (query @ key.mT).mul_(rules.scale), None
        if rules.softcap:
            slope = 1 - scores.div_(rules.softcap).tanh_().square()
            scores.mul_(rules.softcap)
        if rules.slopes is not None:
            scores.sub_(rules.slopes.view(*query.shape[:2], 1, 1) * distance)
        return scores.masked_fill_(is_hidden, torch.finfo(scores.dtype).min), slope

    def _dropout(self, weights: Tensor) -> Tensor | float:
        rate = self._rules.dropout
        return torch.empty_like(weights).bernoulli_(1 - rate, generator=self._generator) / (1 - rate) if rate else 1.0

    def forward(self, tile: _Tile, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = (each.to(self._exact) for each in tensors)
        scores, _ = self._scores(tile, query, key)
        total = scores.logsumexp(-1)
        weights = scores.sub_(total[..., None]).exp_()
        return weights.mul_(self._dropout(weights)) @ value, total

    def backward(self, tile: _Tile, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        grad, query, key, value, output, total = (each.to(self._exact) for each in tensors)
        scores, slope = self._scores(tile, query, key)
        weights = scores.sub_(total[..., None]).exp_()
        kept = self._dropout(weights)
        score_grad = (grad @ value.mT).mul_(kept).sub_((grad * output).sum(-1, keepdim=True)).mul_(weights)
        score_grad.mul_(self._rules.scale if slope is None else slope.mul_(self._rules.scale))
        return score_grad @ key, score_grad.mT @ query, weights.mul_(kept).mT @ grad


class FusedOnCpu(ByNode):
    """In fp32 at least, since the operator adds up a key's gradient in the type of its inputs."""

    name = "fused on CPU"

    def suits(self, query: Tensor, rules: AttentionOptions) -> bool:
        return query.device.type == "cpu"

    @staticmethod
    def _ready(tensors: tuple[Tensor, ...]) -> Iterator[Tensor]:
        exact, groups = at_least_fp32(tensors[0].dtype), tensors[0].shape[1]
        return (each.to(exact).expand(-1, groups, *each.shape[2:]) for each in tensors)

    def fused_forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        tensors = self._ready((query, key, value))
        return aten._scaled_dot_product_flash_attention_for_cpu(*tensors, 0.0, True, scale=scale)

    def fused_backward(self, grad: Tensor, *saved: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        tensors = self._ready((grad, *saved))
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, True, scale=scale)


class MemoryEfficient(ByNode):
    """SDPA's kernel for fp32, for large heads, and for GPUs before Ampere."""

    name = "memory-efficient"

    def suits(self, query: Tensor, rules: AttentionOptions) -> bool:
        if not (query.is_cuda and torch.version.cuda):
            return False
        has_bf16 = query.dtype == torch.bfloat16 and torch.cuda.get_device_capability(query.device) >= (8, 0)
        return has_bf16 or query.dtype in (torch.float16, torch.float32)

    @staticmethod
    def _ready(tensors: tuple[Tensor, ...]) -> list[Tensor]:
        """In the operator's own memory order, which its backward pass takes for granted."""
        groups = tensors[0].shape[1]
        return [each.expand(-1, groups, -1, -1).transpose(1, 2).contiguous().transpose(1, 2) for each in tensors]

    def fused_forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        tensors = self._ready((query, key, value))
        output, total, *_ = aten._scaled_dot_product_efficient_attention(*tensors, None, True, 0.0, True, scale=scale)
        return output, total[:, :, : query.shape[2]]

    def fused_backward(self, grad: Tensor, *saved: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        grad, query, key, value, output = self._ready((grad, *saved[:4]))
        # The operator keeps the log-sum-exp in rows of a multiple of 32.
        total = functional.pad(saved[4], (0, -query.shape[2] % 32), value=torch.inf).contiguous()
        no_seed, wanted = torch.zeros((), dtype=torch.int64), [True, True, True, False]
        return aten._scaled_dot_product_efficient_attention_backward(
            grad, query, key, value, None, output, total, no_seed, no_seed, 0.0, wanted, True, scale=scale
        )[:3]
