"""Cross-entropy and entropy straight from hidden states, a chunk of logits at a time.

On a GPU this is bound by memory traffic, so each chunk is read and written as few times as fp32 arithmetic allows.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from padless.model.device import at_least_fp32, autocast_dtype, without_autocast
from padless.util.labels import IGNORED

_CHUNK_LOGITS = {"cpu": 1 << 24}
_ACCELERATOR_CHUNK_LOGITS = 1 << 27

_AutogradContext: TypeAlias = Any  # It takes whatever attributes the forward pass gives it.
_NO_GRADIENTS = (None,) * 4  # For the arguments of `_ChunkedLoss.forward` that follow the bias.


class LogitRules(NamedTuple):
    """What is done to the logits after the last matrix, in this order. The first two are the model's."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0


class ChunkedLoss(NamedTuple):
    """What `chunked_loss` gives. All but the first have an entry for each target."""

    weighted: Tensor  # The weighted losses or their sum, with a gradient.
    losses: Tensor  # Each target's own loss, without a gradient.
    is_right: Tensor  # Whether it was the likeliest token.
    entropy: Tensor | None  # That of the distribution which it was predicted from, with a gradient.


class _Settings(NamedTuple):
    rules: LogitRules
    dtype: torch.dtype  # That of the matrix products.
    is_summed: bool
    has_entropy: bool


