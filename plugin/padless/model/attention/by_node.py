"""Attention node by node, for any device.

A node's tokens and its descendants' are one run, which attends to the node's keys alone, causally from the top left.
Each query's partial results are merged by their log-sum-exp. So no key is copied, and its gradient comes from one node.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from padless.model.attention.options import AttentionOptions, Gradients, KernelCall
from padless.model.device import at_least_fp32, to_device

_TILE_QUERIES, _TILE_KEYS = 256, 2048

aten = torch.ops.aten


class _Tile(NamedTuple):
    """A block of the score matrix that is computed in one go, by a fused operator or by plain arithmetic."""

    queries: slice
    keys: slice
    is_fused: bool


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """View `[tokens, heads, size]` as `[key heads, heads per key head, tokens, size]`, so no key needs a copy."""
    return tensor.unflatten(1, (key_heads, -1)).permute(1, 2, 0, 3)


def _first_visible(position: int, options: AttentionOptions) -> int:
    """Return the position of the first key that the query at this position sees."""
    window_start = position + 1 - options.window if options.window else 0
    chunk_start = position - position % options.chunk if options.chunk else 0
    return max(window_start, chunk_start)


class ByNode:
    """A kernel of plain tensor arithmetic, one tile of scores at a time.

    Subclasses hand whole nodes to a fused operator. Its tensors are `[key heads, heads per key head, tokens, size]`.
    """

    name = "plain"
    has_fused_operator = False

    def supports(self, query: Tensor, options: AttentionOptions) -> bool:
        return True

    def fused_forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """Return the output and the `lse` of one node, causal from the top left."""
        raise NotImplementedError

    def fused_backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, *, scale: float
    ) -> Gradients:
        """Return one node's part of the gradients. `output` and `lse` are merged over all nodes."""
        raise NotImplementedError

    def forward(self, call: KernelCall) -> tuple[Tensor, Tensor]:
        key_heads, sum_dtype = call.key.shape[1], at_least_fp32(call.query.dtype)
        query, key, value = (_by_key_head(tensor, key_heads) for tensor in (call.query, call.key, call.value))
        result = call.query.new_zeros(call.query.shape, dtype=sum_dtype)
        output = _by_key_head(result, key_heads)
        lse = query.new_full(query.shape[:3], -torch.inf, dtype=sum_dtype)
        plain = _PlainTiles(call)
        written_until = 0
        for tile in self._tiles(call):
            inputs = query[:, :, tile.queries], key[:, :, tile.keys], value[:, :, tile.keys]
            if tile.is_fused:
                tile_output, tile_lse = self.fused_forward(*inputs, call.options.scale)
            else:
                tile_output, tile_lse = plain.forward(tile, *inputs)
            if tile.queries.start >= written_until:  # This is the first result for these queries.
                output[:, :, tile.queries] = tile_output
                lse[:, :, tile.queries] = tile_lse
            else:
                merged_lse = torch.logaddexp(lse[:, :, tile.queries], tile_lse)
                output[:, :, tile.queries].lerp_(tile_output.to(sum_dtype), (tile_lse - merged_lse).exp()[..., None])
                lse[:, :, tile.queries] = merged_lse
            written_until = max(written_until, tile.queries.stop)
        return result.to(call.query.dtype), lse.flatten(0, 1)

    def backward(self, call: KernelCall, output: Tensor, lse: Tensor, grad: Tensor) -> Gradients:
        key_heads, sum_dtype = call.key.shape[1], at_least_fp32(call.query.dtype)
        inputs = call.query, call.key, call.value
        query, key, value, output, grad = (_by_key_head(tensor, key_heads) for tensor in (*inputs, output, grad))
        lse = lse.unflatten(0, (key_heads, -1))
        results = [tensor.new_zeros(tensor.shape, dtype=sum_dtype) for tensor in inputs]
        query_grad, key_grad, value_grad = (_by_key_head(result, key_heads) for result in results)
        plain = _PlainTiles(call)
        for tile in self._tiles(call):
            tensors = (
                grad[:, :, tile.queries],
                query[:, :, tile.queries],
                key[:, :, tile.keys],
                value[:, :, tile.keys],
                output[:, :, tile.queries],
                lse[:, :, tile.queries],
            )
            if tile.is_fused:
                query_part, key_part, value_part = self.fused_backward(*tensors, scale=call.options.scale)
            else:
                query_part, key_part, value_part = plain.backward(tile, *tensors)
            query_grad[:, :, tile.queries].add_(query_part)
            key_grad[:, :, tile.keys].add_(key_part.sum(1, keepdim=True, dtype=sum_dtype))
            value_grad[:, :, tile.keys].add_(value_part.sum(1, keepdim=True, dtype=sum_dtype))
        return results[0], results[1], results[2]

    def _tiles(self, call: KernelCall) -> Iterator[_Tile]:
        """Yield one fused tile for each node that allows it, and for any other node the small tiles that cover it."""
        options, positions = call.options, call.tree.positions
        needs_plain_arithmetic = options.dropout or options.softcap or options.slopes is not None
        can_fuse = self.has_fused_operator and not needs_plain_arithmetic
        for start, end, subtree_end in call.tree.nodes:
            node_position = int(positions[start])
            is_partly_out_of_reach = False
            if options.window or options.chunk:
                deepest_position = int(positions[start:subtree_end].max())
                is_partly_out_of_reach = _first_visible(deepest_position, options) > node_position
            if can_fuse and not is_partly_out_of_reach:
                yield _Tile(slice(start, subtree_end), slice(start, end), is_fused=True)
                continue
            for query_start in range(start, subtree_end, _TILE_QUERIES):
                queries = slice(query_start, min(query_start + _TILE_QUERIES, subtree_end))
                first_visible = _first_visible(int(positions[queries].min()), options)
                visible_start = start + max(0, first_visible - node_position)
                visible_end = min(end, queries.stop)
                for key_start in range(visible_start, visible_end, _TILE_KEYS):
                    yield _Tile(queries, slice(key_start, min(key_start + _TILE_KEYS, visible_end)), is_fused=False)


