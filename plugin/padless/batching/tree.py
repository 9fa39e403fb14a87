"""Sequences with their common prefixes merged, and their tokens in depth-first order."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from padless.util.ranges import bounds_of, expand


class Node(NamedTuple):
    """A run of tokens without a fork. It ends at `end`, and its descendants, which follow it, at `subtree_end`."""

    start: int
    end: int
    subtree_end: int


class Tree:
    """Sequence i takes its first `common[i]` tokens from the one before, and adds the rest as its branch."""

    def __init__(self, lengths: Sequence[int] | np.ndarray, common: Sequence[int] | np.ndarray | None = None) -> None:
        self.lengths = np.asarray(lengths, np.int64)
        self.common = np.zeros_like(self.lengths) if common is None else np.asarray(common, np.int64)
        self.branch_bounds = bounds_of(self.lengths - self.common)
        self.size = int(self.branch_bounds[-1])
        self.longest = int(self.lengths.max())
        self.is_shared = bool(self.common.any())
        self.cache: dict[Any, Any] = {}  # What a kernel works out in the first layer, for the others.

    @cached_property
    def positions(self) -> np.ndarray:
        """Of each token, in its sequence."""
        branch, offset = expand(np.diff(self.branch_bounds))
        return self.common[branch] + offset

    @cached_property
    def paths(self) -> list[np.ndarray]:
        """For each sequence, where its tokens are in the tree."""
        paths, path = [], np.empty(0, np.int64)
        bounds = self.branch_bounds.tolist()
        for common, start, end in zip(self.common.tolist(), bounds, bounds[1:], strict=False):
            path = np.concatenate([path[:common], np.arange(start, end)])
            paths.append(path)
        return paths

    @cached_property
    def nodes(self) -> list[Node]:
        """Ancestors come before their descendants."""
        nodes: list[Node] = []
        path: list[tuple[int, int, int]] = []  # The start, end and first position of each run on the current path.
        bounds = self.branch_bounds.tolist()

        def leave(position: int, subtree_end: int) -> None:
            """Close what lies from this position on, as no later sequence passes through it."""
            while path and path[-1][2] + path[-1][1] - path[-1][0] > position:
                start, end, first = path.pop()
                fork = start + max(0, position - first)
                nodes.append(Node(fork, end, subtree_end))
                if fork > start:
                    path.append((start, fork, first))

        for common, start, end in zip(self.common.tolist(), bounds, bounds[1:], strict=False):
            if end > start:
                leave(common, start)
                path.append((start, end, common))
        leave(0, self.size)
        return sorted(nodes)
