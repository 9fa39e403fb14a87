"""One source as an endless succession of passes, each of which has every sequence once.

A *segment* is what one epoch takes of one pass. A segment that is a whole pass has a shuffle of its own. All other
passes go round one fixed cycle, so that a row's turns are evenly spaced, and each segment of it is shuffled anew.
"""

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from padless.batching.history import Share
from padless.order.permutation import derive_key, permute
from padless.order.shuffle import EpochOrder
from padless.util.ranges import bounds_of

# Beyond this many sequences, chance alone keeps a source's share of tokens well within 1%.
_MOST_TO_BALANCE = 1 << 16


class Pass(NamedTuple):
    """The places of one epoch of an order, from `first` on."""

    order: EpochOrder
    epoch: int
    first: int = 0
    numbers: np.ndarray | None = None  # Of the source's sequences, where the order has only some.

    @property
    def size(self) -> int:
        return len(self.order) - self.first

    def members(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sequences, nth = self.order.members(places, self.epoch)
        return sequences if self.numbers is None else self.numbers[sequences], nth


def _pass_at(share: Share, position: int) -> tuple[int, int, int]:
    """Its number, start and end. Leftovers have negative numbers."""
    bounds = bounds_of(share.cursor.leftovers or []).tolist()
    if position < bounds[-1]:
        index = bisect.bisect_right(bounds, position) - 1
        return index + 1 - len(bounds), bounds[index], bounds[index + 1]
    number, offset = divmod(position - bounds[-1], share.places)
    return number, position - offset, position - offset + share.places


def segment_at(share: Share, position: int, epoch_span: tuple[int, int]) -> tuple[int, int]:
    """One that an earlier blend has begun is finished as it was cut."""
    begun = share.cursor.segment
    if position < begun[1]:
        return begun
    number, start, end = _pass_at(share, position)
    return (start, end) if number < 0 else (max(start, epoch_span[0], begun[1]), min(end, epoch_span[1]))


class Cycle:
    """`weigh` gives the tokens of some sequences that count toward the source's share."""

    def __init__(
        self,
        order: EpochOrder,
        leftovers: Callable[[], Sequence[Pass]],
        weigh: Callable[[np.ndarray], np.ndarray],
        *,
        seed: int | None,
        is_balanced: bool,
    ) -> None:
        self._order, self._leftovers, self._weigh = order, leftovers, weigh
        self._seed, self._is_balanced = seed, is_balanced
        self._arranged = functools.lru_cache(2)(self._arrange)

    def members(
        self, share: Share, positions: np.ndarray, epoch_span: tuple[int, int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The sequences at these ascending positions, and for each the index of its own."""
        sequences, indices, done = [], [], 0
        while done < len(positions):
            start, end = segment_at(share, int(positions[done]), epoch_span)
            number, first, _ = _pass_at(share, start)
            own, places_at = self._arranged(number, start - first, end - first)
            following = int(np.searchsorted(positions, end))
            found, nth = own.members(places_at(positions[done:following] - start))
            sequences.append(found)
            indices.append(nth + done)
            done = following
        return np.concatenate(sequences), np.concatenate(indices)

    def _arrange(self, number: int, start: int, end: int) -> tuple[Pass, Callable[[np.ndarray], np.ndarray]]:
        """A segment's pass, and its places there by their index in the segment."""
        size = end - start
        if number < 0 or size == len(self._order):
            own = self._leftovers()[number] if number < 0 else Pass(self._order, number + 1)
            if self._balances(size):
                return own, self._balanced(own, own.first + np.arange(size)).take
            return own, lambda indices: own.first + indices
        own, key = Pass(self._order, 0), None if self._seed is None else derive_key(self._seed, number, start)
        if not self._balances(size):
            return own, lambda indices: start + (indices if key is None else permute(indices, size, key))
        places = self._round[start:end] if self._balances(len(self._order)) else np.arange(start, end)
        return own, self._balanced(own, places, key).take

    @functools.cached_property
    def _round(self) -> np.ndarray:
        return self._balanced(Pass(self._order, 0), np.arange(len(self._order)))

    def _balances(self, places: int) -> bool:
        is_small = places * self._order.sequences <= _MOST_TO_BALANCE * len(self._order)
        return self._is_balanced and (is_small or self._order.has_runs)

    def _balanced(self, own: Pass, places: np.ndarray, key: np.uint64 | None = None) -> np.ndarray:
        """Reordered so that every stretch has about the mean tokens a place. A `key` shuffles them first.

        Those over the mean stand in one queue and the others in another. Each is due when its queue has made up for
        as many tokens as the other.
        """
        runs = own.order.runs(places, own.epoch)
        runs = np.cumsum(np.append(False, runs[1:] != runs[:-1]))
        runs = runs if key is None else permute(runs, runs[-1] + 1, key)
        sequences, nth = own.members(places)
        tokens = np.bincount(runs[nth], self._weigh(sequences))
        excess = tokens * len(places) - np.bincount(runs) * tokens.sum()
        over, under = np.maximum(excess, 0), np.maximum(-excess, 0)
        due = np.where(excess > 0, np.cumsum(over), np.cumsum(under)) - np.abs(excess) / 2
        return places[np.lexsort((runs, due[runs]))]