class _PlainTiles:
    """The arithmetic of tiles that are not fused. Both passes visit them in one order, so draw the same dropout."""

    def __init__(self, call: KernelCall) -> None:
        self._tree = call.tree
        self._options = call.options
        self._device = call.query.device
        self._dtype = at_least_fp32(call.query.dtype)
        if call.options.dropout:
            self._generator = torch.Generator(self._device).manual_seed(call.seed)

    def _scores(self, tile: _Tile, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the tile's scores, and the derivative of any softcap.

        A hidden key gets the lowest finite score, so that no row gives NaN.
        """
        options, tree = self._options, self._tree
        positions = tree.cached(("positions", self._device), lambda: to_device(tree.positions, self._device))
        query_positions, key_positions = positions[tile.queries, None], positions[tile.keys]
        distance = query_positions - key_positions
        is_hidden = distance < 0
        if options.window:
            is_hidden |= distance >= options.window
        if options.chunk:
            is_hidden |= query_positions // options.chunk != key_positions // options.chunk
        scores = (query @ key.mT).mul_(options.scale)
        softcap_derivative = None
        if options.softcap:
            scores.div_(options.softcap).tanh_()
            softcap_derivative = 1 - scores.square()
            scores.mul_(options.softcap)
        if options.slopes is not None:
            scores.sub_(options.slopes.view(*query.shape[:2], 1, 1) * distance)
        return scores.masked_fill_(is_hidden, torch.finfo(scores.dtype).min), softcap_derivative

    def _draw_dropout(self, weights: Tensor) -> Tensor | float:
        """Return the factor by which dropout multiplies each weight."""
        rate = self._options.dropout
        if not rate:
            return 1.0
        return torch.empty_like(weights).bernoulli_(1 - rate, generator=self._generator) / (1 - rate)

    def forward(self, tile: _Tile, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = (tensor.to(self._dtype) for tensor in tensors)
        scores, _ = self._scores(tile, query, key)
        lse = scores.logsumexp(-1)
        weights = scores.sub_(lse[..., None]).exp_()
        return weights.mul_(self._draw_dropout(weights)) @ value, lse

    def backward(self, tile: _Tile, *tensors: Tensor) -> Gradients:
        grad, query, key, value, output, lse = (tensor.to(self._dtype) for tensor in tensors)
        scores, softcap_derivative = self._scores(tile, query, key)
        weights = scores.sub_(lse[..., None]).exp_()
        dropout = self._draw_dropout(weights)
        weight_grad = (grad @ value.mT).mul_(dropout)
        score_grad = weight_grad.sub_((grad * output).sum(-1, keepdim=True)).mul_(weights)
        if softcap_derivative is None:
            score_grad.mul_(self._options.scale)
        else:
            score_grad.mul_(softcap_derivative.mul_(self._options.scale))
        return score_grad @ key, score_grad.mT @ query, weights.mul_(dropout).mT @ grad


class FusedOnCpu(ByNode):
    """SDPA's kernel for the CPU. It runs in fp32 at least, since it adds up a key's gradient in its inputs' dtype."""

    name = "fused on CPU"
    has_fused_operator = True

    def supports(self, query: Tensor, options: AttentionOptions) -> bool:
        return query.device.type == "cpu"

    @staticmethod
    def _for_operator(*tensors: Tensor) -> list[Tensor]:
        """Promote the tensors to fp32 at least, and give each as many heads as the first."""
        dtype, heads = at_least_fp32(tensors[0].dtype), tensors[0].shape[1]
        return [tensor.to(dtype).expand(-1, heads, *tensor.shape[2:]) for tensor in tensors]

    def fused_forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        tensors = self._for_operator(query, key, value)
        return aten._scaled_dot_product_flash_attention_for_cpu(*tensors, 0.0, True, scale=scale)

    def fused_backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, *, scale: float
    ) -> Gradients:
        tensors = self._for_operator(grad, query, key, value, output, lse)
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, True, scale=scale)


