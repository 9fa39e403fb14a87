"""Packs for streams. They are made within each shard, so that one pack needs one download."""

import itertools
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from padless.data.store.reader import Store
from padless.order.packing import Packing
from padless.order.permutation import derive_key
from padless.order.shuffle import shuffled
from padless.util.checked import CheckedArray, make_once, write_sums
from padless.util.disk import atomic_write
from padless.util.ranges import bounds_of, expand

_REMEDY = "Delete the files packs.* there to make them again."


class ShardPacks:
    """One stream's packs, which are kept beside its lengths. `per_shard` counts the packs of each shard."""

    def __init__(self, store: Store, rows_per_shard: np.ndarray, capacity: int) -> None:
        examples, ends, counts = (store.folder / f"packs.v1.{name}" for name in ("members", "ends", "counts"))

        def write(counts_file: BinaryIO) -> None:
            with atomic_write(ends) as ends_file, atomic_write(examples) as examples_file:
                ends_file.write(bytes(8))
                for first, packed, sizes in _pack_shards(store, rows_per_shard, capacity):
                    examples_file.write((first + packed).astype("<i8").data)
                    ends_file.write((first + np.cumsum(sizes)).astype("<i8").data)
                    counts_file.write(len(sizes).to_bytes(8, "little"))
            write_sums(ends)
            write_sums(examples)

        make_once(counts, store.folder, write)  # It gets its name last, so it vouches for the other two.
        self._examples, self._bounds = CheckedArray(examples, "<i8", _REMEDY), CheckedArray(ends, "<i8", _REMEDY)
        self.per_shard = CheckedArray(counts, "<i8", _REMEDY).whole().copy()
        self.example_count = len(store)

    def examples_in(self, packs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the examples of these packs, and for each the index of its pack in `packs`."""
        starts = self._bounds[packs]
        pack_of_example, offsets = expand(self._bounds[packs + 1] - starts)
        return self._examples[starts[pack_of_example] + offsets], pack_of_example


def _pack_shards(
    store: Store, rows_per_shard: np.ndarray, capacity: int
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each shard, yield its first example, the offsets of its examples pack by pack, and the size of each pack."""
    for rows_before, last_row in itertools.pairwise(bounds_of(rows_per_shard).tolist()):
        examples = store.numbers_of(0, rows_before + 1, last_row)
        if not examples:
            yield examples.start, np.empty(0, np.int64), np.empty(0, np.int64)
            continue
        lengths = store.records["length"][examples.start : examples.stop]
        packing = Packing(np.bincount(lengths), capacity)
        packs = shuffled(np.arange(len(packing)), len(packing), 0, 0)
        pack_of_example, length_ranks = packing.fill(packs, derive_key("fill", 0, 0))
        yield examples.start, np.argsort(lengths, kind="stable")[length_ranks], np.bincount(pack_of_example)
