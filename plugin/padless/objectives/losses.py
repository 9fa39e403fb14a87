"""The losses of `padless_dpo`. Other packages add theirs to the entry-point group `padless_preference_losses`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from padless.config.model import DPOKeys
from padless.util.errors import PadlessError
from padless.util.extensions import choose


class Answers(NamedTuple):
    """Some answers, such as the chosen one of each pair. Each tensor has an entry for each of them."""

    log_prob: Tensor  # The sum over the answer's tokens.
    length: Tensor  # The number of those tokens.
    reference: Tensor | None  # The reference's `log_prob`, if the loss has a reference.

    @property
    def mean_log_prob(self) -> Tensor:
        return self.log_prob / self.length

    @property
    def log_ratio(self) -> Tensor:
        """The log-probability less the reference's."""
        if self.reference is None:
            raise PadlessError("This preference loss reads the reference. Remove its `needs_reference = False`.")
        return self.log_prob - self.reference

    def select(self, index: slice) -> "Answers":
        reference = None if self.reference is None else self.reference[index]
        return Answers(self.log_prob[index], self.length[index], reference)


# A loss takes the chosen and the rejected answers, and returns each pair's loss. One whose attribute `needs_reference`
# is false gets no reference.
Loss = Callable[[Answers, Answers, DPOKeys], Tensor]


def _logistic(margin: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)


def dpo(chosen: Answers, rejected: Answers, keys: DPOKeys) -> Tensor:
    return _logistic(keys.beta * (chosen.log_ratio - rejected.log_ratio), keys.label_smoothing)


def ipo(chosen: Answers, rejected: Answers, keys: DPOKeys) -> Tensor:
    return (chosen.log_ratio / chosen.length - rejected.log_ratio / rejected.length - 1 / (2 * keys.beta)) ** 2


def simpo(chosen: Answers, rejected: Answers, keys: DPOKeys) -> Tensor:
    margin = keys.beta * (chosen.mean_log_prob - rejected.mean_log_prob)
    return _logistic(margin - keys.simpo_gamma, keys.label_smoothing)


def orpo(chosen: Answers, rejected: Answers, keys: DPOKeys) -> Tensor:
    def log_odds(log_prob: Tensor) -> Tensor:
        return log_prob - torch.log(-torch.expm1(log_prob.clamp(max=-1e-7)))

    odds_ratio = log_odds(chosen.mean_log_prob) - log_odds(rejected.mean_log_prob)
    return keys.beta * _logistic(odds_ratio, keys.label_smoothing) - chosen.mean_log_prob


def choose_loss(name: str) -> tuple[Loss, bool]:
    """Return the loss of this name, and whether it needs a reference."""
    built_in: dict[str, Loss] = {"dpo": dpo, "ipo": ipo, "simpo": simpo, "orpo": orpo}
    loss = choose(
        "preference_loss", name, built_in, group="padless_preference_losses", takes=("chosen", "rejected", "keys")
    )
    return loss, getattr(loss, "needs_reference", loss not in (simpo, orpo))
