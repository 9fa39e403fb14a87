"""Cross-entropy straight from hidden states, a chunk of logits at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from padless.model.device import at_least_fp32, autocast_dtype, without_autocast
from padless.util.labels import IGNORED

_CHUNK_LOGITS = {"cpu": 1 << 24}
_ACCELERATOR_CHUNK_LOGITS = 1 << 27

_AutogradContext: TypeAlias = Any  # It takes whatever attributes the forward pass gives it.
_NO_GRADIENTS = (None,) * 6  # For the arguments of `_ChunkedLoss.forward` that follow the bias.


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
    target_weights: Tensor | None = None,
    *,
    is_summed: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the cross-entropy of a linear head, without holding the logits of all targets.

    Args:
        hidden: The hidden state that predicts each target, `[targets, width]`.
        weight: The head's matrix, `[vocabulary, width]`.
        bias: The head's bias, if it has one.
        targets: The tokens to predict. One that is -100 has no loss.
        rules: What is done to the logits before the softmax.
        target_weights: What each loss is multiplied by, 1 by default.
        is_summed: Whether only the sum is differentiated, which saves computing the logits a second time.

    Returns:
        The weighted losses or their sum, with a gradient. Then, without one, each target's own loss, and whether it
        was the likeliest token.
    """
    dtype = autocast_dtype(hidden.device) or weight.dtype
    factors = (targets != IGNORED).to(at_least_fp32(dtype))
    if target_weights is not None:
        factors = factors * target_weights
    with without_autocast(hidden.device):
        return _ChunkedLoss.apply(
            hidden, weight, bias, targets, factors, rules, dtype, torch.is_grad_enabled(), is_summed
        )


class _ChunkedLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk exists, so that no logit is computed twice.

    That does not work in fp16, whose range suits only the gradients that the loss scaler has scaled, nor where the
    losses are kept apart, since each gets a gradient of its own. There the backward pass computes the logits again.
    """

    @staticmethod
    def forward(
        ctx: _AutogradContext,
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
        ctx.rules, ctx.dtype = rules, dtype
        ctx.is_deferred = dtype == torch.float16 or not is_summed
        differentiates_now = wants_gradients and not ctx.is_deferred
        wanted = ctx.needs_input_grad[:3] if differentiates_now else (False, False, False)
        losses, is_right, ctx.gradients = _go_through_chunks(
            hidden, weight, bias, targets, factors, rules, dtype, wanted
        )
        if ctx.is_deferred:
            ctx.save_for_backward(hidden, weight, bias, targets, factors)
        ctx.mark_non_differentiable(losses, is_right)
        weighted = losses * factors
        return weighted.sum() if is_summed else weighted, losses, is_right

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: _AutogradContext, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_deferred:
            hidden, weight, bias, targets, factors = ctx.saved_tensors
            with without_autocast(upstream.device):
                gradients = _go_through_chunks(
                    hidden, weight, bias, targets, factors * upstream, ctx.rules, ctx.dtype, ctx.needs_input_grad[:3]
                )[2]
            return *gradients, *_NO_GRADIENTS
        if ctx.gradients is None:
            raise RuntimeError("The chunked loss can be differentiated once for each forward pass.")
        gradients, ctx.gradients = ctx.gradients, None
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(upstream)
        return *gradients, *_NO_GRADIENTS


def _go_through_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    factors: Tensor,
    rules: LogitRules,
    dtype: torch.dtype,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """Return each target's loss, whether it was the likeliest token, and the gradients of the first three arguments.

    `wanted` says which of those gradients to compute. They are those of the sum of the losses, each times its factor.
    """
    exact_dtype = at_least_fp32(dtype)
    hidden_grad = torch.zeros_like(hidden, dtype=exact_dtype) if wanted[0] else None
    weight_grad = torch.zeros_like(weight, dtype=exact_dtype) if wanted[1] else None
    bias_grad = torch.zeros_like(bias, dtype=exact_dtype) if wanted[2] and bias is not None else None
    weight = weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    losses = hidden.new_empty(len(targets), dtype=exact_dtype)
    is_right = torch.empty_like(targets, dtype=torch.bool)
    chunk_rows = max(16, _CHUNK_LOGITS.get(hidden.device.type, _ACCELERATOR_CHUNK_LOGITS) // len(weight))
    for first in range(0, len(targets), chunk_rows):
        chunk = slice(first, first + chunk_rows)
        inputs = hidden[chunk].to(dtype)
        logits = torch.nn.functional.linear(inputs, weight, bias).to(exact_dtype)
        losses[chunk], is_right[chunk] = _score_and_differentiate(logits, targets[chunk], factors[chunk], rules)
        logit_grad = logits.to(dtype)
        if hidden_grad is not None:
            hidden_grad[chunk] = logit_grad @ weight
        if weight_grad is not None and dtype == exact_dtype:
            weight_grad.addmm_(logit_grad.T, inputs)
        elif weight_grad is not None:
            weight_grad += logit_grad.T @ inputs
        if bias_grad is not None:
            bias_grad += logits.sum(0)
        del logits, logit_grad  # Otherwise they would still be held while the next chunk is computed.
    return losses, is_right, [hidden_grad, weight_grad, bias_grad]


def _score_and_differentiate(
    logits: Tensor, targets: Tensor, factors: Tensor, rules: LogitRules
) -> tuple[Tensor, Tensor]:
    """Return each target's loss and whether it was the likeliest token, and overwrite `logits` with their gradient."""
    is_counted = (targets != IGNORED)[:, None]
    columns = targets.clamp(min=0)[:, None]
    if rules.scale != 1:
        logits.mul_(rules.scale)
    softcap_slope = None
    if rules.softcap:
        softcap_slope = 1 - logits.div_(rules.softcap).tanh_().square()
        logits.mul_(rules.softcap)
    highest, likeliest = logits.max(1, keepdim=True)
    target_logits = logits.sub_(highest).gather(1, columns)
    exp_sums = logits.exp_().sum(1, keepdim=True)
    factor = factors[:, None] * rules.scale
    logits.mul_(factor / exp_sums).scatter_add_(1, columns, -factor)
    if softcap_slope is not None:
        logits.mul_(softcap_slope)
    losses = (exp_sums.log() - target_logits) * is_counted
    return losses[:, 0], likeliest[:, 0] == targets
