"""Sequences with their common prefixes merged, and their tokens in depth-first order."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar, cast

import numpy as np

from padless.util.ranges import bounds_of, expand

_Value = TypeVar("_Value")


class Node(NamedTuple):
    """A run of tokens without a fork. It ends at `end`, and its descendants, which follow it, at `subtree_end`."""

    start: int
    end: int
    subtree_end: int


class Tree:
    """The shape of some sequences whose common prefixes are held once. It holds no token ids.

    Sequence i takes its first `common[i]` tokens from the one before, and adds the rest as its branch. The tree's
    tokens are the branches laid end to end. So `Tree([5, 4], [0, 3])` has 6 tokens, and the second sequence is tokens
    0, 1, 2 and 5. Without `common`, nothing is shared.

    Attributes:
        branch_bounds: Where each branch begins among the tree's tokens, and where the last one ends.
        size: The number of tokens in the tree.
        longest: The length of the longest sequence.
        is_shared: Whether any token belongs to several sequences.
    """

    def __init__(self, lengths: Sequence[int] | np.ndarray, common: Sequence[int] | np.ndarray | None = None) -> None:
        self.lengths = np.asarray(lengths, np.int64)
        self.common = np.zeros_like(self.lengths) if common is None else np.asarray(common, np.int64)
        self.branch_bounds = bounds_of(self.lengths - self.common)
        self.size = int(self.branch_bounds[-1])
        self.longest = int(self.lengths.max())
        self.is_shared = bool(self.common.any())
        self._cache: dict[Hashable, object] = {}

    def cached(self, key: Hashable, compute: Callable[[], _Value]) -> _Value:
        """Return `compute()`, called once for each key. So all layers reuse what a kernel works out in the first."""
        if key not in self._cache:
            self._cache[key] = compute()
        return cast(_Value, self._cache[key])

    @cached_property
    def positions(self) -> np.ndarray:
        """The position that each of the tree's tokens has in its sequence."""
        branch, offset = expand(np.diff(self.branch_bounds))
        return self.common[branch] + offset

    @cached_property
    def paths(self) -> list[np.ndarray]:
        """The indices that each sequence's tokens have in the tree."""
        paths = []
        path = np.empty(0, np.int64)
        for common, start, end in self._branches():
            path = np.concatenate([path[:common], np.arange(start, end)])
            paths.append(path)
        return paths

    @cached_property
    def nodes(self) -> list[Node]:
        """The tree's nodes, with ancestors before their descendants."""
        nodes: list[Node] = []
        open_runs: list[tuple[int, int, int]] = []  # The start, end and first position of each run on the current path.

        def close_from(position: int, subtree_end: int) -> None:
            """Make nodes of the current path from this position on, as no later sequence passes through that part."""
            while open_runs:
                start, end, first_position = open_runs[-1]
                if first_position + end - start <= position:
                    break
                open_runs.pop()
                fork = start + max(0, position - first_position)
                nodes.append(Node(fork, end, subtree_end))
                if fork > start:
                    open_runs.append((start, fork, first_position))

        for common, start, end in self._branches():
            if end > start:
                close_from(common, start)
                open_runs.append((start, end, common))
        close_from(0, self.size)
        return sorted(nodes)

    @cached_property
    def ancestry(self) -> tuple[np.ndarray, np.ndarray]:
        """For each node, the index of its parent, or -1, and how many ancestors it has."""
        parents, depths = [], []
        ancestors: list[int] = []
        for index, node in enumerate(self.nodes):
            while ancestors and self.nodes[ancestors[-1]].subtree_end <= node.start:
                ancestors.pop()
            parents.append(ancestors[-1] if ancestors else -1)
            depths.append(len(ancestors))
            ancestors.append(index)
        return np.array(parents), np.array(depths)

    def _branches(self) -> Iterator[tuple[int, int, int]]:
        """Give each branch's first position, and its start and end among the tree's tokens."""
        bounds = self.branch_bounds.tolist()
        return zip(self.common.tolist(), bounds, bounds[1:], strict=False)
