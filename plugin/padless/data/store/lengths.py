"""The lengths of a source's sequences, indexed so that planning never reads them all."""

from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from padless.util.checked import CheckedArray
from padless.util.ranges import bounds_of

_BLOCK = 1 << 20


@dataclass(frozen=True)
class LengthIndex:
    """The lengths of a source's sequences, in the forms that packing and mixing need."""

    histogram: np.ndarray  # How many sequences have each length.
    by_length: np.ndarray | CheckedArray  # The sequences' indices, shortest first.
    weights: np.ndarray  # The tokens of each sequence that count toward its source's share of a mixture.

    def __len__(self) -> int:
        return len(self.by_length)


def index_lengths(lengths: np.ndarray, weights: np.ndarray | None = None) -> LengthIndex:
    """Index some lengths in memory. By default, a sequence's weight is its length."""
    if weights is None:
        weights = lengths
    return LengthIndex(np.bincount(lengths), np.argsort(lengths, kind="stable"), weights)


def count_lengths(lengths: np.ndarray) -> np.ndarray:
    """Return how many sequences have each length, in bounded memory."""
    histogram = np.zeros(int(lengths.max(initial=0)) + 1, np.int64)
    for start in range(0, len(lengths), _BLOCK):
        histogram += np.bincount(lengths[start : start + _BLOCK], minlength=len(histogram))
    return histogram


def write_by_length(lengths: np.ndarray, histogram: np.ndarray, output: BinaryIO) -> None:
    """Write the stable sort order of `lengths` as int64: a counting sort, in bounded memory."""
    cursors = bounds_of(histogram)  # Where the next sequence of each length goes in the output.
    narrow_dtype = np.min_scalar_type(len(histogram))  # numpy sorts narrow integers by radix.
    for start in range(0, len(lengths), _BLOCK):
        block = lengths[start : start + _BLOCK].astype(narrow_dtype)
        order = (np.argsort(block, kind="stable") + start).astype("<i8")
        counts = np.bincount(block)
        bounds = bounds_of(counts)
        for length in np.flatnonzero(counts):
            output.seek(8 * int(cursors[length]))
            output.write(order[bounds[length] : bounds[length + 1]].data)
        cursors[: len(counts)] += counts
