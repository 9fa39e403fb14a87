"""The loader for a training loop of one's own."""

from collections.abc import Callable, Iterator
from typing import Any

from padless.batching.collators import BUILT_IN
from padless.batching.distributed import has_peers, rank_and_world_size, reduce_over_ranks
from padless.batching.flat import Batch
from padless.batching.loader import BatchLoader, Positions, RankBatches
from padless.batching.metadata import METADATA, with_metadata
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
        runners = (each.runner for each in model.modules() if hasattr(each, "runner")) if model else ()
        self._runner = next(iter(runners), None)
        if model is not None and self._runner is None:
            raise PadlessError(f"`model` must be a `FlatModel`, not {type(model).__name__}.")
        self._config = parse_loader(KINDS[kind], {"dataset": dataset, **keys}, "Steps")
        self._batches = RankBatches(self._config, tokenizer, global_batch_size, rank, world_size)
        self._batches.feed.course.set_length(parse_duration(max_duration), 0)
        self._batches.feed.course.require_duration()
        self._loader = BatchLoader(self._batches, Positions(self._batches))
        self._microbatch_size = microbatch_size or 1
        self._after_last_given = self._first_not_done = Position()

    def __len__(self) -> int:
        """All the steps of the current epoch."""
        return self._batches.steps_in(self.epoch)

    @property
    def epoch(self) -> int:
        """Of the next step, from 0."""
        return self._after_last_given.epoch

    def __iter__(self) -> Iterator[Step]:
        """A step is done once its microbatches have been gone through. One that was only looked at comes again."""
        if self._batches.settled_reference not in (None, self._batches.reference):
            raise PadlessError("This state has another reference. Call `compute_reference` after loading it.")
        epoch, first = Position() if self._config.keys.evaluation else self._first_not_done
        for number, batch in enumerate(self._loader.read(Position(epoch, first), self._batches.steps_in(epoch)), first):
            self._after_last_given = following = self._normalised(Position(epoch, number + 1))

            def mark_done(following: Position = following) -> None:
                if following == self._after_last_given:
                    self._first_not_done = following

            yield self._step(batch, Position(epoch, number), mark_done)
            mark_done()

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank. It resumes after the last step that was given out, on any number of ranks."""
        return self._batches.save_state(self._after_last_given)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        position = self._batches.load_state(state, _WORDING)
        self._after_last_given = self._first_not_done = self._normalised(position)

    def _normalised(self, position: Position) -> Position:
        return self._batches.feed.timeline.normalised(position)

    def _step(self, batch: Batch, position: Position, when_done: Callable[[], None]) -> Step:
        if batch[METADATA].is_skipped:
            return Step([], 0, when_done)
        batch = self._with_step_counts(batch, position)
        targets = batch[METADATA].step_targets
        # DDP and FSDP average the ranks' gradients.
        scale = self._batches.data_ranks / max(targets, 1)
        options = self._batches.options_without_trainer(self._runner)
        parts = self._batches.split(batch, self._microbatch_size, options)
        return Step(
            [with_metadata(part, loss_scale=scale * part[METADATA].loss_terms) for part in parts], targets, when_done
        )

    def _with_step_counts(self, batch: Batch, position: Position) -> Batch:
        """The store knows the other ranks' targets, unless rows are tokenised late or the collator picks its own."""
        metadata, data_ranks, collator = batch[METADATA], self._batches.data_ranks, self._config.collator
        if data_ranks == 1 or (metadata.peers and collator.name in BUILT_IN and not collator.mlm_probability):
            return batch
        if has_peers():
            (total,) = reduce_over_ranks([metadata.loss_terms], "SUM")
            return with_metadata(batch, step_targets=total * data_ranks // rank_and_world_size()[1])
        peers = [self._batches.of_rank(rank, position) for rank in range(data_ranks)]
        total = sum(each[METADATA].loss_terms for each in peers)
        return with_metadata(batch, step_targets=total, peers=list(map(self._batches.split.load_of, peers)))
