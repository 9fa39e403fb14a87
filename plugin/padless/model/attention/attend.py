"""Choosing a kernel, and tying its two passes into autograd and `torch.compile`."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from padless.batching.tree import Tree
from padless.model.attention.by_node import ByNode, FusedOnCpu, MemoryEfficient
from padless.model.attention.options import AttentionOptions, Call, Kernel
from padless.model.attention.varlen import FlashAttn, TorchFlash
from padless.model.device import at_least_fp32, autocast_dtype, without_autocast

KERNELS: list[Kernel] = [FlashAttn(), TorchFlash(), MemoryEfficient(), FusedOnCpu(), ByNode()]  # The fastest first.

_handles: weakref.WeakValueDictionary[int, "TreeHandle"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class TreeHandle:
    """A tree for `attend`. A compiled graph takes only tensors, and finds the tree by its `ticket`.

    Whoever compiles must keep the handle until the backward pass is over.
    """

    def __init__(self, tree: Tree, kernel: Kernel | None = None) -> None:
        self.tree, self._kernel = tree, kernel
        self.calls: dict[
            tuple[Any, ...], AttentionOptions
        ] = {}  # Each kernel and shape that was used, for the start-up check.
        number = next(_numbers)
        self.ticket, _handles[number] = torch.tensor(number, device="cpu"), self

    def kernel_and_call(self, tensors: Any, rules: AttentionOptions, seed: Tensor | None) -> tuple[Kernel, Call]:
        # A window that no sequence reaches beyond would only slow the kernel down.
        unreached: Any = {
            name: None for name in ("window", "chunk") if (getattr(rules, name) or 0) >= self.tree.longest
        }
        rules = rules._replace(**unreached)
        query, key, value = (each if each.stride(-1) == 1 else each.contiguous() for each in tensors)
        kernel = self._kernel or next(each for each in KERNELS if each.suits(query, rules))
        shape = kernel, query.shape[1], *key.shape[1:], query.dtype, *rules[2:5]
        self.calls[shape] = rules
        return kernel, Call(query, key, value, self.tree, rules, 0 if seed is None else int(seed))


def attend(
    query: Tensor, key: Tensor, value: Tensor, handle: TreeHandle, rules: AttentionOptions, sinks: Tensor | None = None
) -> Tensor:
    """Takes and gives `[tokens, heads, size]`. `sinks` has, for each head, the score of a key with a value of zero."""
    dtype = autocast_dtype(value.device) or value.dtype  # Rotary embeddings leave queries and keys in fp32.
    value_size = value.shape[-1]
    size = -(-max(query.shape[-1], value_size) // 8) * 8  # Fused kernels want one size, a multiple of 8.
    query, key, value = (
        each.to(dtype) if each.shape[-1] == size else functional.pad(each.to(dtype), (0, size - each.shape[-1]))
        for each in (query, key, value)
    )
    seed = torch.randint(1 << 62, (), device="cpu") if rules.dropout else None
    if torch.compiler.is_compiling():
        output = _attend_operator(query, key, value, sinks, seed, handle.ticket, *rules)[0]
    else:
        output = _Attend.apply(query, key, value, sinks, seed, handle, rules)
    return output if value_size == size else output[..., :value_size]


def _forward(inputs: Any, handle: TreeHandle, rules: AttentionOptions) -> tuple[Tensor, Tensor]:
    *tensors, sinks, seed = inputs
    kernel, call = handle.kernel_and_call(tensors, rules, seed)
    with without_autocast(call.query.device):
        output, total = kernel.forward(call)
        if sinks is None:
            return output, total
        with_sinks = torch.logaddexp(total, sinks[:, None].to(total.dtype))
        return (output * (total - with_sinks).exp().T[..., None]).to(output.dtype), with_sinks


def _backward(grad: Tensor, saved: Any, handle: TreeHandle, rules: AttentionOptions) -> list[Tensor]:
    """The gradients of queries, keys, values and any sinks."""
    output, total, *tensors, sinks, seed = saved
    kernel, call = handle.kernel_and_call(tensors, rules, seed)
    with without_autocast(grad.device):
        gradients = [each.to(grad.dtype) for each in kernel.backward(call, output, total, grad.contiguous())]
        if sinks is not None:
            weights = (sinks[:, None].to(total.dtype) - total).exp()
            gradients.append(-(weights * (grad.to(total.dtype) * output).sum(-1).T).sum(1).to(sinks.dtype))
    return gradients


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, ctx.handle, ctx.rules = arguments
        output, total = _forward(inputs, ctx.handle, ctx.rules)
        ctx.save_for_backward(output, total, *inputs)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _backward(grad, ctx.saved_tensors, ctx.handle, ctx.rules)
        return *gradients, *[None] * (7 - len(gradients))


# The same as an operator, which the compiler does not look into. A graph then holds nothing of the lengths.
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? seed, Tensor ticket, "
    "float scale, float dropout, int? window, int? chunk, float? softcap, Tensor? slopes"
)


@torch.library.custom_op("padless::attend", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)")
def _attend_operator(*arguments: Any) -> tuple[Tensor, Tensor]:
    output, total = _forward(arguments[:5], _handles[int(arguments[5])], AttentionOptions(*arguments[6:]))
    return output.contiguous(), total.contiguous()


@torch.library.custom_op(
    "padless::attend_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor output, Tensor total, {_ARGUMENTS}) -> Tensor[]",
)
def _backward_operator(grad: Tensor, *arguments: Any) -> list[Tensor]:
    gradients = _backward(grad, arguments[:7], _handles[int(arguments[7])], AttentionOptions(*arguments[8:]))
    return [each.contiguous() for each in gradients]


@_attend_operator.register_fake
def _output_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    total = query.new_empty((query.shape[1], query.shape[0]), dtype=at_least_fp32(query.dtype))
    return query.new_empty(query.shape), total


@_backward_operator.register_fake
def _gradient_shapes(grad: Tensor, output: Tensor, total: Tensor, *inputs: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in inputs[:4] if each is not None]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*output, *inputs[:6], inputs[-1])
    ctx.numbers = inputs[6:-1]


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, slopes = ctx.saved_tensors
    gradients = _backward_operator(grad, *tensors, *ctx.numbers, slopes)
    return *gradients, *[None] * (12 - len(gradients))


_attend_operator.register_autograd(_differentiate, setup_context=_save)
