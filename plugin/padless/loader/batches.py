"""One rank's batches, by epoch and step. `Steps` and Composer's `DataSpec` both read them from here."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from padless.batches.collators import Collator, collator_factory, filler
from padless.batches.flat import Batch
from padless.batches.tally import TALLY, Tally, with_host_row
from padless.config.loader import LoaderConfig
from padless.feeds.feed import RankSequences
from padless.feeds.opening import open_feed
from padless.feeds.warnings import ledger_warnings
from padless.loader.distributed import all_finish_together
from padless.loader.microbatches import Splitter
from padless.loader.state import Position
from padless.plan.dealing import count_data_ranks
from padless.util.errors import PadlessError, notice


def make_batch(own: RankSequences, collator: Collator, epoch: int) -> Batch:
    batch, targets = collator(own.sequences, epoch) if own.sequences else (filler(collator), [])
    tally = Tally([len(each.tokens) for each in own.sequences], targets, own.sources)
    tally.peers, tally.step_targets, tally.ledger = own.peers, own.step_targets, own.ledger
    return {**batch, TALLY: tally}


class RankBatches(Dataset):
    """All ranks make one together."""

    def __init__(
        self, config: LoaderConfig, tokenizer: Any, global_batch_size: int, rank: int, world_size: int
    ) -> None:
        if tokenizer is None:
            raise PadlessError("padless needs a tokenizer. In a YAML, add the top-level `tokenizer` key.")
        dataset = config.dataset
        self.data_ranks = count_data_ranks(world_size, dataset.replication)
        self.data_rank, self._replica = divmod(rank, dataset.replication)
        self.collator = collator_factory(config.keys.collator)(config.collator, tokenizer)
        with all_finish_together() if world_size > 1 else contextlib.nullcontext():
            self.feed = open_feed(config, tokenizer, global_batch_size)
        self.feed.start()
        for warning in () if dataset.lazy or dataset.is_streamed else ledger_warnings(self.feed):
            notice(warning)
        self.split = Splitter(self.collator, dataset.max_seq_len, shares_prefixes=config.shares_prefixes)

    def __len__(self) -> int:
        return self.feed.steps_per_epoch

    def __getitem__(self, position: Position) -> Batch:
        batch = self.of_rank(self.data_rank, position)
        batch[TALLY].is_replica = self._replica > 0
        if self.data_ranks == 1:  # There is nobody to ask.
            batch[TALLY].peers, batch[TALLY].step_targets = [batch[TALLY].lengths], sum(batch[TALLY].targets)
        return batch

    def of_rank(self, data_rank: int, position: Position) -> Batch:
        return make_batch(self.feed.for_rank(*position, data_rank, self.data_ranks), self.collator, position.epoch)

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        return self.feed.fingerprint()


class Positions(DistributedSampler):
    """The steps that workers are to make. On several ranks, Composer takes no other kind of sampler."""

    def __init__(self, batches: RankBatches) -> None:
        super().__init__(batches, num_replicas=1, rank=0, shuffle=False)
        self.first, self.end = Position(), len(batches)

    def __iter__(self) -> Iterator[Position]:
        epoch = self.first.epoch
        return (Position(epoch, step) for step in range(self.first.step, self.end))


class BatchLoader(DataLoader):
    """Makes batches ahead, in the workers that the loader's keys ask for."""

    dataset: RankBatches
    sampler: Positions

    def __init__(self, batches: RankBatches, sampler: Positions) -> None:
        keys = batches.feed.config.keys
        workers = {
            "prefetch_factor": keys.prefetch_factor,
            "persistent_workers": keys.persistent_workers,
            "timeout": keys.timeout,
            "multiprocessing_context": "fork",  # Workers then share the maps, and need nothing pickled.
        }
        super().__init__(
            batches,
            batch_size=None,
            sampler=sampler,
            collate_fn=_as_it_is,
            num_workers=keys.num_workers,
            pin_memory=keys.pin_memory and torch.cuda.is_available(),
            generator=torch.Generator(),  # Otherwise opening an epoch would draw from the model's random stream.
            **(workers if keys.num_workers else {}),
        )
        self._are_workers_busy = False

    def read(self, first: Position, end: int) -> Iterator[Batch]:
        """From `first` up to the step `end` of its epoch."""
        # There is one set of workers, so a look at a batch in the midst of an epoch makes its own.
        if self._are_workers_busy or not (self.num_workers or self.pin_memory):
            for step in range(first.step, end):
                yield with_host_row(self.dataset[Position(first.epoch, step)])
            return
        self.sampler.first, self.sampler.end, self._are_workers_busy = first, end, True
        try:
            yield from map(with_host_row, super().__iter__())
        finally:
            self._are_workers_busy = False


def _as_it_is(batch: Batch) -> Batch:
    return batch
