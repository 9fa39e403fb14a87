"""Objectives, which turn a microbatch's `Scores` into a loss, and cross-entropy, which is the default."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn, get_args

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from padless.batching.flat import Batch
from padless.batching.metadata import METADATA, BatchMetadata
from padless.model.backbone import Backbone
from padless.model.scorer import Scorer
from padless.model.scores import Needs, Scores, sum_by_sequence
from padless.util.errors import PadlessError
from padless.util.extensions import choose
from padless.util.labels import IGNORED

if TYPE_CHECKING:
    from padless.batching.rank_batches import RankBatches

MeanOver = Literal["targets", "groups"]
# A microbatch's part of the step's loss, alone or with other outputs by name.
ObjectiveResult = Tensor | tuple[Tensor, Mapping[str, Tensor | float]]
ObjectiveFunction = Callable[[Scores], ObjectiveResult]


class _LogitsNotKeptError(PadlessError, AttributeError):
    """It is an `AttributeError` too, since libraries look through a model's outputs with `hasattr`."""


class _AbsentLogits:
    """Stands in for logits that were not asked for, so that any use of them says how to ask."""

    def __repr__(self) -> str:
        return "<not kept: call the model with `return_logits=True`>"

    @classmethod
    def _refuse(cls, *arguments: object, **keywords: object) -> NoReturn:
        raise _LogitsNotKeptError(
            "The logits were not kept, to save memory. Ask for them with `model(microbatch, return_logits=True)`, or "
            "under Composer set `model.return_logits = True`."
        )

    __getattr__ = __getitem__ = __len__ = __torch_function__ = _refuse
    __add__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = _refuse


@dataclass
class FlatOutput(ModelOutput):
    """What a model returns for a flat microbatch. A field that does not apply is None.

    Attributes:
        loss: The loss to call `backward` on. It is scaled for the whole step.
        logits: The logits of the targets, `[1, targets, vocabulary]`, if `return_logits` asks for them. For a
            batch without labels, those of every token.
        targets: The labels that are not -100, `[1, targets]`.
        target_losses: Each target's cross-entropy, without its weight or a gradient.
        is_right: Whether each target was the likeliest token, if the loss was computed in chunks.
        sequence_losses: The sum of each sequence's `target_losses`.
        computed_tokens: The number of tokens that were computed, after sharing prefixes.
        router_loss: The microbatch's loss that balances experts, which `loss` includes.
        objective_outputs: What the objective returned beside its loss.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    targets: Tensor | None = None
    target_losses: Tensor | None = None
    is_right: Tensor | None = None
    sequence_losses: Tensor | None = None
    computed_tokens: int | None = None
    router_loss: Tensor | None = None
    objective_outputs: dict[str, Tensor] | None = None

    def __getitem__(self, key: str | int | slice) -> Any:
        is_absent = key == "logits" and isinstance(self.logits, _AbsentLogits)
        return self.logits if is_absent else super().__getitem__(key)


class LiveModel(NamedTuple):
    """The model that is trained, as its trainer runs it."""

    root: nn.Module  # The wrapper, with whatever FSDP has wrapped in it.
    scorer: Scorer
    score: Callable[[Batch], Scores]  # Scores a flat microbatch. It is for use without gradients.
    device: torch.device
    is_at_start: bool  # Whether the model has the weights that the run starts from.
    checkpoint: str | None = None  # The checkpoint that its weights were loaded from, if the trainer knows of one.


class Objective(ABC):
    """A loss that is computed from `Scores`. A subclass needs only `__call__`, and a plain function will do as well.

    Attributes:
        needs: What the pass computes with a gradient: "logprobs", "logprobs+entropy", a classifier's "score", or only
            the "sum" of the cross-entropies, which is fastest.
        mean_over: What the loss is a mean over. With "groups", a loader that may split a group is refused.
        temperature: What the logits are divided by. For a policy loss, give that of the sampler.
    """

    needs: Needs = "logprobs"  # The pass holds the head, so it must know beforehand what to compute.
    mean_over: MeanOver = "targets"
    temperature: float = 1.0

    @abstractmethod
    def __call__(self, scores: Scores) -> ObjectiveResult:
        """Return this microbatch's part of the step's loss. The parts of all microbatches and ranks add up to it.

        It may also return figures by name, as `(loss, figures)`. Those that are single numbers add up likewise.
        """

    def attach(self, backbone: Backbone) -> None:  # noqa: B027
        """Set up the model, such as its dropout. A wrapper calls this before sharding and before a checkpoint loads."""

    def prepare(self, model: LiveModel, loaders: Sequence["RankBatches"]) -> None:  # noqa: B027
        """Do what must be done before these loaders' batches are met. All ranks call this together."""

    def check_batch(self, metadata: BatchMetadata) -> None:
        """Raise a `PadlessError` if this objective cannot take such a batch."""
        if self.mean_over == "groups" and not metadata.keeps_groups_whole:
            raise PadlessError(
                "The objective is a mean over groups, and this batch is not from a loader that keeps each group in one "
                'microbatch. Use such a loader, or set the objective\'s `mean_over` to "targets".'
            )

    def make_output(self, loss: Tensor, outputs: Mapping[str, Tensor], scores: Scores) -> FlatOutput:
        """Return the model's output, given the scaled loss and what else `__call__` has returned."""
        output = FlatOutput(loss, computed_tokens=scores.computed_tokens, router_loss=scores.router_loss)
        if outputs:
            output = replace(output, objective_outputs=dict(outputs))
        targets, head_output = scores.targets, scores.head_output
        if targets is None or head_output.losses is None:  # A classifier predicts no targets.
            return output
        losses = head_output.losses.detach()
        return replace(
            output,
            logits=head_output.logits,
            targets=targets.tokens[None],
            target_losses=losses,
            is_right=head_output.is_right,
            sequence_losses=sum_by_sequence(losses, targets.sequence, len(scores.host_copy.lengths)),
        )


