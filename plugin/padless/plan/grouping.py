"""Groups of sequences with a long common prefix, which the plan keeps in one step."""

import numpy as np

from padless.plan.permutation import scramble
from padless.util.ranges import bounds_of, expand

_BLOCK = 16  # Prefixes are compared in blocks of this many tokens.
_LONG_PREFIX = 32


def sort_by_prefix(tokens: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An order with common prefixes side by side, and the tokens that each shares with the one before, in blocks."""
    order = np.arange(len(lengths))
    common = np.zeros(len(lengths), np.int64)
    tied, family = np.arange(len(lengths)), np.zeros(len(lengths), np.int64)
    depth = 0
    while len(tied):
        sequences = order[tied]
        whole = lengths[sequences] >= depth + _BLOCK
        starts = offsets[sequences[whole]] + depth
        digest = np.ones(len(starts), np.uint64)
        for place in range(_BLOCK):
            digest = scramble(digest + tokens[starts + place].astype(np.uint64) + np.uint64(1))
        blocks = np.zeros(len(tied), np.uint64)
        blocks[whole] = digest

        resorted = np.lexsort((blocks, family))
        order[tied], blocks, whole = sequences[resorted], blocks[resorted], whole[resorted]
        same = np.append(False, whole[1:] & (family[1:] == family[:-1]) & (blocks[1:] == blocks[:-1]))
        depth += _BLOCK
        common[tied[same]] = depth
        still_tied = same | np.append(same[1:], False)
        tied, family = tied[still_tied], np.cumsum(~same)[still_tied]
    return order, common


def cut_groups(common: np.ndarray, sizes: np.ndarray, capacity: int) -> np.ndarray:
    """The bounds of the groups in a prefix order, each of at most `capacity` in total size.

    What every sequence begins with is shared in any step, so it is no reason to group.
    """
    universal = common[1:].min() if len(common) > 1 else 0
    family_bounds = np.append(np.flatnonzero(common < universal + _LONG_PREFIX), len(common))
    reach = bounds_of(sizes)
    cuts = []
    for family in np.flatnonzero(np.diff(reach[family_bounds]) > capacity):
        at, end = family_bounds[family : family + 2]
        while (at := np.searchsorted(reach, reach[at] + capacity, side="right") - 1) < end:
            cuts.append(at)
    return np.union1d(family_bounds, np.array(cuts, np.int64))


class Groups:
    """The items of an epoch, when each is a group."""

    def __init__(self, order: np.ndarray, bounds: np.ndarray, lengths: np.ndarray) -> None:
        self._order, self._bounds = order, bounds
        self.sizes = np.diff(bounds)
        tokens = np.diff(bounds_of(lengths[order])[bounds])
        self.histogram = np.bincount(tokens)
        self._by_length = np.argsort(tokens, kind="stable")

    def __len__(self) -> int:
        return len(self.sizes)

    def by_length(self, length_indices: np.ndarray) -> np.ndarray:
        return self._by_length[length_indices]

    def sequences(self, items: np.ndarray, epoch: int) -> np.ndarray:
        group, place = expand(self.sizes[items])
        return self._order[self._bounds[items][group] + place]
