"""Choosing a kernel, and tying its two passes into autograd and `torch.compile`."""

import itertools
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from padless.batching.tree import Tree
from padless.model.attention.by_node import ByNode, FusedOnCpu, MemoryEfficient
from padless.model.attention.options import AttentionOptions, Kernel, KernelCall
from padless.model.attention.varlen import FlashAttn, TorchFlash
from padless.model.device import at_least_fp32, autocast_dtype, without_autocast

# The fastest come first. torch's flash is before flash-attn 2, since FlashAttention 3 may stand behind it.
KERNELS: list[Kernel] = [TorchFlash(), FlashAttn(), MemoryEfficient(), FusedOnCpu(), ByNode()]

_handles_by_id: weakref.WeakValueDictionary[int, "TreeHandle"] = weakref.WeakValueDictionary()
_handle_ids = itertools.count()


class CallSignature(NamedTuple):
    """What tells one use of a kernel from another, whatever the tokens."""

    kernel: Kernel
    heads: int
    key_heads: int
    size: int
    dtype: torch.dtype
    device: torch.device
    window: int | None
    chunk: int | None
    softcap: float | None


class _Inputs(NamedTuple):
    """The tensors that both passes read."""

    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None
    seed: Tensor | None


class TreeHandle:
    """A tree, as `attend` takes it. A compiled graph takes only tensors, so it finds the tree by the tensor `id`.

    Whoever compiles must keep the handle until the backward pass is over. Without a `kernel`, each call gets the
    fastest that supports it and is not named in `faulty_kernels`.
    """

    def __init__(self, tree: Tree, kernel: Kernel | None = None) -> None:
        self.tree = tree
        self._kernel = kernel
        self.faulty_kernels: Collection[str] = ()
        self.calls: dict[CallSignature, AttentionOptions] = {}  # The start-up check tests each of these.
        handle_id = next(_handle_ids)
        self.id = torch.tensor(handle_id, device="cpu")
        _handles_by_id[handle_id] = self

    def prepare_call(self, inputs: _Inputs, options: AttentionOptions) -> tuple[Kernel, KernelCall]:
        """Choose the kernel for these inputs, record the choice in `calls`, and make the kernel's arguments."""
        # A window or chunk that no sequence reaches beyond would only slow the kernel down.
        if options.window and options.window >= self.tree.longest:
            options = options._replace(window=None)
        if options.chunk and options.chunk >= self.tree.longest:
            options = options._replace(chunk=None)
        query, key, value = map(_with_contiguous_heads, (inputs.query, inputs.key, inputs.value))
        kernel = self._kernel or _fastest_kernel(query, options, self.faulty_kernels)
        _, key_heads, size = key.shape
        limits = options.window, options.chunk, options.softcap
        signature = CallSignature(kernel, query.shape[1], key_heads, size, query.dtype, query.device, *limits)
        self.calls[signature] = options
        seed = 0 if inputs.seed is None else int(inputs.seed)
        return kernel, KernelCall(query, key, value, self.tree, options, seed)


