"""What differs between families of models, for running one on a flat row."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from padless.model.inputs import FlatInputs
from padless.model.loss import LogitRules
from padless.model.patching import Patch
from padless.util.errors import PadlessError


class Backbone(ABC):
    """`model` is `inner` in whatever wraps it at the time, such as FSDP or LoRA."""

    predicts_tokens = True
    longest_sequence: int | None = None  # Where positions are learned.
    longest_sharing: int | None = None  # Longer sequences get other rotary frequencies, in their prefixes too.

    def __init__(self, inner: nn.Module) -> None:
        self.inner, self.config = inner, inner.config
        self.checkpoint_patches: list[Patch] = []

    @abstractmethod
    def patches(self, inputs: FlatInputs) -> list[Patch]:
        """What keeps attention within sequences."""

    @abstractmethod
    def arguments(self, inputs: FlatInputs) -> dict[str, Any]:
        """Of the model's `forward`."""

    @abstractmethod
    def call_unchanged(self, model: nn.Module, input_ids: Tensor, *, is_fused: bool) -> Tensor:
        """The logits of ordinary rows, by the model's own attention: eager, or a fused one if it has that."""

    def fall_back(self) -> bool:
        """Take a slower and more general way to keep sequences apart, if there is one."""
        return False

    def start_afresh(self) -> None:  # noqa: B027
        """Undo `fall_back`."""

    def shrunk_limits(self) -> list[Patch]:
        """What makes windows and chunks so short that a few tokens reach beyond them."""
        return []

    def router_loss_weight(self) -> float:
        return 0.0

    def head(self) -> nn.Module:
        head = self.inner.get_output_embeddings()
        return getattr(head, "_fsdp_wrapped_module", head)

    def head_forward(self) -> Callable[[Tensor], Tensor]:
        return self.head().forward

    def replace_head(self, replacement: Callable[[Tensor], Tensor]) -> Patch:
        return self.head(), "forward", replacement

    def has_plain_head(self) -> bool:
        return type(self.head()).forward is nn.Linear.forward and not hasattr(self.inner, "hf_device_map")

    def logit_rules(self) -> tuple[LogitRules, list[Patch]]:
        """What the model does after its head, and the patches that stop it from doing so."""
        model, config = self.inner, self.config
        scale = (getattr(model, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
        neutral = self._neutral_logit_settings()
        patches = [(each, name, neutral[name]) for each in (model, config) for name in neutral if name in vars(each)]
        return LogitRules(scale, getattr(config, "final_logit_softcapping", None)), patches

    def _neutral_logit_settings(self) -> dict[str, Any]:
        return {"logit_scale": 1, "logits_scaling": 1, "final_logit_softcapping": None}

    @property
    def has_router_loss(self) -> bool:
        return bool(getattr(self.config, "output_router_logits", False))

    def why_not_share(self, is_training: bool, *, minds_dropout: bool = True) -> str | None:
        """Why a prefix that is computed once would not give each sequence its own result."""
        if not is_training:
            return None
        if self.has_router_loss:
            return "the model has a router loss, which counts every token"
        if minds_dropout and any(getattr(module, name) for module, name in self._dropout_rates):
            return "each sequence draws its own dropout (`share_prefixes: always` draws once for a shared prefix)"
        return None

    def switch_off_dropout(self) -> None:
        """For good, and without touching the config that is saved."""
        for module, name in self._dropout_rates:
            setattr(module, name, 0.0)

    @cached_property
    def _dropout_rates(self) -> list[tuple[nn.Module, str]]:
        """Each as a module and its attribute. A router's jitter counts too."""
        modules = list(self.inner.modules())
        numbers = [(each, name) for each in modules for name, value in vars(each).items() if isinstance(value, float)]
        named = [(each, name) for each, name in numbers if "drop" in name or "jitter" in name]
        return named + [(each, "p") for each in modules if isinstance(each, nn.Dropout)]

    def refusal(self, cause: str) -> PadlessError:
        return PadlessError(
            f"{type(self.inner).__name__} cannot train on padding-free batches: {cause}. Give the loaders "
            "`collator: padded`, which suits any model."
        )
