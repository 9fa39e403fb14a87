"""Finding which tokens of some sequences need computing only once.

The model, the assignment to ranks and the reports all go by this one rule.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from padless.util.ranges import bounds_of

# Below these two, attending to a prefix by itself costs more than it saves.
_SHORTEST_PREFIX = 8
LEAST_SAVING = 0.03
# What is compared in one go stays in the processor's cache.
_TOKENS_AT_ONCE, _SEQUENCES_AT_ONCE = 512, 512


class Forest(NamedTuple):
    """Sequences, sorted so that those with a common prefix are neighbours. All three arrays are in that order."""

    order: np.ndarray  # The index that each sequence had before sorting.
    lengths: np.ndarray
    common: np.ndarray  # How many tokens each sequence takes from the one before.

    @property
    def saving(self) -> float:
        """The share of the tokens that need not be computed."""
        return float(self.common.sum() / max(self.lengths.sum(), 1))

    def grouped(self, parts: np.ndarray) -> "Forest":
        """Return the forest sorted part by part, with nothing shared between parts.

        `parts` has the part of each sequence, such as its rank or microbatch, in the order before sorting.
        """
        narrow_parts = parts.astype(np.min_scalar_type(parts.max(initial=0)))  # These are sorted in linear time.
        by_part = np.argsort(narrow_parts[self.order], kind="stable")
        order = self.order[by_part]
        # Two sequences have as much in common as the least of the neighbours between them.
        common_with_next = np.minimum.reduceat(np.append(self.common, 0), by_part + 1)[:-1]
        is_next_in_same_part = np.diff(parts[order]) == 0
        common = np.append(0, common_with_next * is_next_in_same_part)[: len(order)]
        return Forest(order, self.lengths[by_part], common)

    def split(self, parts: np.ndarray, part_count: int) -> list["Forest"]:
        """Return a forest for each part. `parts` is as for `grouped`."""
        order, lengths, common = self.grouped(parts)
        bounds = bounds_of(np.bincount(parts, minlength=part_count)).tolist()
        return [
            Forest(order[start:end], lengths[start:end], common[start:end]) for start, end in itertools.pairwise(bounds)
        ]


def find_prefixes(sequences: Sequence[np.ndarray]) -> Forest:
    """Find the common prefixes of these arrays of token ids."""
    lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
    tokens = np.concatenate(sequences) if len(sequences) else np.empty(0, np.int64)
    return find_prefixes_in(tokens, bounds_of(lengths)[:-1], lengths)


def find_prefixes_in(tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray, longest: int | None = None) -> Forest:
    """Find the common prefixes of sequences that lie in one array, such as a store's.

    A sequence of more than `longest` tokens shares nothing.
    """
    tokens = np.ascontiguousarray(tokens)
    shareable_lengths = lengths * (lengths <= longest) if longest else lengths
    # What all sequences begin with may be most of the tokens, and need not be copied and sorted.
    common_to_all = _common_to_all(tokens, starts, shareable_lengths)
    rest_starts, ends = starts + common_to_all, starts + shareable_lengths
    buffer = tokens.data
    sort_keys = [buffer[start:end].tobytes() for start, end in zip(rest_starts.tolist(), ends.tolist(), strict=True)]
    order = np.array(sorted(range(len(sort_keys)), key=sort_keys.__getitem__), np.int64)
    common = _common_with_previous(tokens, rest_starts[order], shareable_lengths[order] - common_to_all)
    common[1:] += common_to_all
    return Forest(order, lengths[order], common * (common >= _SHORTEST_PREFIX))


def _spans(tokens: np.ndarray, starts: np.ndarray, width: int) -> np.ndarray:
    """Return a row of `width` tokens from each start. Each row is copied as one opaque item, which is faster."""
    item_dtype = f"V{width * tokens.itemsize}"
    all_spans: np.ndarray = np.ndarray(len(tokens) - width + 1, item_dtype, tokens, strides=tokens.strides)
    return all_spans[starts].view(tokens.dtype).reshape(len(starts), width)


def _common_to_all(tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> int:
    """Return the length of the prefix that all the sequences have, or 0 if there are fewer than two."""
    common = int(lengths.min()) if len(lengths) > 1 else 0
    for first in range(0, len(starts), _SEQUENCES_AT_ONCE):
        if not common:
            break
        beginnings = _spans(tokens, starts[first : first + _SEQUENCES_AT_ONCE], common)
        differs = beginnings != tokens[starts[0] : starts[0] + common]
        if differs.any():
            common = int(differs.any(0).argmax())
    return common


def _common_with_previous(tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return how many of its first tokens each sequence has in common with the one before.

    Neighbours are compared span by span, for as long as they agree. A span may run on into other sequences, so the
    result is cut to the shorter of the two at the end.
    """
    shorter_lengths = np.append(0, np.minimum(lengths[1:], lengths[:-1]))[: len(lengths)]
    common = np.zeros(len(lengths), np.int64)
    undecided = np.flatnonzero(shorter_lengths)
    while len(undecided):
        sequences, undecided = undecided[:_SEQUENCES_AT_ONCE], undecided[_SEQUENCES_AT_ONCE:]
        span_starts = starts[sequences] + common[sequences]
        previous_span_starts = starts[sequences - 1] + common[sequences]
        tokens_left = len(tokens) - int(max(span_starts.max(), previous_span_starts.max()))
        width = min(_TOKENS_AT_ONCE, int(shorter_lengths[sequences].max()), tokens_left)
        differs = _spans(tokens, span_starts, width) != _spans(tokens, previous_span_starts, width)
        first_difference = differs.argmax(1)
        has_difference = differs[np.arange(len(sequences)), first_difference]
        common[sequences] += np.where(has_difference, first_difference, width)
        is_undecided = ~has_difference & (common[sequences] < shorter_lengths[sequences])
        undecided = np.append(undecided, sequences[is_undecided])
    return np.minimum(common, shorter_lengths)
