"""Attention by its definition, on each sequence alone, to hold the kernels to."""

import math

import torch
from torch import Tensor

from padless.batching.tree import Tree
from padless.model.attention.attend import TreeHandle, attend
from padless.model.attention.options import AttentionOptions, Kernel
from padless.model.device import without_autocast

# The relative error that rounding explains, in a kernel's output or in any of its gradients.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float64: 1e-4}


def attend_alone(query: Tensor, key: Tensor, value: Tensor, rules: AttentionOptions, sinks: Tensor | None) -> Tensor:
    """One sequence, as `[tokens, heads, size]`."""
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * rules.scale
    if rules.softcap:
        scores = rules.softcap * torch.tanh(scores / rules.softcap)
    seen_at = torch.arange(len(query), device=query.device)
    at = seen_at[:, None]
    if rules.slopes is not None:
        scores = scores - rules.slopes[:, None, None] * (at - seen_at)
    is_seen = (seen_at <= at) & (at - seen_at < (rules.window or math.inf))
    if rules.chunk:
        is_seen &= at // rules.chunk == seen_at // rules.chunk
    scores = scores.masked_fill(~is_seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(query)], value)


def kernel_error(
    tree: Tree,
    rules: AttentionOptions,
    *,
    heads: int,
    key_heads: int,
    size: int,
    dtype: torch.dtype,
    device: torch.device,
    has_sinks: bool = False,
    kernel: Kernel | None = None,
) -> float:
    """The worst relative error of output and gradients on random inputs, against fp32. It leaves torch's seed alone."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    tensors = [random(tree.size, count, size) for count in (heads, key_heads, key_heads)]
    tensors += [random(heads)] if has_sinks else []
    upstream = random(tree.size, heads, size)

    def results(inputs: list[Tensor], is_reference: bool) -> list[Tensor]:
        inputs = [each.detach().requires_grad_() for each in inputs]
        query, key, value = inputs[:3]
        sinks = inputs[3] if has_sinks else None
        if is_reference:
            alone = (attend_alone(query[path], key[path], value[path], rules, sinks) for path in tree.paths)
            output = torch.cat([each[common:] for each, common in zip(alone, tree.common.tolist(), strict=True)])
        else:
            output = attend(query, key, value, TreeHandle(tree, kernel), rules, sinks)
        return [output.detach(), *torch.autograd.grad(output, inputs, upstream.to(output.dtype))]

    with torch.enable_grad(), without_autocast(device):
        pairs = zip(results(tensors, False), results([each.float() for each in tensors], True), strict=True)
        errors = torch.stack([(found - expected).norm() / expected.norm() for found, expected in pairs])
    return errors.nan_to_num(math.inf).max().item()
