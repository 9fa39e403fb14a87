"""Streams with `packing: true`. Packs are made within each shard, so that one pack needs one download."""

import itertools
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from padless.config.loader import LoaderConfig
from padless.data.examples.encoded import RowLog
from padless.data.examples.tokenizer import Tokenizer
from padless.data.sources.streams import StreamRows
from padless.data.store.catalogue import Catalogue
from padless.data.store.reader import Store
from padless.feeds.feed import Item, Rows
from padless.feeds.lazy import LazyFeed
from padless.order.packing import Packing
from padless.order.permutation import derive_key
from padless.order.shuffle import shuffled
from padless.util.checked import CheckedArray, make_once, write_sums
from padless.util.disk import atomic_write
from padless.util.errors import PadlessError
from padless.util.ranges import bounds_of, expand, find_in_runs


class ShardPacks:
    """One stream's packs, kept beside its lengths."""

    def __init__(self, store: Store, rows_per_shard: np.ndarray, capacity: int) -> None:
        members, ends, counts = (store.folder / f"packs.v1.{name}" for name in ("members", "ends", "counts"))

        def write(counts_out: BinaryIO) -> None:
            with atomic_write(ends) as ends_out, atomic_write(members) as members_out:
                ends_out.write(bytes(8))
                for first, sequences, sizes in _pack_shards(store, rows_per_shard, capacity):
                    members_out.write((first + sequences).astype("<i8").data)
                    ends_out.write((first + np.cumsum(sizes)).astype("<i8").data)
                    counts_out.write(len(sizes).to_bytes(8, "little"))
            write_sums(ends)
            write_sums(members)

        make_once(counts, store.folder, write)  # It gets its name last, so it vouches for the other two.
        remedy = "Delete the files packs.* there to make them again."
        self._members, self._bounds, per_shard = (CheckedArray(path, "<i8", remedy) for path in (members, ends, counts))
        self.per_shard = per_shard.whole().copy()

    def members(self, packs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        nth, offset = expand(self._bounds[packs + 1] - self._bounds[packs])
        return nth, self._members[self._bounds[packs][nth] + offset]


def _pack_shards(
    store: Store, rows_per_shard: np.ndarray, capacity: int
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each shard: its first sequence, its sequences pack by pack, and the size of each pack."""
    for before, last in itertools.pairwise(bounds_of(rows_per_shard).tolist()):
        own = store.numbers_of(0, before + 1, last)
        lengths = store.records["length"][own.start : own.stop]
        if not len(own):
            yield own.start, np.empty(0, np.int64), np.empty(0, np.int64)
            continue
        packing = Packing(np.bincount(lengths), capacity)
        pack, length_indices = packing.members(
            shuffled(np.arange(len(packing)), len(packing), 0, 0), derive_key("fill", 0, 0)
        )
        yield own.start, np.argsort(lengths, kind="stable")[length_indices], np.bincount(pack)


class PackedStreamFeed(LazyFeed):
    def __init__(
        self,
        config: LoaderConfig,
        tokenizer: Tokenizer,
        global_batch_size: int,
        reader: StreamRows,
        *,
        may_download: bool,
    ) -> None:
        super().__init__(config, tokenizer, global_batch_size, reader)
        remote = next((folder.name for folder in reader.inputs if folder.remote), None)
        if remote and not may_download and self.known_stores() is None:
            raise PadlessError(
                f"`packing: true` needs the lengths of {remote}, and {config.dataset.cache} does not have them. "
                "Run `padless prepare CONFIG` once, which gets them in one pass, or turn packing off."
            )
        stores = self.prepare()
        self._catalogue = Catalogue(stores)
        limit = config.dataset.max_seq_len
        self._packs = [
            ShardPacks(store, rows, limit) for store, rows in zip(stores, reader.rows_per_shard, strict=True)
        ]
        self.packs_per_shard = [packs.per_shard for packs in self._packs]
        self._pack_bounds = bounds_of([int(packs.sum()) for packs in self.packs_per_shard])
        self._first_row = bounds_of([int(rows.sum()) for rows in reader.rows_per_shard])

    def _sequence_numbers(self, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        streams, packs = find_in_runs(self._pack_bounds, units)
        nths, numbers = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for stream in np.unique(streams).tolist():
            own = np.flatnonzero(streams == stream)
            nth, members = self._packs[stream].members(packs[own])
            nths.append(own[nth])
            numbers.append(self._catalogue.bounds[stream] + members)
        order = np.argsort(np.concatenate(nths), kind="stable")
        return np.concatenate(nths)[order], np.concatenate(numbers)[order]

    def _row_numbers(self, places: np.ndarray, epoch: int) -> np.ndarray:
        streams, records = self._catalogue.records(self._sequence_numbers(self._order.at(places, epoch))[1])
        return self._first_row[streams] + records["row"] - 1

    def _read(self, places: np.ndarray, epoch: int, row_log: RowLog) -> list[Item]:
        nth, numbers = self._sequence_numbers(self._order.at(places, epoch))
        return self._read_sequences(numbers, places[nth], row_log)

    def _read_sequences(self, numbers: np.ndarray, packs: np.ndarray, row_log: RowLog) -> list[Item]:
        streams, records = self._catalogue.records(numbers)
        rows = self._encode(self._first_row[streams] + records["row"] - 1, row_log)
        items = []
        for stream, (row, *span), pieces, pack in zip(
            streams.tolist(), records[["row", "start", "length"]].tolist(), rows, packs.tolist(), strict=True
        ):
            piece = next((each for each in pieces if [each.start, len(each.sequence.tokens)] == span), None)
            if piece is None:
                raise PadlessError(
                    f"{self.inputs[stream][0].name}, row {row}: It has changed since its length was measured. Delete "
                    f"{self.prepare()[stream].folder}, and run `padless prepare` again."
                )
            items.append(piece._replace(pack=pack))
        return items

    def find(self, wanted: Sequence[Rows], epoch: int) -> Iterator[tuple[int, Item]]:
        numbers = self._catalogue.numbers_of(wanted)
        for window in self.windows(epoch) if len(numbers) else ():
            places, steps = window.search(numbers)
            items = self._read_sequences(window.sequences[places], window.packs[places], RowLog())
            yield from zip(steps.tolist(), items, strict=True)