def _with_contiguous_heads(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _fastest_kernel(query: Tensor, options: AttentionOptions, faulty_kernels: Collection[str]) -> Kernel:
    for kernel in KERNELS:
        if kernel.name not in faulty_kernels and kernel.supports(query, options):
            return kernel
    raise NotImplementedError("every attention kernel that suits it has failed the start-up check")


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    handle: TreeHandle,
    options: AttentionOptions,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute causal attention over a tree, in which each token sees only its own sequence.

    Args:
        query: The queries, as `[tokens, heads, size]`, in the tree's order.
        key: The keys, in the same layout. They may have fewer heads than the queries.
        value: The values, with as many heads as the keys.
        handle: The tree that the tokens form.
        options: How keys are scored, and which of them a query sees.
        sinks: For each head, the score of one more key, whose value is zero.

    Returns:
        The output, as `[tokens, heads, size of a value]`.
    """
    dtype = autocast_dtype(value.device) or value.dtype  # Rotary embeddings leave queries and keys in fp32.
    value_size = value.shape[-1]
    size = -(-max(query.shape[-1], value_size) // 8) * 8  # Fused kernels want one size, a multiple of 8.
    query = _pad_heads(query.to(dtype), size)
    key = _pad_heads(key.to(dtype), size)
    value = _pad_heads(value.to(dtype), size)
    seed = torch.randint(1 << 62, (), device="cpu") if options.dropout else None
    if torch.compiler.is_compiling():
        output = _attend_operator(query, key, value, sinks, seed, handle.id, *options)[0]
    else:
        output = _Attend.apply(query, key, value, sinks, seed, handle, options)
    return output if value_size == size else output[..., :value_size]


def _pad_heads(tensor: Tensor, size: int) -> Tensor:
    return tensor if tensor.shape[-1] == size else functional.pad(tensor, (0, size - tensor.shape[-1]))


def _forward(inputs: _Inputs, handle: TreeHandle, options: AttentionOptions) -> tuple[Tensor, Tensor]:
    """Return the output and the `lse`, both with any sinks counted in."""
    kernel, call = handle.prepare_call(inputs, options)
    with without_autocast(call.query.device):
        output, lse = kernel.forward(call)
        if inputs.sinks is None:
            return output, lse
        lse_with_sinks = torch.logaddexp(lse, inputs.sinks[:, None].to(lse.dtype))
        weight_of_keys = (lse - lse_with_sinks).exp()
        return (output * weight_of_keys.T[..., None]).to(output.dtype), lse_with_sinks


def _backward(
    grad: Tensor, output: Tensor, lse: Tensor, inputs: _Inputs, handle: TreeHandle, options: AttentionOptions
) -> list[Tensor]:
    """Return the gradients of the queries, the keys, the values and any sinks."""
    kernel, call = handle.prepare_call(inputs, options)
    with without_autocast(grad.device):
        gradients = [gradient.to(grad.dtype) for gradient in kernel.backward(call, output, lse, grad.contiguous())]
        if inputs.sinks is not None:
            weight_of_sinks = (inputs.sinks[:, None].to(lse.dtype) - lse).exp()
            grad_dot_output = (grad.to(lse.dtype) * output).sum(-1).T
            gradients.append(-(weight_of_sinks * grad_dot_output).sum(1).to(inputs.sinks.dtype))
    return gradients


def _for_every_argument(gradients: list[Tensor], argument_count: int) -> tuple[Tensor | None, ...]:
    """Autograd wants an entry for each argument. Those that have a gradient come first."""
    return *gradients, *[None] * (argument_count - len(gradients))


class _Context(Protocol):
    """Autograd's `ctx`, with what this module keeps on it between the passes."""

    saved_tensors: tuple[Tensor, ...]
    handle: TreeHandle
    options: AttentionOptions
    scalar_options: tuple[object, ...]

    def save_for_backward(self, *tensors: object) -> None: ...


class _Attend(torch.autograd.Function):
    """Attention outside `torch.compile`."""

    @staticmethod
    def forward(
        ctx: _Context,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        seed: Tensor | None,
        handle: TreeHandle,
        options: AttentionOptions,
    ) -> Tensor:
        inputs = _Inputs(query, key, value, sinks, seed)
        output, lse = _forward(inputs, handle, options)
        ctx.handle, ctx.options = handle, options
        ctx.save_for_backward(output, lse, *inputs)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        output, lse, *inputs = ctx.saved_tensors
        gradients = _backward(grad, output, lse, _Inputs(*inputs), ctx.handle, ctx.options)
        return _for_every_argument(gradients, 7)


# Under `torch.compile` the two passes are operators, which the compiler does not look into. A graph then holds nothing
# of the lengths. The first line is `_Inputs` and the handle's id, and the second is `AttentionOptions`.
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? seed, Tensor handle_id, "
    "float scale, float dropout, int? window, int? chunk, float? softcap, Tensor? slopes"
)
# A CUDA graph would replay the launches of the tree that it was captured with. torch 2.7 has no such tag, and captures
# no graph that takes a tensor on the CPU, as the handle's id is.
_TAGS: dict[str, Any] = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}


@torch.library.custom_op("padless::attend", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)", **_TAGS)
def _attend_operator(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    seed: Tensor | None,
    handle_id: Tensor,
    *options: object,
) -> tuple[Tensor, Tensor]:
    inputs = _Inputs(query, key, value, sinks, seed)
    output, lse = _forward(inputs, _handles_by_id[int(handle_id)], AttentionOptions._make(options))
    return output.contiguous(), lse.contiguous()


@torch.library.custom_op(
    "padless::attend_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor output, Tensor lse, {_ARGUMENTS}) -> Tensor[]",
    **_TAGS,
)
def _backward_operator(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    seed: Tensor | None,
    handle_id: Tensor,
    *options: object,
) -> list[Tensor]:
    inputs = _Inputs(query, key, value, sinks, seed)
    gradients = _backward(grad, output, lse, inputs, _handles_by_id[int(handle_id)], AttentionOptions._make(options))
    return [gradient.contiguous() for gradient in gradients]


@_attend_operator.register_fake
def _output_shapes(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    lse = query.new_empty((query.shape[1], query.shape[0]), dtype=at_least_fp32(query.dtype))
    return query.new_empty(query.shape), lse


@_backward_operator.register_fake
def _gradient_shapes(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    *_: object,
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (query, key, value, sinks) if tensor is not None]


def _save_for_operator(ctx: _Context, inputs: tuple[object, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, sinks, seed, handle_id, *scalar_options, slopes = inputs
    ctx.save_for_backward(*output, query, key, value, sinks, seed, handle_id, slopes)
    ctx.scalar_options = tuple(scalar_options)


def _differentiate_operator(ctx: _Context, grad: Tensor, _lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, slopes = ctx.saved_tensors
    gradients = _backward_operator(grad, *tensors, *ctx.scalar_options, slopes)
    return _for_every_argument(gradients, 12)


_attend_operator.register_autograd(_differentiate_operator, setup_context=_save_for_operator)
