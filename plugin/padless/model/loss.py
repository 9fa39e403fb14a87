"""Cross-entropy straight from hidden states, a chunk of logits at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from padless.model.device import at_least_fp32, autocast_dtype, without_autocast
from padless.util.labels import IGNORED

_CHUNK_LOGITS = {"cpu": 1 << 24}
_ACCELERATOR_CHUNK_LOGITS = 1 << 27


class LogitRules(NamedTuple):
    """What a model does to its logits after the last matrix."""

    scale: float = 1.0
    softcap: float | None = None


def chunked_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    rules: LogitRules,
    weights: Tensor | None = None,
    *,
    is_summed: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted losses, or their sum; and, without gradients, each one and whether its token was the likeliest."""
    dtype = autocast_dtype(hidden.device) or weight.dtype
    factors = (targets != IGNORED).to(at_least_fp32(dtype)) * (1 if weights is None else weights)
    with without_autocast(hidden.device):
        return _ChunkedLoss.apply(
            hidden, weight, bias, targets, factors, rules, dtype, torch.is_grad_enabled(), is_summed
        )


class _ChunkedLoss(torch.autograd.Function):
    """Gradients are taken in the forward pass, while each chunk exists, so no logit is computed twice.

    Not in fp16, whose range suits only the gradients that the loss scaler has scaled, and not where the losses are
    kept apart, since each gets a gradient of its own. There the backward pass computes the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        factors: Tensor,
        rules: LogitRules,
        dtype: torch.dtype,
        wants_gradients: bool,
        is_summed: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.is_deferred, ctx.settings = dtype == torch.float16 or not is_summed, (rules, dtype)
        wanted = [each and wants_gradients and not ctx.is_deferred for each in ctx.needs_input_grad[:3]]
        losses, is_right, ctx.gradients = _go_through_chunks(
            hidden, weight, bias, targets, rules, dtype, wanted, factors
        )
        if ctx.is_deferred:
            ctx.save_for_backward(hidden, weight, bias, targets, factors)
        ctx.mark_non_differentiable(losses, is_right)
        return (losses * factors).sum() if is_summed else losses * factors, losses, is_right

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_deferred:
            with without_autocast(upstream.device):
                *tensors, factors = ctx.saved_tensors
                arguments = *tensors, *ctx.settings, ctx.needs_input_grad[:3], factors * upstream
                return *_go_through_chunks(*arguments)[2], *[None] * 6
        if ctx.gradients is None:
            raise RuntimeError("The chunked loss can be differentiated once for each forward pass.")
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if each is None else each.mul_(upstream) for each in gradients), *[None] * 6


def _go_through_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    rules: LogitRules,
    dtype: torch.dtype,
    wanted: Sequence[bool],
    factors: Tensor,
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """Each target's loss, whether it was the likeliest token, and the wanted gradients of the first three arguments."""
    exact = at_least_fp32(dtype)
    hidden_grad, weight_grad, bias_grad = (
        torch.zeros_like(tensor, dtype=exact) if is_wanted else None
        for tensor, is_wanted in zip((hidden, weight, bias), wanted, strict=True)
    )
    matrix, shift = weight.to(dtype), None if bias is None else bias.to(dtype)
    losses, is_right = hidden.new_empty(len(targets), dtype=exact), torch.empty_like(targets, dtype=torch.bool)
    rows = max(16, _CHUNK_LOGITS.get(hidden.device.type, _ACCELERATOR_CHUNK_LOGITS) // len(weight))
    for first in range(0, len(targets), rows):
        own = slice(first, first + rows)
        inputs = hidden[own].to(dtype)
        logits = torch.nn.functional.linear(inputs, matrix, shift).to(exact)
        losses[own], is_right[own] = _score_and_differentiate(logits, targets[own], factors[own], rules)
        slopes = logits.to(dtype)
        if hidden_grad is not None:
            hidden_grad[own] = slopes @ matrix
        if weight_grad is not None and dtype == exact:
            weight_grad.addmm_(slopes.T, inputs)
        elif weight_grad is not None:
            weight_grad += slopes.T @ inputs
        if bias_grad is not None:
            bias_grad += logits.sum(0)
        del logits, slopes
    return losses, is_right, [hidden_grad, weight_grad, bias_grad]


def _score_and_differentiate(
    logits: Tensor, targets: Tensor, factors: Tensor, rules: LogitRules
) -> tuple[Tensor, Tensor]:
    """Overwrites `logits` with the gradient of the losses, each times its factor."""
    counts = (targets != IGNORED)[:, None]
    columns = targets.clamp(min=0)[:, None]
    if rules.scale != 1:
        logits.mul_(rules.scale)
    flattening = None
    if rules.softcap:
        flattening = 1 - logits.div_(rules.softcap).tanh_().square()
        logits.mul_(rules.softcap)
    highest, best = logits.max(1, keepdim=True)
    chosen = logits.sub_(highest).gather(1, columns)
    total = logits.exp_().sum(1, keepdim=True)
    factor = factors[:, None] * rules.scale
    logits.mul_(factor / total).scatter_add_(1, columns, -factor)
    if flattening is not None:
        logits.mul_(flattening)
    return ((total.log() - chosen) * counts)[:, 0], best[:, 0] == targets
