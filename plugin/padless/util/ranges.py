"""Arithmetic on runs of elements that are laid end to end, without a Python loop over them."""

import numpy as np


def bounds_of(sizes: np.ndarray | list[int] | tuple[int, ...]) -> np.ndarray:
    """Return where each run starts, and where the last one ends. The sizes `[2, 3]` give `[0, 2, 5]`."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, dtype=np.int64, out=bounds[1:])
    return bounds


def expand(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each element's run, and its offset in that run. The sizes `[2, 1]` give `[0, 0, 1]` and `[0, 1, 0]`."""
    runs = np.repeat(np.arange(len(sizes)), sizes)
    return runs, np.arange(len(runs)) - bounds_of(sizes)[runs]


def find_in_runs(bounds: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the run that holds each index, and the offset in that run. `bounds` comes from `bounds_of`."""
    runs = np.searchsorted(bounds, indices, side="right") - 1
    return runs, indices - bounds[runs]


def similar_sizes(sizes: np.ndarray, least_fill: float) -> list[np.ndarray]:
    """Return the indices of the sizes in buckets, in which each is at least `least_fill` times the largest."""
    remaining, buckets = np.argsort(-sizes, kind="stable"), []
    while len(remaining):
        count = np.count_nonzero(sizes[remaining] >= least_fill * sizes[remaining[0]])
        buckets.append(remaining[:count])
        remaining = remaining[count:]
    return buckets
