"""Attention by its definition, on each sequence alone. The kernels are tested against it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from padless.batching.tree import Tree
from padless.model.attention.attend import TreeHandle, attend
from padless.model.attention.options import AttentionOptions, Kernel
from padless.model.device import to_device, without_autocast

# The relative error that rounding explains, in a kernel's output or in any of its gradients.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float64: 1e-4}


def attend_alone(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, sinks: Tensor | None) -> Tensor:
    """Compute causal attention on one sequence, whose tensors are `[tokens, heads, size]`."""
    heads_per_key_head = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(heads_per_key_head, 1)
    value = value.repeat_interleave(heads_per_key_head, 1)
    scores = torch.einsum("qhd,khd->hqk", query, key) * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    key_positions = torch.arange(len(query), device=query.device)
    query_positions = key_positions[:, None]
    distance = query_positions - key_positions
    if options.slopes is not None:
        scores = scores - options.slopes[:, None, None] * distance
    is_visible = distance >= 0
    if options.window:
        is_visible &= distance < options.window
    if options.chunk:
        is_visible &= query_positions // options.chunk == key_positions // options.chunk
    scores = scores.masked_fill(~is_visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(query)], value)


def kernel_error(
    tree: Tree,
    options: AttentionOptions,
    *,
    heads: int,
    key_heads: int,
    size: int,
    dtype: torch.dtype,
    device: torch.device,
    has_sinks: bool = False,
    kernel: Kernel | None = None,
) -> float:
    """Return the worst relative error of a kernel's output and gradients, against `attend_alone` in fp32.

    The inputs are random, from a generator of their own, so torch's seed is left alone. NaN counts as infinity.
    """
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    def with_kernel(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        return attend(query, key, value, TreeHandle(tree, kernel), options, sinks)

    def by_definition(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        branches = []
        for path, common in zip(tree.paths, tree.common.tolist(), strict=True):
            index = to_device(path, device)
            branches.append(attend_alone(query[index], key[index], value[index], options, sinks)[common:])
        return torch.cat(branches)

    inputs = [random(tree.size, head_count, size) for head_count in (heads, key_heads, key_heads)]
    if has_sinks:
        inputs.append(random(heads))
    grad = random(tree.size, heads, size)
    with torch.enable_grad(), without_autocast(device):
        results = _output_and_gradients(with_kernel, inputs, grad)
        references = _output_and_gradients(by_definition, [tensor.float() for tensor in inputs], grad)
        errors = [
            (result - reference).norm() / reference.norm()
            for result, reference in zip(results, references, strict=True)
        ]
    return torch.stack(errors).nan_to_num(math.inf).max().item()


def _output_and_gradients(attention: Callable[..., Tensor], inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = attention(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad.to(output.dtype))]
