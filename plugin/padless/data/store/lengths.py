"""The lengths of a source's sequences, indexed so that planning never reads them all."""

from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from padless.util.checked import CheckedArray
from padless.util.ranges import bounds_of

_BLOCK = 1 << 20


@dataclass(frozen=True)
class LengthIndex:
    histogram: np.ndarray  # How many sequences have each length.
    by_length: np.ndarray | CheckedArray  # Sequence numbers, shortest first.
    weights: np.ndarray  # The tokens of each sequence that count toward its source's share of a mix.

    def __len__(self) -> int:
        return len(self.by_length)


def index_lengths(lengths: np.ndarray, weights: np.ndarray | None = None) -> LengthIndex:
    """Indexed in memory."""
    return LengthIndex(
        np.bincount(lengths), np.argsort(lengths, kind="stable"), lengths if weights is None else weights
    )


def count_lengths(lengths: np.ndarray) -> np.ndarray:
    histogram = np.zeros(int(lengths.max(initial=0)) + 1, np.int64)
    for first in range(0, len(lengths), _BLOCK):
        histogram += np.bincount(lengths[first : first + _BLOCK], minlength=len(histogram))
    return histogram


def write_by_length(lengths: np.ndarray, histogram: np.ndarray, output: BinaryIO) -> None:
    """Write the stable sort order of `lengths` as int64: a counting sort, in bounded memory."""
    cursors = bounds_of(histogram)
    narrow = np.min_scalar_type(len(histogram))  # numpy sorts narrow integers by radix.
    for first in range(0, len(lengths), _BLOCK):
        block = lengths[first : first + _BLOCK].astype(narrow)
        order = (np.argsort(block, kind="stable") + first).astype("<i8")
        counts = np.bincount(block)
        bounds = bounds_of(counts)
        for length in np.flatnonzero(counts):
            output.seek(8 * int(cursors[length]))
            output.write(order[bounds[length] : bounds[length + 1]].data)
        cursors[: len(counts)] += counts
