"""A torch `DataLoader` over a rank's batches, which makes them ahead of the training loop."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.data import DataLoader, DistributedSampler

from padless.batching.flat import Batch
from padless.batching.metadata import METADATA, with_host_copy
from padless.batching.rank_batches import RankBatches
from padless.batching.timeline import Position
from padless.data.warnings import lost_rows, row_warnings
from padless.util.errors import warn_once


class StepSampler(DistributedSampler[Position]):
    """The steps that workers are to make. On several ranks, Composer takes no other kind of sampler."""

    def __init__(self, batches: RankBatches) -> None:
        super().__init__(batches, num_replicas=1, rank=0, shuffle=False)
        self.first, self.end = Position(), len(batches)

    def __iter__(self) -> Iterator[Position]:
        return _positions(self.first, self.end)


class BatchLoader(DataLoader[Batch]):
    """Makes batches in the workers that the loader's keys ask for."""

    dataset: RankBatches
    sampler: StepSampler

    def __init__(self, batches: RankBatches, sampler: StepSampler) -> None:
        keys, has_workers = batches.config.keys, batches.config.keys.num_workers > 0
        super().__init__(
            batches,
            batch_size=None,
            sampler=sampler,
            collate_fn=_unchanged,
            num_workers=keys.num_workers,
            pin_memory=keys.pin_memory and torch.cuda.is_available(),
            generator=torch.Generator(),  # Otherwise opening an epoch would draw from the model's random stream.
            prefetch_factor=keys.prefetch_factor if has_workers else None,
            persistent_workers=keys.persistent_workers and has_workers,
            timeout=keys.timeout if has_workers else 0,
            # Forked workers share the memory maps, and need nothing pickled.
            multiprocessing_context="fork" if has_workers else None,
        )
        self._are_workers_busy, self._plan_of_workers = False, (batches.schedule.timeline, batches.assignment)

    def read(self, first: Position, end: int) -> Generator[Batch, None, None]:
        """Yield the batches from `first` up to the step `end` of its epoch."""
        totals = Counter[str]()
        for batch in self._make(first, end):
            if counts := batch[METADATA].counts:
                totals.update(counts)
                for entry, message in row_warnings(counts).items():
                    warn_once(f"In the first batch that has any, {message}", entry)
                if lost := lost_rows(counts):
                    subject = f"lost rows of loader {id(self)}"
                    warn_once(
                        f"In the first batch that lost any: {lost} The end of the epoch gives the totals.", subject
                    )
            yield with_host_copy(batch)
        if lost := lost_rows(totals):
            warn_once(f"In epoch {first.epoch} from step {first.step + 1}, on this rank: {lost}")

    def _make(self, first: Position, end: int) -> Iterator[Batch]:
        batches = self.dataset
        if not self.num_workers and batches.schedule.dataset.is_tokenised and batches.data_ranks > 1:
            # Assigning a step to many ranks takes a while.
            yield from _one_ahead(batches.__getitem__, _positions(first, end))
        elif self._are_workers_busy or not (self.num_workers or self.pin_memory):
            # There is one set of workers, so a look at a batch in the midst of an epoch makes its own.
            yield from map(batches.__getitem__, _positions(first, end))
        else:
            plan = batches.schedule.timeline, batches.assignment
            if self._plan_of_workers != plan:  # They have the one that they forked with.
                self._iterator, self._plan_of_workers = None, plan
            self.sampler.first, self.sampler.end, self._are_workers_busy = first, end, True
            try:
                yield from super().__iter__()
            finally:
                self._are_workers_busy = False


def _positions(first: Position, end: int) -> Iterator[Position]:
    return (Position(first.epoch, step) for step in range(first.step, end))


def _one_ahead(make: Callable[[Position], Batch], positions: Iterable[Position]) -> Iterator[Batch]:
    with ThreadPoolExecutor(1, "padless") as thread:
        waiting = None
        for position in positions:
            ready, waiting = waiting, thread.submit(make, position)
            if ready:
                yield ready.result()
        if waiting:
            yield waiting.result()


def _unchanged(batch: object) -> object:
    return batch
