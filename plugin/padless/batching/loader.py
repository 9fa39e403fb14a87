"""One rank's batches, by epoch and step. `Steps` and Composer's `DataSpec` both read them from here."""

import contextlib
import json
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from padless.batching.collators import Collator, collator_factory, filler
from padless.batching.distributed import all_finish_together, has_peers
from padless.batching.flat import LOSS_WEIGHTS, Batch, is_flat
from padless.batching.layout import LayoutOptions
from padless.batching.metadata import METADATA, BatchMetadata, with_host_copy
from padless.batching.microbatches import Splitter
from padless.batching.ranks import count_data_ranks
from padless.batching.splitting import Load
from padless.batching.state import Wording, load_state, save_state
from padless.batching.timeline import Position
from padless.config.loader import LoaderConfig
from padless.feeds.feed import REFERENCE, RankSequences
from padless.feeds.opening import open_feed
from padless.feeds.warnings import ledger_warnings, row_warnings
from padless.model.runner import FlatRunner
from padless.util.errors import PadlessError, warn_once


def make_batch(own: RankSequences, collator: Collator, epoch: int, *, has_pairs: bool = False) -> Batch:
    sequences, sources = own.sequences, own.sources
    if has_trees := any(each.forks for each in sequences):
        examples = [each.sequences() for each in own.sequences]
        sequences = [sequence for paths in examples for sequence in paths]
        sources = [source for source, paths in zip(own.sources, examples, strict=True) for _ in paths]
    batch, targets = collator(sequences, epoch) if sequences else (filler(collator), [])
    metadata = BatchMetadata([len(each.tokens) for each in sequences], targets, sources)
    if has_trees:
        metadata.is_later = [number > 0 for paths in examples for number in range(len(paths))]
        metadata.repeated = [common for each in own.sequences for _, common in ((0, 0), *each.forks)]
    metadata.peers, metadata.step_targets, metadata.counts = own.peers, own.step_targets, own.counts
    metadata.origins = own.origins
    if has_pairs:
        metadata.has_pairs, metadata.keys = True, [each.key() for each in sequences]
        metadata.weights = [1.0 if each.weights is None else float(each.weights[each.mask][0]) for each in sequences]
    elif any(each.weights is not None for each in sequences):
        if not is_flat(batch):
            raise weights_need_flat_rows()
        weights = [
            np.ones(len(each.tokens), np.float32) if each.weights is None else each.weights for each in sequences
        ]
        batch[LOSS_WEIGHTS] = torch.from_numpy(np.concatenate(weights))[None]
    return {**batch, METADATA: metadata}


def weights_need_flat_rows() -> PadlessError:
    return PadlessError(
        "Some rows or turns have a weight other than 0 and 1, which a padded batch cannot carry to the loss. Use "
        "`collator: padding_free`, or remove those weights."
    )


class RankBatches(Dataset):
    """All ranks make one together."""

    # Which weights a preference loss is measured against: those of the run, and those that the model now has.
    reference: dict[str, Any] | None = None
    settled_reference: dict[str, Any] | None = None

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
        self.feed.can_ask_peers = has_peers()
        self.feed.start()
        self.is_prepared = not (dataset.lazy or dataset.is_streamed)
        if self.is_prepared or dataset.packing:  # Otherwise rows are met only as they are read.
            for warning in ledger_warnings(self.feed):
                warn_once(warning)
            if config.is_padded and any(store.counts["weighted_replies"] for store in self.feed.prepare()):
                raise weights_need_flat_rows()
        self._lock = threading.Lock()  # A feed keeps what it has last worked out.
        self.split = Splitter(self.collator, dataset.max_seq_len, shares_prefixes=config.shares_prefixes)

    def __len__(self) -> int:
        return self.steps_in(self.feed.course.resumed_at.epoch)

    def steps_in(self, epoch: int) -> int:
        return self.feed.timeline.steps_in(epoch)

    def __getitem__(self, position: Position) -> Batch:
        batch = self.of_rank(self.data_rank, position)
        batch[METADATA].is_replica, batch[METADATA].is_skipped = (
            self._replica > 0,
            position in self.feed.timeline.skipped,
        )
        if self.data_ranks == 1:  # There is nobody to ask.
            metadata = batch[METADATA]
            metadata.peers, metadata.step_targets = [Load(metadata.lengths, metadata.targets)], metadata.loss_terms
        return batch

    def of_rank(self, data_rank: int, position: Position) -> Batch:
        with self._lock:
            own = self.feed.for_rank(*position, data_rank, self.data_ranks)
            return make_batch(own, self.collator, position.epoch, has_pairs=self.feed.config.has_pairs)

    def options_without_trainer(self, runner: FlatRunner | None = None) -> LayoutOptions | None:
        """Of the model that is fed, where no trainer says which that is."""
        keys, runner = self.feed.config.keys, runner or FlatRunner.latest()
        if runner is not None:
            return runner.layout_options(runner.backbone.inner.training and not keys.evaluation)
        return LayoutOptions(bool(keys.share_prefixes)) if keys.given("share_prefixes") else None

    def save_state(self, position: Position) -> dict[str, Any]:
        with self._lock:
            fingerprint = self.feed.fingerprint(position)
        return save_state(position, {**fingerprint, **({REFERENCE: self.reference} if self.reference else {})})

    def load_state(self, state: Any, wording: Wording) -> Position:
        with self._lock:
            position = load_state(state, self.feed, wording)
        self.reference = json.loads(state["fingerprint"]).get(REFERENCE) or self.reference
        return position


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
        self._are_workers_busy, self._timeline_of_workers = False, batches.feed.timeline

    def read(self, first: Position, end: int) -> Iterator[Batch]:
        """From `first` up to the step `end` of its epoch."""
        for batch in self._make(first, end):
            for entry, message in row_warnings(batch[METADATA].counts or Counter()).items():
                warn_once(f"In the first batch that has any, {message}", entry)
            yield with_host_copy(batch)

    def _make(self, first: Position, end: int) -> Iterator[Batch]:
        positions = (Position(first.epoch, step) for step in range(first.step, end))
        if not self.num_workers and self.dataset.is_prepared and self.dataset.data_ranks > 1:
            yield from _one_ahead(self.dataset.__getitem__, positions)  # Dealing to many ranks takes a while.
        # There is one set of workers, so a look at a batch in the midst of an epoch makes its own.
        elif self._are_workers_busy or not (self.num_workers or self.pin_memory):
            yield from map(self.dataset.__getitem__, positions)
        else:
            if self._timeline_of_workers is not self.dataset.feed.timeline:  # They have the one that they forked with.
                self._iterator, self._timeline_of_workers = None, self.dataset.feed.timeline
            self.sampler.first, self.sampler.end, self._are_workers_busy = first, end, True
            try:
                yield from super().__iter__()
            finally:
                self._are_workers_busy = False


def _one_ahead(make: Callable[[Position], Batch], positions: Iterator[Position]) -> Iterator[Batch]:
    with ThreadPoolExecutor(1, "padless") as thread:
        waiting = None
        for position in positions:
            ready, waiting = waiting, thread.submit(make, position)
            if ready:
                yield ready.result()
        if waiting:
            yield waiting.result()


def _as_it_is(batch: Batch) -> Batch:
    return batch
