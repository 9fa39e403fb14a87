"""The loader for a training loop of one's own."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Literal

from torch import nn
from typing_extensions import Unpack

from padless.batching.collators import BUILT_IN
from padless.batching.distributed import has_peers, rank_and_world_size
from padless.batching.fed_model import FedModel
from padless.batching.flat import Batch
from padless.batching.loader import BatchLoader, StepSampler
from padless.batching.metadata import METADATA, StepCounts, with_metadata
from padless.batching.rank_batches import RankBatches
from padless.batching.state import LoaderState, Wording
from padless.batching.step import Cursor, Offer, Step
from padless.batching.timeline import Position
from padless.config.arguments import DatasetKeys, LoaderArguments
from padless.config.keys import check_count
from padless.config.loader import KINDS, parse_loader
from padless.config.times import parse_duration
from padless.util.errors import PadlessError, briefly, suggest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["Step", "Steps"]

_WORDING = Wording("global_batch_size", "To start the data afresh, load no state.")


class Steps:
    """The steps of a run, as padding-free microbatches. Each `for` loop gives the rest of the current epoch.

    Args:
        kind: What a row is: a prompt with its response or a chat, a document, a preference pair, or a prompt with
            any number of completions.
        tokenizer: The model's tokenizer.
        dataset: The keys that a YAML has under a loader's `dataset`, such as `path` and `max_seq_len`. In the
            place of `path`, `rows` takes a list of dicts or a `datasets.Dataset`.
        global_batch_size: The examples of a step, or its packs, over all ranks.
        microbatch_size: A microbatch computes up to this many times `max_seq_len` tokens. By default, a rank's batch
            is not split.
        rank: This process's data-parallel rank. By default, that of torch's process group.
        world_size: The number of data-parallel ranks, likewise. Give it together with `rank`.
        model: The `FlatModel` that is fed, which says whether prefixes will be shared. By default, the one that was
            made or run last. Only a model that is given here sets the cost by which ranks are balanced.
        max_duration: The length of the run, such as `"2ep"`. Only a stage at a fraction of the run needs it.
        **keys: The loader's own keys, such as `seed`, `num_workers` and `evaluation`.

    Example:
        >>> steps = Steps("finetuning", tokenizer, {"path": "train.jsonl", "max_seq_len": 1024}, global_batch_size=64)
        >>> for step in steps:
        ...     for microbatch in step:
        ...         model(microbatch).loss.backward()
        ...     optimizer.step()
        ...     optimizer.zero_grad()
    """

    def __init__(
        self,
        kind: Literal["finetuning", "text", "preference", "groups"],
        tokenizer: "PreTrainedTokenizerBase",
        dataset: DatasetKeys,
        *,
        global_batch_size: int,
        microbatch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        model: nn.Module | None = None,
        max_duration: str | int | None = None,
        **keys: Unpack[LoaderArguments],
    ) -> None:
        if not isinstance(kind, str) or kind not in KINDS:
            raise PadlessError(f"There is no kind of data named {briefly(kind)}. {suggest(kind, KINDS)}")
        rank, world_size = _checked_ranks(rank, world_size)
        check_count("`global_batch_size`", global_batch_size)
        self._microbatch_size = global_batch_size if microbatch_size is None else microbatch_size
        check_count("`microbatch_size`", self._microbatch_size)
        self._model = None if model is None else _fed_model_in(model)
        self._config = parse_loader(KINDS[kind], {"dataset": dataset, **keys}, "Steps")
        self.batches = RankBatches(self._config, tokenizer, global_batch_size, rank, world_size)
        if self._model:
            self.batches.balance_for(self._model.config_values())
        self.batches.schedule.set_length(parse_duration(max_duration), 0)
        self.batches.schedule.require_duration()
        self._loader = BatchLoader(self.batches, StepSampler(self.batches))
        self._cursor = Cursor()

    def __len__(self) -> int:
        """Count all the steps of the current epoch."""
        return self.batches.steps_in(self.epoch)

    @property
    def epoch(self) -> int:
        """The epoch of the first step that has not been taken, from 0."""
        return self._cursor.position.epoch

    def __iter__(self) -> Iterator[Step]:
        """Give the steps that have not been taken, up to the end of the epoch in which the loop begins.

        A step is taken once all its microbatches have been handed out, or once the same loop asks for the next step.
        """
        cursor = Cursor() if self._config.keys.evaluation else self._cursor
        last_epoch = cursor.position.epoch
        while cursor.position.epoch <= last_epoch:
            yield from self._steps_until_disturbed(cursor)

    def _steps_until_disturbed(self, cursor: Cursor) -> Iterator[Step]:
        """Give steps until the epoch ends, or until another loop or a loaded state has moved the cursor."""
        if self.batches.prepared_state not in (None, self.batches.objective_state):
            raise PadlessError("This state has another reference. Call `compute_reference` after loading it.")
        first, timeline = cursor.position, self.batches.schedule.timeline
        with contextlib.closing(self._loader.read(first, self.batches.steps_in(first.epoch))) as batches:
            for step, batch in enumerate(batches, first.step):
                following = timeline.normalised(Position(first.epoch, step + 1))
                with Offer(cursor, following) as offer:
                    yield self._step(batch, Position(first.epoch, step), offer)
                if not offer.move_on():
                    return
        if cursor.position == first:  # The epoch has no steps.
            cursor.position = Position(first.epoch + 1)

    def state_dict(self) -> LoaderState:
        """Return a small state that resumes at the first step that has not been taken. It is the same on every rank."""
        return self.batches.save_state(self._cursor.position)

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Go on from a saved state, on any number of ranks. A running loop goes on from there too.

        Args:
            state: What `state_dict` returned.

        Raises:
            PadlessError: If a setting that decides the order has changed. The message lists the changes.
        """
        position = self.batches.load_state(state, _WORDING)
        self._cursor.load(self.batches.schedule.timeline.normalised(position))

    def _step(self, batch: Batch, position: Position, offer: Offer) -> Step:
        if batch[METADATA].is_skipped:
            return Step([], 0, offer)
        batch, options = self._with_true_counts(batch, position), self.batches.layout_options(self._model)
        # DDP and FSDP average the ranks' gradients, which the scale undoes.
        microbatches = self.batches.split(batch, self._microbatch_size, options, loss_scale=self.batches.data_ranks)
        return Step(microbatches, microbatches[0][METADATA].step_loss_terms, offer)

    def _with_true_counts(self, batch: Batch, position: Position) -> Batch:
        """The store knows the other ranks' targets, unless rows are tokenised late or the collator picks its own."""
        collator, data_ranks = self._config.collator, self.batches.data_ranks
        keeps_targets = collator.name in BUILT_IN and not collator.mlm_probability
        if data_ranks == 1 or (batch[METADATA].step and keeps_targets):
            return batch
        if has_peers():
            return with_metadata(batch, step=None)  # The ranks then tell each other, as they split their batches.
        batches = [self.batches.of_rank(rank, position) for rank in range(data_ranks)]
        counts = [other[METADATA].own_counts for other in batches]
        step = StepCounts(*map(sum, zip(*counts, strict=True)))
        return with_metadata(batch, step=step, rank_loads=[self.batches.split.load_of(other) for other in batches])


def _checked_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        return rank_and_world_size()
    if rank is None or world_size is None:
        raise PadlessError("Give both `rank` and `world_size`, or neither.")
    check_count("`world_size`", world_size)
    if rank not in range(world_size):
        raise PadlessError(f"`rank` must be from 0 to {world_size - 1}, not {rank!r}.")
    return rank, world_size


def _fed_model_in(model: nn.Module) -> FedModel:
    """Find the `FlatModel` within whatever wraps it, such as DDP."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, FedModel):
            return module
    raise PadlessError(f"`model` must be a `FlatModel`, not {type(model).__name__}.")
