"""One example while it is being made: a tree of sequences as lists of tokens, with the spans that are trained."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

Target = tuple[int, int, float]  # The start and end of some trained tokens, and their weight.


class Branch(NamedTuple):
    """A sequence that begins with `common` tokens of the one before it. With 0, it is a whole sequence."""

    tokens: list[int]  # Those that follow the common ones.
    targets: list[Target]  # At positions in the whole sequence, in order, and not overlapping.
    common: int = 0

    @property
    def end(self) -> int:
        """The length of the whole sequence."""
        return self.common + len(self.tokens)

    @property
    def is_trained(self) -> bool:
        return any(end > max(start, 1) for start, end, _ in self.targets)  # Nothing predicts the first token.

    def trained(self) -> np.ndarray:
        """Returns a flag for each token of the whole sequence, which is true where it is trained."""
        flags = np.zeros(self.end, bool)
        for start, end, _ in self.targets:
            flags[max(start, 1) : end] = True
        return flags

    def cut(self, limit: int) -> "Branch":
        """Returns the branch for the first `limit` tokens of its sequence."""
        targets = [(start, min(end, limit), weight) for start, end, weight in self.targets if start < limit]
        return Branch(self.tokens[: max(0, limit - self.common)], targets, min(self.common, limit))


Branches = list[Branch]  # A tree in depth-first order. Most have one branch.


def size_of(tree: Branches) -> int:
    """Returns the number of tokens in a tree, where those that sequences share count once."""
    return sum(len(branch.tokens) for branch in tree)


def longest_sequence(tree: Branches) -> int:
    """Returns the number of tokens in a tree's longest sequence."""
    return max(branch.end for branch in tree)


def as_tree(sequences: Iterable[Branch]) -> Branches:
    """Makes a tree of whole sequences. One that goes on from the whole of the one before becomes part of it."""
    tree: Branches = []
    previous: list[int] = []
    for tokens, targets, _ in sequences:
        first_target = targets[0][0] if targets else len(tokens)
        common = common_length(previous, tokens[:first_target])
        if tree and common == len(previous):
            tree[-1].tokens.extend(tokens[common:])
            tree[-1].targets.extend(targets)
        else:
            tree.append(Branch(tokens[common:], list(targets), common))
        previous = tokens
    return tree


def sequences_of(tree: Branches) -> Iterator[Branch]:
    """Yields each branch of a tree as a whole sequence."""
    tokens: list[int] = []
    for branch in tree:
        tokens = tokens[: branch.common] + branch.tokens
        yield Branch(tokens, branch.targets)


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the beginning that two lists share."""
    sizes = range(1, min(len(first), len(second)) + 1)
    # Comparing slices runs in C, so a binary search is faster than a loop over the items.
    return bisect.bisect_left(sizes, True, key=lambda size: first[:size] != second[:size])
