"""Which tokens of some sequences need computing only once. The model, the dealer and the reports share this rule."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from padless.util.ranges import bounds_of

# Below these, attending to a prefix by itself costs more than it saves.
_SHORTEST_PREFIX = 8
LEAST_SAVING = 0.03
_SPAN, _SEQUENCES_AT_ONCE = 512, 512  # What is compared in one go stays in the processor's cache.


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
        narrow = owners.astype(np.min_scalar_type(owners.max(initial=0)))  # These are sorted in linear time.
        places = np.argsort(narrow[self.order], kind="stable")
        # Two sequences have as much in common as the least of the neighbours between them.
        between = np.minimum.reduceat(np.append(self.common, 0), places + 1)[:-1]
        is_same_owner = np.diff(owners[self.order[places]]) == 0
        return Forest(self.order[places], self.lengths[places], np.append(0, between * is_same_owner)[: len(places)])

    def by_owner(self, owners: np.ndarray, count: int) -> list["Forest"]:
        whole, bounds = self.grouped(owners), bounds_of(np.bincount(owners, minlength=count)).tolist()
        return [Forest(*(each[start:end] for each in whole)) for start, end in itertools.pairwise(bounds)]


def find_prefixes(sequences: Sequence[np.ndarray]) -> Forest:
    lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
    tokens = np.concatenate(sequences) if len(sequences) else np.empty(0, np.int64)
    return find_prefixes_in(tokens, bounds_of(lengths)[:-1], lengths)


def find_prefixes_in(tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray, longest: int | None = None) -> Forest:
    """Of sequences that lie in one array, such as a store's. A sequence over `longest` shares nothing."""
    tokens, compared = np.ascontiguousarray(tokens), lengths * (lengths <= longest) if longest else lengths
    # What all begin with may be most of the tokens, and need not be copied and sorted.
    universal = _common_to_all(tokens, starts, compared)
    view, starts, ends = tokens.data, starts + universal, starts + compared
    keys = [view[start:end].tobytes() for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
    order = np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)
    common = _common_with_the_one_before(tokens, starts[order], compared[order] - universal)
    common[1:] += universal
    return Forest(order, lengths[order], common * (common >= _SHORTEST_PREFIX))


def _spans(tokens: np.ndarray, starts: np.ndarray, span: int) -> np.ndarray:
    """A row of so many tokens from each start. They are copied as opaque items, which is faster than as rows."""
    item = f"V{span * tokens.itemsize}"
    every: np.ndarray = np.ndarray(len(tokens) - span + 1, item, tokens, strides=tokens.strides)
    return every[starts].view(tokens.dtype).reshape(len(starts), span)


def _common_to_all(tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> int:
    common = int(lengths.min()) if len(lengths) > 1 else 0
    for first in range(0, len(starts), _SEQUENCES_AT_ONCE):
        if not common:
            break
        some = _spans(tokens, starts[first : first + _SEQUENCES_AT_ONCE], common)
        if (differs := some != tokens[starts[0] : starts[0] + common]).any():
            common = int(differs.any(0).argmax())
    return common


def _common_with_the_one_before(tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Pairs are compared span by span, for as long as they agree. A span may run on into other sequences."""
    most = np.append(0, np.minimum(lengths[1:], lengths[:-1]))[: len(lengths)]
    common, tied = np.zeros(len(lengths), np.int64), np.flatnonzero(most)
    while len(tied):
        pairs, tied = tied[:_SEQUENCES_AT_ONCE], tied[_SEQUENCES_AT_ONCE:]
        own, before = starts[pairs] + common[pairs], starts[pairs - 1] + common[pairs]
        span = min(_SPAN, int(most[pairs].max()), len(tokens) - int(max(own.max(), before.max())))
        differs = _spans(tokens, own, span) != _spans(tokens, before, span)
        first = differs.argmax(1)
        has_parted = differs[np.arange(len(pairs)), first]
        common[pairs] += np.where(has_parted, first, span)
        tied = np.append(tied, pairs[~has_parted & (common[pairs] < most[pairs])])
    return np.minimum(common, most)
