"""What a pass computes from the last hidden states: logits at chosen tokens, or the targets' losses in chunks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from padless.model.backbone import Backbone
from padless.model.device import at_least_fp32, select_tokens, whole_tensor
from padless.model.inputs import Targets
from padless.model.loss import chunked_loss
from padless.model.patching import Patch
from padless.model.precision import FP8_TOKEN_MULTIPLE, has_fp8_layers


class HeadOutput(NamedTuple):
    """What a head has computed. The gradient flows from `loss_sum` if there is one, and otherwise from `losses`."""

    logits: Tensor | None = None
    losses: Tensor | None = None  # Each target's cross-entropy, without its weight.
    loss_sum: Tensor | None = None  # The sum of the losses, each times its weight.
    is_right: Tensor | None = None  # Whether each target was the likeliest token. Only a chunked head tells.
    entropy: Tensor | None = None  # That of each target's distribution, with a gradient.


class LossOptions(NamedTuple):
    """What a head is to compute of the targets."""

    is_summed: bool = True
    has_entropy: bool = False
    temperature: float = 1.0


class Head(ABC):
    """A function that `run_pass` puts in the place of the model's head. It serves one pass."""

    patches: Sequence[Patch] = ()  # What else must change in the model for that pass.

    @abstractmethod
    def __call__(self, hidden: Tensor) -> Tensor:
        """Return what the model is to take for its logits."""

    @abstractmethod
    def read(self, from_model: Tensor) -> HeadOutput:
        """Return the results, given what the model has returned as its logits."""


class LogitsHead(Head):
    """The model's own head, run only at some of the computed tokens."""

    def __init__(self, backbone: Backbone, computed_index: Tensor) -> None:
        self._forward, self._computed_index = backbone.head_forward(), computed_index
        self._filler_count = -len(computed_index) % FP8_TOKEN_MULTIPLE if has_fp8_layers(backbone.head()) else 0

    def __call__(self, hidden: Tensor) -> Tensor:
        index = self._computed_index
        if self._filler_count:  # Copies of a real token leave FP8's scale as it is.
            index = torch.cat([index, index[-1:].expand(self._filler_count)])
        return self._forward(select_tokens(hidden, index))

    def read(self, from_model: Tensor) -> HeadOutput:
        return HeadOutput(logits=self.logits_in(from_model))

    def logits_in(self, from_model: Tensor) -> Tensor:
        """Return the chosen tokens' logits, as a plain tensor on the device of the inputs."""
        logits = whole_tensor(from_model).to(self._computed_index.device)
        return logits[:, : -self._filler_count] if self._filler_count else logits


class WholeLossHead(LogitsHead):
    """Cross-entropy from the logits of all targets at once. It suits any head, and keeps the logits."""

    def __init__(self, backbone: Backbone, targets: Targets, options: LossOptions) -> None:
        super().__init__(backbone, targets.predicted_at)
        self._targets, self._options = targets, options

    def read(self, from_model: Tensor) -> HeadOutput:
        logits = self.logits_in(from_model)
        exact_logits = logits[0].to(at_least_fp32(logits.dtype))
        if self._options.temperature != 1:
            exact_logits = exact_logits / self._options.temperature
        losses = functional.cross_entropy(exact_logits, self._targets.tokens, reduction="none")
        if self._options.has_entropy:
            distribution = torch.distributions.Categorical(logits=exact_logits, validate_args=False)
            return HeadOutput(logits, losses, entropy=distribution.entropy())
        if not self._options.is_summed:
            return HeadOutput(logits, losses)
        weighted = losses if self._targets.weights is None else losses * self._targets.weights
        return HeadOutput(logits, losses.detach(), weighted.sum())


class ChunkedLossHead(Head):
    """Cross-entropy straight from the weights of a plain linear head, which never holds all the logits."""

    def __init__(self, backbone: Backbone, targets: Targets, options: LossOptions) -> None:
        self._backbone, self._targets, self._options = backbone, targets, options
        # The chunks are scaled and capped here, so the model must not do that again to the losses.
        logit_rules, self.patches = backbone.logit_rules()
        self._logit_rules = logit_rules._replace(temperature=options.temperature)

    def __call__(self, hidden: Tensor) -> Tensor:
        linear, targets = self._backbone.head(), self._targets
        weight = cast(Tensor, linear.weight)  # A `device_map` may have put it on any device.
        target_weights = targets.weights if self._options.is_summed else None
        results = chunked_loss(
            select_tokens(hidden, targets.predicted_at)[0].to(weight.device),
            weight,
            getattr(linear, "bias", None),
            targets.tokens.to(weight.device),
            self._logit_rules,
            None if target_weights is None else target_weights.to(weight.device),
            is_summed=self._options.is_summed,
            has_entropy=self._options.has_entropy,
        )
        device = targets.tokens.device
        self._losses, self._is_right = results.losses.to(device), results.is_right.to(device)
        differentiable = results.weighted if results.entropy is None else torch.cat([results.weighted, results.entropy])
        # The loss leaves the model as its `logits`, so that FSDP's backward hook is attached to it.
        return differentiable.reshape(1, -1, 1).to(device, copy=True)

    def read(self, from_model: Tensor) -> HeadOutput:
        if self._options.is_summed:
            return HeadOutput(losses=self._losses, loss_sum=from_model.sum(), is_right=self._is_right)
        if self._options.has_entropy:
            losses, entropy = from_model.view(2, -1)
            return HeadOutput(losses=losses, is_right=self._is_right, entropy=entropy)
        return HeadOutput(losses=from_model.flatten(), is_right=self._is_right)