class CrossEntropy(Objective):
    """The mean cross-entropy of the step's targets, each times its weight."""

    needs = "sum"

    def __call__(self, scores: Scores) -> Tensor:
        assert scores.targets is not None
        # Labels may have been masked since the loader counted them. The microbatch then keeps its share of the step.
        labels_left = (scores.targets.tokens != IGNORED).sum().clamp(min=1)
        share = sum(scores.metadata.targets) / scores.step_targets
        return scores.loss_sum / labels_left * share

    def check_batch(self, metadata: BatchMetadata) -> None:
        if metadata.keeps_groups_whole:
            raise whole_groups_error()


def whole_groups_error() -> PadlessError:
    """Return the error for a model that is trained by cross-entropy, and is given a loader of whole groups."""
    return PadlessError(
        "Pairs need a model for pairs. Set the model's `name` to `padless_dpo` or `padless_reward`. In Python, use "
        "`padless.DPO` or `RewardModel` with Composer, and `padless.FlatDPO` or `FlatReward` with `Steps`. "
        "Groups need a loss of your own: give the model an `objective`."
    )


class _FunctionObjective(Objective):
    """Any callable as an objective. It may have `needs`, `mean_over`, `temperature` and `prepare` as attributes."""

    def __init__(self, function: ObjectiveFunction) -> None:
        self._function = function
        self.needs = getattr(function, "needs", self.needs)
        self.mean_over = getattr(function, "mean_over", self.mean_over)

    @property
    def temperature(self) -> float:  # type: ignore[override]
        """It is read at every pass, since a loop may change it between rounds."""
        return getattr(self._function, "temperature", 1.0)

    def __call__(self, scores: Scores) -> ObjectiveResult:
        return self._function(scores)

    def prepare(self, model: LiveModel, loaders: Sequence["RankBatches"]) -> None:
        if hasattr(self._function, "prepare"):
            self._function.prepare(model, loaders)


def as_objective(given: ObjectiveFunction | str | None) -> Objective:
    """Return the objective for what a user has given: cross-entropy for None, and a function with the defaults.

    A text is `module:function`, or a name in the entry point group `padless_objectives`. A class is instantiated.
    """
    if given is None:
        return CrossEntropy()
    if isinstance(given, str):
        given = choose("objective", given, {})
    if isinstance(given, type):
        given = given()
    if not callable(given):
        raise PadlessError(f"`objective` must be a function that takes `Scores` and returns a loss, not {given!r}.")
    objective = given if isinstance(given, Objective) else _FunctionObjective(given)
    for name, choices in (("needs", get_args(Needs)), ("mean_over", get_args(MeanOver))):
        value = getattr(objective, name)
        if value not in choices:
            raise PadlessError(f"An objective's `{name}` is one of {', '.join(map(repr, choices))}, not {value!r}.")
    _temperature_of(objective)
    return objective


