"""What one epoch holds when each source is passed over a given, possibly fractional, number of times.

Each turn of an example is an *item*. Items can be listed by length, which is all that packing needs to know of them.
"""

from collections.abc import Sequence

import numpy as np

from padless.data.store.lengths import LengthIndex
from padless.order.permutation import derive_key, permute, scramble
from padless.util.ranges import bounds_of, find_in_runs

# Beyond this many draws, chance alone keeps a source's share well within 1%.
_MOST_DRAWS_TO_CORRECT = 1 << 17


def passes_for_weights(weights: Sequence[float], tokens: Sequence[int]) -> list[float]:
    """Return the passes that give each source its share of an epoch as large as all the sources together."""
    return [round(weight / sum(weights) * sum(tokens) / size, 9) for weight, size in zip(weights, tokens, strict=True)]


class _WholePasses:
    def __init__(self, lengths: LengthIndex, passes: int) -> None:
        self._lengths, self._passes = lengths, passes
        self.histogram = lengths.histogram * passes

    def by_length(self, length_ranks: np.ndarray) -> np.ndarray:
        return self._lengths.by_length[length_ranks // self._passes]

    def examples_of(self, items: np.ndarray, epoch: int) -> np.ndarray:
        return items % len(self._lengths)


class _PartialPass:
    """A part of a source in version 1 of the order: one example from each stratum of neighbours by length.

    An item is a stratum, planned at the length of its longest member, so that every epoch has the same histogram.
    Only runs that began in that version use it, since it lets some examples wait for many epochs.
    """

    def __init__(self, lengths: LengthIndex, fraction: float, key: np.uint64) -> None:
        self._lengths, self._fraction, self._key = lengths, fraction, key
        self._strata = max(1, round(fraction * len(lengths)))
        # For each length, how many strata end among the shorter examples. 10 examples in 3 strata end at 3, 6 and
        # 10, so the 6 shortest complete (7 * 3 - 1) // 10 = 2 of them.
        ended = ((bounds_of(lengths.histogram) + 1) * self._strata - 1) // len(lengths)
        self.histogram = np.diff(np.minimum(ended, self._strata))
        self._corrected: tuple[int, np.ndarray] | None = None

    def by_length(self, length_ranks: np.ndarray) -> np.ndarray:
        return length_ranks

    def examples_of(self, items: np.ndarray, epoch: int) -> np.ndarray:
        if self._strata > _MOST_DRAWS_TO_CORRECT:
            return self._draw(items, epoch)
        if self._corrected is None or self._corrected[0] != epoch:
            self._corrected = epoch, self._draw_to_target(epoch)
        return self._corrected[1][items]

    def _draw(self, strata: np.ndarray, turn: int) -> np.ndarray:
        first = strata * len(self._lengths) // self._strata
        size = (strata + 1) * len(self._lengths) // self._strata - first
        phase = (scramble(strata.astype(np.uint64) ^ self._key) >> np.uint64(2)).astype(np.int64)
        return self._lengths.by_length[first + (phase + turn) % size]

    def _draw_to_target(self, epoch: int) -> np.ndarray:
        """Return the epoch's draw, with a few strata moved on one turn to cancel the error of chance in its tokens."""
        weights, strata = self._lengths.weights, np.arange(self._strata)
        drawn, following = self._draw(strata, epoch), self._draw(strata, epoch + 1)
        error = int(weights[drawn].sum(dtype=np.int64)) - round(self._fraction * int(weights.sum(dtype=np.int64)))
        changes = (weights[following].astype(np.int64) - weights[drawn]).tolist()
        for stratum in permute(strata, self._strata, derive_key(int(self._key), epoch)).tolist():
            if abs(error + changes[stratum]) < abs(error):
                error += changes[stratum]
                drawn[stratum] = following[stratum]
        return drawn


class Passes:
    """The items of an epoch. Examples are indexed through all the sources, in their order."""

    def __init__(self, sources: Sequence[LengthIndex], passes: Sequence[float], seed: int) -> None:
        self._parts: list[_WholePasses | _PartialPass] = []
        self._first_example: list[int] = []
        firsts = bounds_of([len(source) for source in sources]).tolist()
        for index, (source, count) in enumerate(zip(sources, passes, strict=True)):
            if count >= 1:
                self._parts.append(_WholePasses(source, int(count)))
            if count % 1:
                self._parts.append(_PartialPass(source, count % 1, derive_key("part", seed, index)))
            self._first_example += [firsts[index]] * (len(self._parts) - len(self._first_example))

        counts = np.zeros((max(len(part.histogram) for part in self._parts), len(self._parts)), np.int64)
        for index, part in enumerate(self._parts):
            counts[: len(part.histogram), index] = part.histogram
        self.histogram = counts.sum(axis=1)
        self._item_bounds = bounds_of(counts.sum(axis=0))
        self._cell_bounds = bounds_of(counts.ravel())
        self._index_in_part = (np.cumsum(counts, axis=0) - counts).ravel()

    def __len__(self) -> int:
        return int(self._item_bounds[-1])

    def by_length(self, length_ranks: np.ndarray) -> np.ndarray:
        """Return the items that have these ranks when all are sorted by length."""
        cell, offset = find_in_runs(self._cell_bounds, length_ranks)
        parts, items = cell % len(self._parts), self._index_in_part[cell] + offset
        for index, part in enumerate(self._parts):
            is_in_part = parts == index
            items[is_in_part] = self._item_bounds[index] + part.by_length(items[is_in_part])
        return items

    def examples_of(self, items: np.ndarray, epoch: int) -> np.ndarray:
        """Return the example that each of these items is in an epoch."""
        parts, examples = find_in_runs(self._item_bounds, items)
        for index, part in enumerate(self._parts):
            is_in_part = parts == index
            examples[is_in_part] = self._first_example[index] + part.examples_of(examples[is_in_part], epoch)
        return examples
