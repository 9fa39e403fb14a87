"""Finding the noise that a model adds in training: dropout, and the jitter of a router."""

from typing import NamedTuple

from torch import nn

from padless.model.hugging_face.modules import names_in_forward
from padless.model.patching import Patch


class DropoutRate(NamedTuple):
    """A rate that a module reads in training, as the attribute `name` of `owner`: the module or its config."""

    module: nn.Module
    owner: object
    name: str

    @property
    def is_active(self) -> bool:
        return self.module.training and bool(getattr(self.owner, self.name))

    def switched_off(self) -> Patch:
        if "jitter" in self.name:  # PhiMoE's router uses its jitter in eval mode too, as a threshold.
            return self.module, "training", False
        return self.owner, self.name, 0.0


def dropout_rates(model: nn.Module) -> list[DropoutRate]:
    """Return every rate of a model, whether a module keeps it or reads it from the config at each call."""
    rates = []
    for module in model.modules():
        is_dropout = isinstance(module, nn.Dropout) or "Dropout" in type(module).__name__  # OFT has its own.
        if is_dropout and "p" in vars(module):
            rates.append(DropoutRate(module, module, "p"))
        rates += [DropoutRate(module, module, name) for name in vars(module) if _is_rate(module, name)]
        config = vars(module).get("config")
        if config is not None and "config" in (names := names_in_forward(module)):
            rates += [DropoutRate(module, config, name) for name in names if _is_rate(config, name)]
    return rates


def _is_rate(owner: object, name: str) -> bool:
    return ("drop" in name or "jitter" in name) and isinstance(getattr(owner, "__dict__", {}).get(name), float)
