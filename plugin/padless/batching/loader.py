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
from padless.batching.fed_model import FedModel, default_model
from padless.batching.flat import LOSS_WEIGHTS, Batch, is_flat
from padless.batching.layout import LayoutOptions
from padless.batching.metadata import METADATA, BatchMetadata, with_host_copy, with_metadata
from padless.batching.microbatches import Splitter
from padless.batching.ranks import count_data_ranks
from padless.batching.state import Wording, load_state, save_state
from padless.batching.timeline import Position
from padless.config.loader import LoaderConfig
from padless.data.examples.encoded import Example
from padless.feeds.feed import REFERENCE
from padless.feeds.opening import open_feed
from padless.feeds.warnings import ledger_warnings, row_warnings
from padless.util.errors import PadlessError, warn_once


def make_batch(
    examples: list[Example], sources: list[int], collator: Collator, epoch: int = 0, *, keeps_groups_whole: bool = False
) -> Batch:
    """Collate some examples, given the source of each. Without any, the batch is filler."""
    groups = [example.sequences() for example in examples] if any(example.forks for example in examples) else None
    sequences = [sequence for group in groups for sequence in group] if groups else examples
    batch, targets = collator(sequences, epoch) if sequences else (filler(collator), [])
    metadata = BatchMetadata([len(sequence.tokens) for sequence in sequences], targets, sources)
    metadata.keeps_groups_whole = keeps_groups_whole
    if groups:
        metadata.examples = [number for number, group in enumerate(groups) for _ in group]
        metadata.sources = [sources[number] for number in metadata.examples]
        metadata.is_first = [index == 0 for group in groups for index in range(len(group))]
        metadata.repeated = [common for example in examples for _, common in ((0, 0), *example.forks)]
    if any(sequence.weights is not None for sequence in sequences):
        if not is_flat(batch):
            raise weights_need_flat_rows()
        batch[LOSS_WEIGHTS] = torch.from_numpy(np.concatenate(list(map(_token_weights, sequences))))[None]
    batch[METADATA] = metadata
    return batch


def _token_weights(sequence: Example) -> np.ndarray:
    return np.ones(len(sequence.tokens), np.float32) if sequence.weights is None else sequence.weights


def weights_need_flat_rows() -> PadlessError:
    return PadlessError(
        "Some rows or turns have a weight other than 0 and 1, which a padded batch cannot carry to the loss. Use "
        "`collator: padding_free`, or remove those weights."
    )


class RankBatches(Dataset):
    """All ranks make one together."""

    objective_state: dict[str, Any] | None = None  # What the objective keeps in checkpoints, such as DPO's reference.
    prepared_state: dict[str, Any] | None = None  # The same, as it was when the objective was last prepared.

    def __init__(
        self, config: LoaderConfig, tokenizer: Any, global_batch_size: int, rank: int, world_size: int
    ) -> None:
        if tokenizer is None:
            raise PadlessError("padless needs a tokenizer. In a YAML, add the top-level `tokenizer` key.")
        self.config, dataset = config, config.dataset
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
        self.split = Splitter(
            self.collator, dataset.max_seq_len, finds_prefixes=config.shares_prefixes, replication=dataset.replication
        )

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
            metadata.rank_loads, metadata.step = [], metadata.own_counts
        return batch

    def of_rank(self, data_rank: int, position: Position) -> Batch:
        with self._lock:
            own = self.feed.for_rank(*position, data_rank, self.data_ranks)
            whole = self.config.dataset.keeps_groups_whole
            batch = make_batch(own.sequences, own.sources, self.collator, position.epoch, keeps_groups_whole=whole)
            return with_metadata(batch, rank_loads=own.peers, step=own.step, counts=own.counts, origins=own.origins)

    def examples(self) -> Iterator[list[Example]]:
        """Yield every example of the data once, in the order of the files, some at a time."""
        return ([item.sequence for item in items] for items in self.feed.scan())

    def example_count(self) -> int | None:
        """Count the examples of the data, if that is known without reading it."""
        return sum(map(len, self.feed.known_stores() or ())) or None

    def microbatches(self, examples: list[Example], options: LayoutOptions) -> list[Batch]:
        """Collate any examples into the smallest microbatches that training has. All ranks call this together."""
        whole = self.config.dataset.keeps_groups_whole
        return self.split(
            make_batch(examples, [0] * len(examples), self.collator, keeps_groups_whole=whole), 1, options
        )

    def layout_options(self, model: FedModel | None = None) -> LayoutOptions | None:
        """Return those of the model that is fed, if one is known, where no trainer says which that is."""
        model = model or default_model()
        if model is not None:
            return model.layout_options()
        keys = self.config.keys
        return LayoutOptions(bool(keys.share_prefixes)) if keys.given("share_prefixes") else None

    def save_state(self, position: Position) -> dict[str, Any]:
        with self._lock:
            fingerprint = self.feed.fingerprint(position)
        return save_state(
            position, {**fingerprint, **({REFERENCE: self.objective_state} if self.objective_state else {})}
        )

    def load_state(self, state: Any, wording: Wording) -> Position:
        with self._lock:
            position = load_state(state, self.feed, wording)
        self.objective_state = json.loads(state["fingerprint"]).get(REFERENCE) or self.objective_state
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
