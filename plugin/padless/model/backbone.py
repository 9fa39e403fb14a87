"""What differs between families of models, for running one on a flat row."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from torch import Tensor, nn

from padless.model.dropout import DropoutRate, dropout_rates
from padless.model.inputs import FlatInputs
from padless.model.loss import LogitRules
from padless.model.patching import Patch
from padless.util.errors import PadlessError

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Backbone(ABC):
    """Says how one family of models is run on a tree, and what its members allow.

    `inner` is the model itself. Where a method takes a `model`, that is `inner` in whatever wraps it at the time, such
    as FSDP or LoRA.
    """

    predicts_tokens = True  # A classifier does not.
    longest_sequence: int | None = None  # The limit of a model whose positions are learned.
    longest_sharing: int | None = None  # Longer sequences get other rotary frequencies, in their prefixes too.

    def __init__(self, inner: "PreTrainedModel") -> None:
        self.inner, self.config = inner, inner.config
        self.checkpoint_patches: list[Patch] = []
        self.is_dropout_off = False
        self.has_regulariser = False  # Whether PEFT's wrapper adds a loss of the weights. The start-up check tells.

    def find_modules(self) -> None:
        """Look through the model's modules again, since some were added, removed or replaced."""
        vars(self).pop("_dropout_rates", None)
        vars(self).pop("_sampling_modules", None)

    @abstractmethod
    def patches(self, inputs: FlatInputs) -> list[Patch]:
        """Return the patches that keep attention within sequences."""

    @abstractmethod
    def arguments(self, inputs: FlatInputs) -> dict[str, object]:
        """Return the arguments of the model's `forward`."""

    @abstractmethod
    def call_unchanged(self, model: nn.Module, input_ids: Tensor, *, is_fused: bool) -> Tensor:
        """Return the logits of ordinary rows, by the model's own attention: eager, or a fused one if it has that."""

    def fall_back(self) -> bool:
        """Take a slower and more general way to keep sequences apart, and tell whether there was one."""
        return False

    def undo_fall_back(self) -> None:  # noqa: B027
        """Return to the fastest way to keep sequences apart."""

    def shrunk_limits(self) -> list[Patch]:
        """Return patches that make windows and chunks so short that a few tokens reach beyond them."""
        return []

    def router_loss_weight(self) -> float:
        """Return the factor with which the stock model adds its router's loss to its own."""
        return 0.0

    def head(self) -> nn.Module:
        """Return the module that turns hidden states into logits, without FSDP1's wrapper."""
        head = self.inner.get_output_embeddings()
        return getattr(head, "_fsdp_wrapped_module", head)

    def head_forward(self) -> Callable[[Tensor], Tensor]:
        """Return the head's own function, which can still be called while `replace_head` holds."""
        return self.head().forward

    def replace_head(self, replacement: Callable[[Tensor], Tensor]) -> Patch:
        """Return the patch that has the model call `replacement` on its last hidden states."""
        return self.head(), "forward", replacement

    def has_plain_head(self) -> bool:
        """Tell whether the head is one matrix product. A hook of accelerate may do no more than move its input."""
        hook = getattr(self.head(), "_hf_hook", None)
        only_moves_input = hook is None or (type(hook).__name__ == "AlignDevicesHook" and not hook.offload)
        return type(self.head()).forward is nn.Linear.forward and only_moves_input

    def logit_rules(self) -> tuple[LogitRules, list[Patch]]:
        """Return what the model does after its head, and the patches that stop it from doing so."""
        model, config = self.inner, self.config
        scale = (getattr(model, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
        patches: list[Patch] = []
        for name, neutral in self._neutral_logit_settings().items():
            patches += [(owner, name, neutral) for owner in (model, config) if name in vars(owner)]
        return LogitRules(scale, getattr(config, "final_logit_softcapping", None)), patches

    def _neutral_logit_settings(self) -> dict[str, float | None]:
        return {"logit_scale": 1, "logits_scaling": 1, "final_logit_softcapping": None}

    @property
    def has_router_loss(self) -> bool:
        """Whether the model adds a loss that balances its experts."""
        return bool(getattr(self.config, "output_router_logits", False))

    @property
    def unfolds_paths(self) -> bool:
        """Whether some layer is given each sequence whole, though the rest of the model shares their prefixes."""
        return False

    def why_never_share(self) -> str | None:
        """Say why this model cannot compute a prefix once for several sequences, in any mode."""
        return None

    def why_not_share_now(self, *, minds_dropout: bool) -> str | None:
        """Say why, in training, a prefix that is computed once would not give each sequence its own result.

        Each module is asked for its own mode, since PEFT adds modules in training mode to a model in eval mode.
        """
        if minds_dropout and not self.is_dropout_off and any(rate.is_active for rate in self._dropout_rates):
            return "each sequence draws its own dropout (`share_prefixes: always` draws once for a shared prefix)"
        if minds_dropout and any(module.training for module in self._sampling_modules):
            return "each sequence draws its own noise (`share_prefixes: always` draws once for a shared prefix)"
        return None

    def dropout_patches(self) -> list[Patch]:
        """Return the patches that switch dropout off for one pass, if `is_dropout_off` asks for that."""
        return [rate.switched_off() for rate in self._dropout_rates] if self.is_dropout_off else []

    @cached_property
    def _dropout_rates(self) -> list[DropoutRate]:
        return dropout_rates(self.inner)

    @cached_property
    def _sampling_modules(self) -> list[nn.Module]:
        """The adapters that draw noise for each token in training, as PVeRA does."""
        return [module for module in self.inner.modules() if "sample_at_inference" in vars(module)]

    def refusal(self, cause: str) -> PadlessError:
        """Return the error for a model that cannot be run on flat rows."""
        return PadlessError(
            f"{type(self.inner).__name__} cannot train on padding-free batches: {cause}. Give the loaders "
            "`collator: padded`, which suits any model."
        )
