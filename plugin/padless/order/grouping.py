"""`group_by_prefix`: finding the examples that have a long common prefix, so that they fall in one step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from padless.data.store.lengths import LengthIndex, index_lengths
from padless.order.passes import Passes
from padless.order.permutation import scramble
from padless.util.ranges import bounds_of, expand

_BLOCK = 16  # Prefixes are compared in blocks of this many tokens.
_LONG_PREFIX = 32


def sort_by_prefix(tokens: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an order with common prefixes side by side, and the tokens that each shares with the one before."""
    order = np.arange(len(lengths))
    common = np.zeros(len(lengths), np.int64)
    tied, family = np.arange(len(lengths)), np.zeros(len(lengths), np.int64)
    depth = 0
    while len(tied):
        examples = order[tied]
        whole = lengths[examples] >= depth + _BLOCK
        starts = offsets[examples[whole]] + depth
        digest = np.ones(len(starts), np.uint64)
        for place in range(_BLOCK):
            digest = scramble(digest + tokens[starts + place].astype(np.uint64) + np.uint64(1))
        blocks = np.zeros(len(tied), np.uint64)
        blocks[whole] = digest

        resorted = np.lexsort((blocks, family))
        order[tied], blocks, whole = examples[resorted], blocks[resorted], whole[resorted]
        same = np.append(False, whole[1:] & (family[1:] == family[:-1]) & (blocks[1:] == blocks[:-1]))
        depth += _BLOCK
        common[tied[same]] = depth
        still_tied = same | np.append(same[1:], False)
        tied, family = tied[still_tied], np.cumsum(~same)[still_tied]
    return order, common


def cut_groups(common: np.ndarray, sizes: np.ndarray, capacity: int) -> np.ndarray:
    """Return the bounds of the groups in a prefix order, each of at most `capacity` in total size.

    What every example begins with is shared in any step, so it is no reason to group.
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


class PrefixGroups(NamedTuple):
    """The examples of one source, in groups with a common prefix."""

    order: np.ndarray  # The source's examples, group by group.
    bounds: np.ndarray
    lengths: LengthIndex  # Of the groups, in what a step is measured in: tokens with packing, and else examples.


def group_source(
    tokens: np.ndarray, records: np.ndarray, weights: np.ndarray, capacity: int, *, counts_tokens: bool
) -> PrefixGroups:
    """Group some examples of a store. A group has at most `capacity` tokens, or examples."""
    lengths = records["length"].astype(np.int64)
    order, common = sort_by_prefix(tokens, records["offset"], lengths)
    sizes = np.minimum(lengths[order], capacity) if counts_tokens else np.ones_like(order)
    bounds = cut_groups(common, sizes, capacity)
    sizes, weights = np.diff(bounds_of(sizes)[bounds]), np.diff(bounds_of(weights[order])[bounds])
    return PrefixGroups(order, bounds, index_lengths(sizes, weights))


class GroupedPasses:
    """The items of an epoch, when each is a prefix group. Groups are passed over as single examples are."""

    def __init__(
        self, sources: Sequence[PrefixGroups], passes: Sequence[float], seed: int, *, counts_tokens: bool
    ) -> None:
        self._passes = Passes([source.lengths for source in sources], passes, seed)
        firsts = bounds_of([len(source.order) for source in sources])
        self._order = np.concatenate([source.order + first for source, first in zip(sources, firsts, strict=False)])
        self._bounds = bounds_of(np.concatenate([np.diff(source.bounds) for source in sources]))
        self.histogram, self.by_length = self._passes.histogram, self._passes.by_length
        # The places that each item takes in an epoch. A fraction of a pass draws groups that may leave some empty.
        items = np.arange(len(self))
        self.sizes = np.diff(self._bounds)[self._passes.examples_of(items, 0)]
        if not counts_tokens:
            self.sizes[self.by_length(items)] = np.repeat(np.arange(len(self.histogram)), self.histogram)

    def __len__(self) -> int:
        return len(self._passes)

    def all_examples_of(self, items: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the examples of these items, and for each its item's index in `items`."""
        groups = self._passes.examples_of(items, epoch)
        item, offset = expand(self._bounds[groups + 1] - self._bounds[groups])
        return self._order[self._bounds[groups][item] + offset], item

    def one_example_of(self, items: np.ndarray, offsets: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each item's example at this offset, where its group has one there, and the indices of those items."""
        groups = self._passes.examples_of(items, epoch)
        places = self._bounds[groups] + offsets
        item = np.flatnonzero(places < self._bounds[groups + 1])
        return self._order[places[item]], item
