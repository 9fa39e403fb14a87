"""The loader for a training loop of one's own."""

from collections.abc import Callable, Iterator
from typing import Any

from padless.batching.collators import BUILT_IN
from padless.batching.distributed import gather_integers, has_peers, rank_and_world_size
from padless.batching.fed_model import FedModel
from padless.batching.flat import Batch
from padless.batching.loader import BatchLoader, Positions, RankBatches
from padless.batching.metadata import METADATA, StepCounts, with_metadata
from padless.batching.state import Wording
from padless.batching.timeline import Position
from padless.config.loader import KINDS, parse_loader
from padless.config.times import parse_duration
from padless.util.errors import PadlessError, suggest

__all__ = ["Steps"]

_WORDING = Wording("global_batch_size", "To start the data afresh, load no state.")


class Step:
    """This rank's microbatches of one optimizer update. Every rank has as many, and a skipped step none."""

    def __init__(self, microbatches: list[Batch], targets: int, when_done: Callable[[], None]) -> None:
        self._microbatches, self._when_done = microbatches, when_done
        self.targets = targets  # Over all ranks. For preferences, the pairs.

    def __len__(self) -> int:
        return len(self._microbatches)

    def __getitem__(self, index: Any) -> Any:
        return self._microbatches[index]

    def __iter__(self) -> Iterator[Batch]:
        yield from self._microbatches
        self._when_done()


class Steps:
    """Iterating gives the rest of the current epoch. `dataset` and `keys` are those of a loader's YAML.

    `microbatch_size` counts rows of `max_seq_len` tokens, and by default a rank's whole batch is one microbatch.
    `rank` and `world_size` are those of torch's default process group, unless they are given. `model` is the
    `FlatModel` that is fed, which by default is the one that was made or run last. `max_duration`, such as
    `2ep` or `1000ba`, is needed only where `stages` has a fraction of the run.
    """

    def __init__(
        self,
        kind: str,
        tokenizer: Any,
        dataset: Any,
        *,
        global_batch_size: int,
        microbatch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        model: Any = None,
        max_duration: str | int | None = None,
        **keys: Any,
    ) -> None:
        if kind not in KINDS:
            raise PadlessError(f"There is no kind of data named {kind!r}. {suggest(kind, KINDS)}")
        if (rank is None) != (world_size is None):
            raise PadlessError("Give both `rank` and `world_size`, or neither.")
        if rank is None or world_size is None:
            rank, world_size = rank_and_world_size()
        if microbatch_size is None and isinstance(global_batch_size, int):
            microbatch_size = global_batch_size
        sizes = {"global_batch_size": global_batch_size, "microbatch_size": microbatch_size, "world_size": world_size}
        for name, value in sizes.items():
            if type(value) is not int or value < 1:
                raise PadlessError(f"`{name}` must be a whole number from 1, not {value!r}.")
        if rank not in range(world_size):
            raise PadlessError(f"`rank` must be from 0 to {world_size - 1}, not {rank!r}.")
        self._model = next((part for part in model.modules() if isinstance(part, FedModel)), None) if model else None
        if model is not None and self._model is None:
            raise PadlessError(f"`model` must be a `FlatModel`, not {type(model).__name__}.")
        self._config = parse_loader(KINDS[kind], {"dataset": dataset, **keys}, "Steps")
        self.batches = RankBatches(self._config, tokenizer, global_batch_size, rank, world_size)
        self.batches.feed.course.set_length(parse_duration(max_duration), 0)
        self.batches.feed.course.require_duration()
        self._loader = BatchLoader(self.batches, Positions(self.batches))
        self._microbatch_size = microbatch_size or 1
        self._after_last_given = self._first_not_done = Position()

    def __len__(self) -> int:
        """All the steps of the current epoch."""
        return self.batches.steps_in(self.epoch)

    @property
    def epoch(self) -> int:
        """Of the next step, from 0."""
        return self._after_last_given.epoch

    def __iter__(self) -> Iterator[Step]:
        """A step is done once its microbatches have been gone through. One that was only looked at comes again."""
        if self.batches.prepared_state not in (None, self.batches.objective_state):
            raise PadlessError("This state has another reference. Call `compute_reference` after loading it.")
        epoch, first = Position() if self._config.keys.evaluation else self._first_not_done
        for number, batch in enumerate(self._loader.read(Position(epoch, first), self.batches.steps_in(epoch)), first):
            self._after_last_given = following = self._normalised(Position(epoch, number + 1))

            def mark_done(following: Position = following) -> None:
                if following == self._after_last_given:
                    self._first_not_done = following

            yield self._step(batch, Position(epoch, number), mark_done)
            mark_done()

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank. It resumes after the last step that was given out, on any number of ranks."""
        return self.batches.save_state(self._after_last_given)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        position = self.batches.load_state(state, _WORDING)
        self._after_last_given = self._first_not_done = self._normalised(position)

    def _normalised(self, position: Position) -> Position:
        return self.batches.feed.timeline.normalised(position)

    def _step(self, batch: Batch, position: Position, when_done: Callable[[], None]) -> Step:
        if batch[METADATA].is_skipped:
            return Step([], 0, when_done)
        batch = self._with_step_counts(batch, position)
        options = self.batches.layout_options(self._model)
        # DDP and FSDP average the ranks' gradients, which the scale undoes.
        parts = self.batches.split(batch, self._microbatch_size, options, loss_scale=self.batches.data_ranks)
        return Step(parts, parts[0][METADATA].step_loss_terms, when_done)

    def _with_step_counts(self, batch: Batch, position: Position) -> Batch:
        """The store knows the other ranks' targets, unless rows are tokenised late or the collator picks its own."""
        metadata, data_ranks, collator = batch[METADATA], self.batches.data_ranks, self._config.collator
        if data_ranks == 1 or (metadata.step and collator.name in BUILT_IN and not collator.mlm_probability):
            return batch
        if has_peers():
            total = gather_integers(list(metadata.own_counts)).sum(0) * data_ranks // rank_and_world_size()[1]
            return with_metadata(batch, step=StepCounts(*total.tolist()))
        peers = [self.batches.of_rank(rank, position) for rank in range(data_ranks)]
        step = StepCounts(*map(sum, zip(*(peer[METADATA].own_counts for peer in peers), strict=True)))
        return with_metadata(batch, step=step, rank_loads=list(map(self.batches.split.load_of, peers)))