def chunked_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    rules: LogitRules,
    target_weights: Tensor | None = None,
    *,
    is_summed: bool = True,
    has_entropy: bool = False,
) -> ChunkedLoss:
    """Compute the cross-entropy of a linear head, without holding the logits of all targets.

    Args:
        hidden: The hidden state that predicts each target, `[targets, width]`.
        weight: The head's matrix, `[vocabulary, width]`.
        bias: The head's bias, if it has one.
        targets: The tokens to predict. One that is -100 has no loss.
        rules: What is done to the logits before the softmax.
        target_weights: What each loss is multiplied by, 1 by default.
        is_summed: Whether only the sum is differentiated, which saves computing the logits a second time.
        has_entropy: Whether the entropy is wanted too.
    """
    dtype = autocast_dtype(hidden.device) or weight.dtype
    factors = (targets != IGNORED).to(at_least_fp32(dtype))
    if target_weights is not None:
        factors = factors * target_weights
    settings = _Settings(rules, dtype, is_summed, has_entropy)
    with without_autocast(hidden.device):
        return ChunkedLoss(
            *_ChunkedLoss.apply(hidden, weight, bias, targets, factors, settings, torch.is_grad_enabled())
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
        settings: _Settings,
        wants_gradients: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        ctx.settings = settings
        ctx.is_deferred = settings.dtype == torch.float16 or settings.has_entropy or not settings.is_summed
        differentiates_now = wants_gradients and not ctx.is_deferred
        wanted = ctx.needs_input_grad[:3] if differentiates_now else (False, False, False)
        chunks = _Chunks(hidden, weight, bias, targets, settings, wanted)
        chunks.run(factors)
        ctx.gradients = chunks.gradients
        if ctx.is_deferred:
            ctx.save_for_backward(hidden, weight, bias, targets, factors)
        ctx.mark_non_differentiable(chunks.losses, chunks.is_right)
        weighted = chunks.losses * factors
        return weighted.sum() if settings.is_summed else weighted, chunks.losses, chunks.is_right, chunks.entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: _AutogradContext, upstream: Tensor, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.is_deferred:
            hidden, weight, bias, targets, factors = ctx.saved_tensors
            with without_autocast(upstream.device):
                chunks = _Chunks(hidden, weight, bias, targets, ctx.settings, ctx.needs_input_grad[:3])
                chunks.run(factors * upstream, entropy_factors=others[-1])
            return *chunks.gradients, *_NO_GRADIENTS
        if ctx.gradients is None:
            raise RuntimeError("The chunked loss can be differentiated once for each forward pass.")
        gradients, ctx.gradients = ctx.gradients, None
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(upstream)
        return *gradients, *_NO_GRADIENTS


class _Chunks:
    """One pass through the logits of all targets. `wanted` says which of the first three arguments get a gradient."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        settings: _Settings,
        wanted: Sequence[bool],
    ) -> None:
        self._hidden, self._targets, self._rules = hidden, targets, settings.rules
        self._weight = weight.to(settings.dtype)
        self._bias = None if bias is None else bias.to(settings.dtype)
        self._exact_dtype = exact_dtype = at_least_fp32(settings.dtype)
        self.losses = hidden.new_empty(len(targets), dtype=exact_dtype)
        self.is_right = torch.empty_like(targets, dtype=torch.bool)
        self.entropy = torch.empty_like(self.losses) if settings.has_entropy else None
        self.gradients = [
            torch.zeros_like(tensor, dtype=exact_dtype) if is_wanted and tensor is not None else None
            for tensor, is_wanted in zip((hidden, weight, bias), wanted, strict=True)
        ]

    def run(self, factors: Tensor, entropy_factors: Tensor | None = None) -> None:
        """Fill in the results, and the gradients of the sum of the losses and entropies, each times its factor."""
        logits_at_once = _CHUNK_LOGITS.get(self._hidden.device.type, _ACCELERATOR_CHUNK_LOGITS)
        rows = max(16, logits_at_once // len(self._weight))
        for first in range(0, len(self._targets), rows):
            chunk = slice(first, first + rows)
            self._run_chunk(
                chunk, factors[chunk, None], None if entropy_factors is None else entropy_factors[chunk, None]
            )

    def _run_chunk(self, chunk: slice, factors: Tensor, entropy_factors: Tensor | None) -> None:
        inputs, targets = self._hidden[chunk].to(self._weight.dtype), self._targets[chunk, None]
        columns = targets.clamp(min=0)
        raw_logits = torch.nn.functional.linear(inputs, self._weight, self._bias)
        logits, softcap_slope = self._apply_rules(raw_logits)
        highest, likeliest = logits.max(1, keepdim=True)
        below_highest = highest.to(self._exact_dtype) - logits.gather(1, columns)
        probabilities = torch.softmax(logits, 1, dtype=self._exact_dtype)
        # The target's own probability may have underflowed, and the highest cannot.
        losses = below_highest - probabilities.gather(1, likeliest).log()
        self.losses[chunk], self.is_right[chunk] = (losses * (targets != IGNORED))[:, 0], (likeliest == targets)[:, 0]
        entropy_grad = self._find_entropy(chunk, probabilities, entropy_factors)
        if all(gradient is None for gradient in self.gradients):
            return
        logit_grad = probabilities.scatter_add_(1, columns, torch.full_like(losses, -1))
        slope = self._rules.scale / self._rules.temperature
        if entropy_grad is not None:
            logit_grad, factors = entropy_grad.addcmul_(logit_grad, factors), torch.ones_like(factors)
        if softcap_slope is not None:
            logit_grad.mul_(softcap_slope)
        # The last product is written over the logits, in their type, which saves a pass for the cast.
        self._add_gradients(chunk, inputs, torch.mul(logit_grad, factors * slope, out=raw_logits))

    def _apply_rules(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the logits that the softmax takes, and the derivative of any softcap. The given ones may be lost."""
        scale, softcap, temperature = self._rules
        if softcap:
            capped = logits.to(self._exact_dtype).mul_(scale / softcap).tanh_()
            softcap_slope = 1 - capped.square()
            return capped.mul_(softcap / temperature), softcap_slope
        return logits if scale == temperature else logits.to(self._exact_dtype).mul_(scale / temperature), None

    def _find_entropy(self, chunk: slice, probabilities: Tensor, factors: Tensor | None) -> Tensor | None:
        """Fill in the entropy if it is wanted. Given its factors, return its part of the logits' gradient."""
        if self.entropy is None:
            return None
        terms = torch.special.entr(probabilities)
        self.entropy[chunk] = terms.sum(1)
        return None if factors is None else terms.addcmul_(probabilities, -self.entropy[chunk, None]).mul_(factors)

    def _add_gradients(self, chunk: slice, inputs: Tensor, logit_grad: Tensor) -> None:
        hidden_grad, weight_grad, bias_grad = self.gradients
        if hidden_grad is not None:
            hidden_grad[chunk] = logit_grad @ self._weight
        if weight_grad is not None:
            _add_product(weight_grad, logit_grad.T, inputs)
        if bias_grad is not None:
            bias_grad += logit_grad.sum(0, dtype=self._exact_dtype)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a matrix product to a sum that may have more digits than its factors."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif _has_mixed_addmm(left.dtype, left.device):
        _mixed_addmm(total, left, right)
    else:
        total += left @ right


def _mixed_addmm(total: Tensor, left: Tensor, right: Tensor) -> None:
    torch.addmm(total, left, right, out_dtype=total.dtype, out=total)  # type: ignore[call-overload]


@functools.cache
def _has_mixed_addmm(dtype: torch.dtype, device: torch.device) -> bool:
    """Try whether torch adds a half-precision product into fp32 in one operator, as it does on CUDA from 2.8 on."""
    total, factor = torch.ones(16, 16, device=device), torch.ones(16, 16, dtype=dtype, device=device)
    try:
        _mixed_addmm(total, factor.T, factor)
    except (RuntimeError, TypeError):
        return False
    return total.is_meta or bool((total == 17).all())