@torch.compiler.disable
def _temperature_of(objective: Objective) -> float:
    temperature = objective.temperature
    if not isinstance(temperature, Real) or not 0 < temperature < math.inf:
        raise PadlessError(f"An objective's `temperature` is a number above 0, not {temperature!r}.")
    return float(temperature)


@torch.compiler.disable(recursive=False)
def compute_loss(
    objective: Objective, scorer: Scorer, model: nn.Module, batch: Batch, device: torch.device, *, keeps_logits: bool
) -> FlatOutput:
    """Score a flat microbatch and apply the objective. This is the `forward` of every wrapper.

    `keeps_logits` asks for the targets' logits, as metrics need them. Only an objective that needs the sum grants it.
    """
    _check_batch(objective, batch)
    keeps_logits = keeps_logits and objective.needs == "sum"
    needs, temperature = objective.needs, _temperature_of(objective)
    return _apply(
        objective, scorer.score(model, batch, device, needs, keeps_logits=keeps_logits, temperature=temperature)
    )


def check_takes_padded_batches(objective: Objective, batch: Batch) -> None:
    """Refuse a padded batch, whose loss is the stock model's, unless that is what the objective computes."""
    _check_batch(objective, batch)
    if not isinstance(objective, CrossEntropy):
        raise PadlessError("An objective takes flat batches, and this one is padded. Use `collator: padding_free`.")


@torch.compiler.disable
def _check_batch(objective: Objective, batch: Batch) -> None:
    """Refuse a batch that the objective cannot take. A batch made by hand keeps no groups whole."""
    objective.check_batch(batch.get(METADATA) or BatchMetadata([], [], []))


def _call(objective: Objective, scores: Scores) -> ObjectiveResult:
    """Call the objective. Filler must still give every weight a gradient, whatever the objective makes of it."""
    if scores.metadata.lengths:
        return objective(scores)
    try:
        result = objective(scores)
    except Exception:  # It is the user's own code, which may ask for the maximum of nothing.
        result = torch.zeros(())
    return scores.zero_with_gradient, result[1] if isinstance(result, tuple) else {}


def _as_tensors(figures: object, device: torch.device) -> dict[str, Tensor]:
    if not isinstance(figures, Mapping) or not all(isinstance(value, Tensor | Real) for value in figures.values()):
        raise PadlessError(
            "Beside its loss, an objective may return a dict of names and tensors or numbers, and no more."
        )
    return {str(name): torch.as_tensor(value, device=device).detach() for name, value in figures.items()}


@torch.compiler.disable
def _apply(objective: Objective, scores: Scores) -> FlatOutput:
    if scores.targets is None and objective.needs != "score":
        return FlatOutput(logits=scores.head_output.logits, computed_tokens=scores.computed_tokens)
    result = _call(objective, scores)
    loss, figures = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(loss, Tensor) or loss.ndim:
        returned = f"a tensor of the shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise PadlessError(f"The objective returned {returned}. Return the loss as one number, in a tensor.")
    metadata = scores.metadata
    outputs = _as_tensors(figures, loss.device)
    if not metadata.lengths:
        outputs = {name: torch.zeros_like(value) for name, value in outputs.items()}  # A mean of nothing is NaN.
    if scores.router_loss is not None:
        loss = loss + scores.router_loss * metadata.loss_share
    if scores.regulariser is not None:
        loss = loss + scores.regulariser * metadata.loss_share
    output = objective.make_output(loss * metadata.loss_scale, outputs, scores)
    if objective.needs == "sum" and output.logits is None and not torch.is_grad_enabled():
        # Only the attribute is set. The mapping has no such key, so code that goes through its tensors meets none.
        object.__setattr__(output, "logits", _AbsentLogits())
    return output
