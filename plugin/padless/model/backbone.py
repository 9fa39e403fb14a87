"""Running a model on a flat row through its own `forward`, which FSDP, LoRA and checkpointing rely on."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from padless.model.loss import LogitRules, chunked_loss
from padless.model.row import Row
from padless.util.errors import PadlessError
from padless.util.labels import IGNORED

Change = tuple[Any, str, Any]  # An object, one of its attributes, and a value for that.


@dataclass
class FlatOutput(ModelOutput):
    """`targets`, and all that follows it, has one entry for each label that is not -100."""

    loss: Tensor | None = None
    logits: Tensor | None = None  # None when the loss was chunked.
    targets: Tensor | None = None
    target_losses: Tensor | None = None
    is_right: Tensor | None = None
    sequence_losses: Tensor | None = None  # The sum for each sequence.
    computed_tokens: int | None = None


@contextlib.contextmanager
def patched_attributes(*changes: Change) -> Iterator[None]:
    """Set attributes for a while, so that nothing of ours is in a model when it is saved or generates."""
    missing = object()
    before = [(owner, name, owner.__dict__.get(name, missing)) for owner, name, _ in changes]
    for owner, name, value in changes:
        owner.__dict__[name] = value
    try:
        yield
    finally:
        for owner, name, value in reversed(before):
            if value is missing:
                del owner.__dict__[name]
            else:
                owner.__dict__[name] = value


class Backbone(ABC):
    """What differs between families of models. `model` is `inner` in whatever wraps it at the time."""

    longest_sequence: int | None = None  # Where positions are learned.

    def __init__(self, inner: nn.Module) -> None:
        self.inner = inner

    @abstractmethod
    def call(self, model: nn.Module, row: Row) -> Any:
        """The model's output, with attention kept within sequences."""

    @abstractmethod
    def call_unchanged(self, model: nn.Module, input_ids: Tensor) -> Tensor:
        """The logits of ordinary rows, by the model's own attention."""

    def head(self) -> nn.Module:
        head = self.inner.get_output_embeddings()
        return getattr(head, "_fsdp_wrapped_module", head)

    def replace_head(self, replacement: Callable[..., Tensor]) -> Change:
        """`replacement` gets the hidden states and the head's own function."""
        own = self.head().forward
        return self.head(), "forward", lambda hidden: replacement(hidden, own)

    def has_plain_head(self) -> bool:
        return type(self.head()).forward is nn.Linear.forward and not hasattr(self.inner, "hf_device_map")

    def why_not_share(self, is_training: bool) -> str | None:
        """Why a prefix that is computed once would not give each sequence its own result."""
        if not is_training:
            return None
        if getattr(self.inner.config, "output_router_logits", False):
            return "the model has a router loss, which counts every token"
        if any(getattr(module, name) for module, name in self._dropout_rates):
            return "the model has dropout, which each sequence draws for itself"
        return None

    @cached_property
    def _dropout_rates(self) -> list[tuple[nn.Module, str]]:
        modules = list(self.inner.modules())
        numbers = [(each, name) for each in modules for name, value in vars(each).items() if isinstance(value, float)]
        named = [(each, name) for each, name in numbers if "drop" in name or "jitter" in name]
        return named + [(each, "p") for each in modules if isinstance(each, nn.Dropout)]

    def run(self, model: nn.Module, row: Row, *, is_chunked: bool) -> FlatOutput:
        if self.longest_sequence and max(row.layout.key_lengths) > self.longest_sequence:
            raise PadlessError(
                f"A sequence has {max(row.layout.key_lengths)} tokens, and the model has positions for "
                f"{self.longest_sequence}. Lower the loader's `max_seq_len`."
            )
        computed = row.input_ids.shape[1]
        if is_chunked and row.targets is not None:
            output, total, losses, is_right = self._run_chunked(model, row, row.targets)
            logits = None
        else:
            with patched_attributes(self.replace_head(lambda hidden, own: own(hidden[:, row.read_at]))):
                output = self.call(model, row)
            if row.targets is None:
                return FlatOutput(logits=output.logits, computed_tokens=computed)
            logits, is_right = output.logits, None
            exact = logits[0].to(torch.promote_types(logits.dtype, torch.float32))
            losses = nn.functional.cross_entropy(exact, row.targets, reduction="none")
            total, losses = losses.sum(), losses.detach()
        loss = total / (row.targets != IGNORED).sum().clamp(min=1)
        if getattr(output, "aux_loss", None) is not None:
            loss = loss + self.inner.config.router_aux_loss_coef * output.aux_loss
        by_sequence = losses.new_zeros(row.sequences).index_add_(0, row.sequence_of_target, losses)
        return FlatOutput(loss, logits, row.targets[None], losses, is_right, by_sequence, computed)

    def _run_chunked(self, model: nn.Module, row: Row, targets: Tensor) -> tuple[Any, Tensor, Tensor, Tensor]:
        """The loss leaves the model in the place of its logits, where FSDP hooks into the backward pass."""
        rules, neutral = self._logit_rules()
        scores: list[Tensor] = []

        def loss_for_logits(hidden: Tensor, own: Any) -> Tensor:
            head = self.head()
            total, *rest = chunked_loss(
                hidden[0, row.read_at], head.weight, getattr(head, "bias", None), targets, rules
            )
            scores.extend(rest)
            return total.reshape(1, 1, 1).clone()

        with patched_attributes(self.replace_head(loss_for_logits), *neutral):
            output = self.call(model, row)
        return output, output.logits.sum(), scores[0], scores[1]

    def _logit_rules(self) -> tuple[LogitRules, list[Change]]:
        """What the model does after its head, and the changes that stop it from doing so."""
        model, config = self.inner, self.inner.config
        scale = (getattr(model, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
        neutral = {"logit_scale": 1, "logits_scaling": 1, "final_logit_softcapping": None}
        changes = [(each, name, neutral[name]) for each in (model, config) for name in neutral if name in vars(each)]
        return LogitRules(scale, getattr(config, "final_logit_softcapping", None)), changes
