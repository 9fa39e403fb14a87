"""Which tokens of some sequences need computing only once. The model, the dealer and the reports share this rule."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from padless.util.ranges import bounds_of

# Below these, attending to a prefix by itself costs more than it saves.
_SHORTEST_PREFIX = 8
LEAST_SAVING = 0.03
_WIDEST_SPAN = 256


class Forest(NamedTuple):
    """Sequences with their common prefixes side by side. The arrays are all in that order."""

    order: np.ndarray  # The number of each sequence.
    lengths: np.ndarray
    common: np.ndarray  # How many tokens each takes from the one before.

    @property
    def saving(self) -> float:
        """The share of the tokens that need not be computed."""
        return float(self.common.sum() / max(self.lengths.sum(), 1))

    def grouped(self, owners: np.ndarray) -> "Forest":
        """Owner by owner, each sharing only among its own. `owners` is in the order of the sequences' numbers."""
        places = np.argsort(owners[self.order], kind="stable")
        # Two sequences have as much in common as the least of the neighbours between them.
        between = np.minimum.reduceat(np.append(self.common, 0), places + 1)[:-1]
        is_same_owner = np.diff(owners[self.order[places]]) == 0
        return Forest(self.order[places], self.lengths[places], np.append(0, between * is_same_owner)[: len(places)])

    def by_owner(self, owners: np.ndarray, count: int) -> list["Forest"]:
        whole, bounds = self.grouped(owners), bounds_of(np.bincount(owners, minlength=count)).tolist()
        return [Forest(*(each[start:end] for each in whole)) for start, end in itertools.pairwise(bounds)]


def find_prefixes(sequences: Sequence[np.ndarray], longest: int | None = None) -> Forest:
    """A sequence over `longest` shares nothing."""
    lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
    keys = [b"" if longest and len(tokens) > longest else tokens.tobytes() for tokens in sequences]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    compared = np.fromiter(map(bool, keys), bool, len(keys))[order] * lengths[order]
    dtype = sequences[0].dtype if len(sequences) else np.dtype(np.int64)
    tokens = np.frombuffer(b"".join([*(keys[each] for each in order), bytes(_WIDEST_SPAN * dtype.itemsize)]), dtype)
    common = _common_with_the_one_before(tokens, compared)
    return Forest(np.array(order, np.int64), lengths[order], common * (common >= _SHORTEST_PREFIX))


def _common_with_the_one_before(tokens: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`tokens` holds the sequences end to end. Pairs that still agree are compared over ever wider spans."""
    starts, most = bounds_of(lengths), np.append(0, np.minimum(lengths[1:], lengths[:-1]))[: len(lengths)]
    common, tied = np.zeros(len(lengths), np.int64), np.flatnonzero(most)
    depth, span = 0, 2 * _SHORTEST_PREFIX
    while len(tied):
        spans = np.lib.stride_tricks.sliding_window_view(tokens, span)
        differs = spans[starts[tied] + depth] != spans[starts[tied - 1] + depth]
        first = differs.argmax(1)
        has_parted = differs[np.arange(len(tied)), first]
        common[tied] = depth + np.where(has_parted, first, span)
        depth, span = depth + span, min(4 * span, _WIDEST_SPAN)
        tied = tied[~has_parted & (depth < most[tied])]
    return np.minimum(common, most)
