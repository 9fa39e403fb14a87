"""Runs of consecutive integers, without Python loops."""

import numpy as np


def bounds_of(sizes: np.ndarray | list[int] | tuple[int, ...]) -> np.ndarray:
    """`[2, 3]` gives `[0, 2, 5]`."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, dtype=np.int64, out=bounds[1:])
    return bounds


def expand(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these sizes laid end to end, each element's run and its place in that run."""
    runs = np.repeat(np.arange(len(sizes)), sizes)
    return runs, np.arange(len(runs)) - bounds_of(sizes)[runs]


def find_in_runs(bounds: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The run that holds each index, and its place in that run."""
    runs = np.searchsorted(bounds, indices, side="right") - 1
    return runs, indices - bounds[runs]
