"""One source as an endless succession of passes, each of which has every example once.

A *segment* is what one epoch takes of one pass. A segment that is a whole pass has a shuffle of its own. All other
passes go round one fixed cycle, so that a row's turns are evenly spaced, and each segment of it is shuffled anew.
"""

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from padless.order.epoch_shuffle import EpochShuffle
from padless.order.mixtures import Share
from padless.order.permutation import derive_key, permute
from padless.util.ranges import bounds_of

# Beyond this many examples, chance alone keeps a source's share of tokens well within 1%.
_MOST_TO_BALANCE = 1 << 16


class Pass(NamedTuple):
    """The places of one epoch of a shuffle, from `first` on."""

    shuffle: EpochShuffle
    epoch: int
    first: int = 0
    subset: np.ndarray | None = None  # The source's examples that the shuffle has, where those are not all.

    @property
    def size(self) -> int:
        return len(self.shuffle) - self.first

    def examples_at(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the source's examples at these places, and for each the index of its place in `places`."""
        examples, place_indices = self.shuffle.examples_at(places, self.epoch)
        return examples if self.subset is None else self.subset[examples], place_indices


def pass_at(share: Share, position: int) -> tuple[int, int, int]:
    """Return the number, start and end of the pass that holds a position. Leftovers have negative numbers."""
    bounds = bounds_of(share.cursor.leftovers or []).tolist()
    if position < bounds[-1]:
        index = bisect.bisect_right(bounds, position) - 1
        return index + 1 - len(bounds), bounds[index], bounds[index + 1]
    number, offset = divmod(position - bounds[-1], share.places)
    return number, position - offset, position - offset + share.places


def segment_at(share: Share, position: int, epoch_span: tuple[int, int]) -> tuple[int, int]:
    """Return the segment that holds a position. One that an earlier mixture has begun is finished as it was cut."""
    begun = share.cursor.segment
    if position < begun[1]:
        return begun
    number, start, end = pass_at(share, position)
    if number < 0:
        return start, end
    return max(start, epoch_span[0], begun[1]), min(end, epoch_span[1])


class Cycle:
    """The passes over one source. `weigh` gives the tokens of some examples that count toward the source's share."""

    def __init__(
        self,
        shuffle: EpochShuffle,
        leftovers: Callable[[], Sequence[Pass]],
        weigh: Callable[[np.ndarray], np.ndarray],
        *,
        seed: int | None,
        is_balanced: bool,
    ) -> None:
        self._shuffle, self._leftovers, self._weigh = shuffle, leftovers, weigh
        self._seed, self._is_balanced = seed, is_balanced
        self._arranged = functools.lru_cache(2)(self._arrange)

    def draw(self, share: Share, positions: np.ndarray, epoch_span: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the examples at these ascending positions, and for each the index of its position in `positions`."""
        examples, position_indices, done = [], [], 0
        while done < len(positions):
            start, end = segment_at(share, int(positions[done]), epoch_span)
            number, pass_start, _ = pass_at(share, start)
            current, places_at = self._arranged(number, start - pass_start, end - pass_start)
            segment_done = int(np.searchsorted(positions, end))
            drawn, place_indices = current.examples_at(places_at(positions[done:segment_done] - start))
            examples.append(drawn)
            position_indices.append(place_indices + done)
            done = segment_done
        return np.concatenate(examples), np.concatenate(position_indices)

    def _arrange(self, number: int, start: int, end: int) -> tuple[Pass, Callable[[np.ndarray], np.ndarray]]:
        """Return a segment's pass, and a function from offsets in the segment to places in that pass."""
        size = end - start
        if number < 0 or size == len(self._shuffle):
            whole = self._leftovers()[number] if number < 0 else Pass(self._shuffle, number + 1)
            if self._should_balance(size):
                return whole, self._balanced(whole, whole.first + np.arange(size)).take
            return whole, lambda offsets: whole.first + offsets
        fixed = Pass(self._shuffle, 0)
        key = None if self._seed is None else derive_key(self._seed, number, start)
        if not self._should_balance(size):
            return fixed, lambda offsets: start + (offsets if key is None else permute(offsets, size, key))
        places = self._balanced_cycle[start:end] if self._should_balance(len(self._shuffle)) else np.arange(start, end)
        return fixed, self._balanced(fixed, places, key).take

    @functools.cached_property
    def _balanced_cycle(self) -> np.ndarray:
        return self._balanced(Pass(self._shuffle, 0), np.arange(len(self._shuffle)))

    def _should_balance(self, place_count: int) -> bool:
        is_small = place_count * self._shuffle.example_count <= _MOST_TO_BALANCE * len(self._shuffle)
        return self._is_balanced and (is_small or self._shuffle.has_runs)

    def _balanced(self, current: Pass, places: np.ndarray, key: np.uint64 | None = None) -> np.ndarray:
        """Reorder places so that every stretch of them has about the mean tokens. A `key` shuffles them first.

        Those over the mean stand in one queue and the others in another. Each is due when its queue has made up for
        as many tokens as the other.
        """
        runs = current.shuffle.runs(places, current.epoch)
        runs = np.cumsum(np.append(False, runs[1:] != runs[:-1]))
        if key is not None:
            runs = permute(runs, runs[-1] + 1, key)
        examples, place_indices = current.examples_at(places)
        tokens = np.bincount(runs[place_indices], self._weigh(examples))
        excess = tokens * len(places) - np.bincount(runs) * tokens.sum()
        over, under = np.maximum(excess, 0), np.maximum(-excess, 0)
        due = np.where(excess > 0, np.cumsum(over), np.cumsum(under)) - np.abs(excess) / 2
        return places[np.lexsort((runs, due[runs]))]