class MemoryEfficient(ByNode):
    """SDPA's CUDA kernel for fp32, for large heads, and for GPUs before Ampere."""

    name = "memory-efficient"
    has_fused_operator = True

    def supports(self, query: Tensor, options: AttentionOptions) -> bool:
        if not (query.is_cuda and torch.version.cuda):
            return False
        if query.dtype == torch.bfloat16:
            return torch.cuda.get_device_capability(query.device) >= (8, 0)
        return query.dtype in (torch.float16, torch.float32)

    @staticmethod
    def _for_operator(*tensors: Tensor) -> list[Tensor]:
        """Give each tensor as many heads as the first, in the memory order that the backward pass takes for granted."""
        heads = tensors[0].shape[1]
        return [tensor.expand(-1, heads, -1, -1).transpose(1, 2).contiguous().transpose(1, 2) for tensor in tensors]

    def fused_forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        tensors = self._for_operator(query, key, value)
        output, lse, *_ = aten._scaled_dot_product_efficient_attention(*tensors, None, True, 0.0, True, scale=scale)
        return output, lse[:, :, : query.shape[2]]

    def fused_backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, *, scale: float
    ) -> Gradients:
        grad, query, key, value, output = self._for_operator(grad, query, key, value, output)
        # The operator keeps the log-sum-exp in rows of a multiple of 32.
        lse = functional.pad(lse, (0, -query.shape[2] % 32), value=torch.inf).contiguous()
        no_seed = torch.zeros((), dtype=torch.int64)
        needs_gradient = [True, True, True, False]  # The last is the bias.
        return aten._scaled_dot_product_efficient_attention_backward(
            grad, query, key, value, None, output, lse, no_seed, no_seed, 0.0, needs_gradient, True, scale=scale
        )[:3]
