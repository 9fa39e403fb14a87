"""Cutting a rank's batch into microbatches, each of which computes no more tokens than a budget."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from padless.batching.prefixes import LEAST_SAVING, Forest, find_prefixes


class _Queue:
    """Sequences in one order, to be cut into runs. A run computes its first sequence in full."""

    def __init__(self, order: list[int], lengths: list[int], common: list[int], targets: list[int]) -> None:
        self._order, self._common = order, common
        self._computed = [0, *itertools.accumulate(a - b for a, b in zip(lengths, common, strict=True))]
        self._targets, self._longest = [0, *itertools.accumulate(targets)], max(lengths, default=1)

    def ends(self, tokens: int, targets: int) -> list[int]:
        """A shared token may be a target many times over, and each needs memory of its own."""
        ends = [0]
        while (first := ends[-1]) < len(self._order):
            by_tokens = bisect.bisect_right(self._computed, self._computed[first] + tokens - self._common[first])
            by_targets = bisect.bisect_right(self._targets, self._targets[first] + targets)
            ends.append(max(first + 1, min(by_tokens, by_targets) - 1))
        return ends

    def needed(self, budget: int) -> int:
        return max(1, len(self.ends(budget, budget)) - 1)

    def evenly(self, budget: int, count: int) -> list[list[int]]:
        """The largest run is as small as it can be, since that one sets the peak of memory."""
        limits = range(self._longest, budget)
        least = limits.start + bisect.bisect_left(limits, True, key=lambda n: len(self.ends(n, budget)) <= count + 1)
        parts = [self._order[start:end] for start, end in itertools.pairwise(self.ends(least, budget))]
        return parts + [[] for _ in range(count - len(parts))]


class Load(NamedTuple):
    """A rank's sequences, as far as splitting them depends on it."""

    lengths: list[int]
    targets: list[int]
    forest: Forest | None = None  # None where no prefix is looked for.
    # Where each entry is a pair, with the sum of its lengths: the tokens that it repeats within itself.
    repeated: list[int] | None = None

    def _counted(self, is_shared: bool) -> "Load":
        """With each pair as one sequence of the tokens that are computed for it."""
        if self.repeated is None:
            return self
        if not is_shared or self.forest is None:
            return Load(self.lengths, self.targets)
        lengths = np.subtract(self.lengths, self.repeated)
        return Load(lengths.tolist(), self.targets, self.forest._replace(lengths=lengths[self.forest.order]))

    def _in_own_order(self) -> _Queue:
        nothing = [0] * len(self.lengths)
        return _Queue(list(range(len(self.lengths))), self.lengths, nothing, nothing)

    def _in_prefix_order(self, *, counts_computed: bool) -> _Queue | None:
        if self.forest is None or self.forest.saving <= LEAST_SAVING:
            return None
        order, lengths, common = (each.tolist() for each in self.forest)
        targets = [self.targets[each] for each in order]
        return _Queue(order, lengths, common if counts_computed else [0] * len(order), targets)

    def needed(self, budget: int, *, is_shared: bool) -> int:
        """`is_shared` says that the model will share these prefixes. Otherwise the budget counts the tokens fed."""
        load = self._counted(is_shared)
        if sum(load.lengths) <= budget:
            return 1
        trees = load._in_prefix_order(counts_computed=True) if is_shared else None
        return min(each.needed(budget) for each in (load._in_own_order(), trees) if each)

    def split(self, budget: int, count: int, *, is_shared: bool) -> list[list[int]]:
        """The sequences of `count` microbatches, some of which may be empty."""
        if count == 1:
            return [list(range(len(self.lengths)))]
        load = self._counted(is_shared)
        queues = (load._in_own_order(), load._in_prefix_order(counts_computed=is_shared))
        plain, *together = (each.evenly(budget, count) for each in queues if each and each.needed(budget) <= count)
        is_better = together and self.computed(together[0]) < (1 - LEAST_SAVING) * self.computed(plain)
        return together[0] if is_better else plain

    def computed(self, parts: list[list[int]]) -> int:
        """The tokens of these microbatches, for a model that shares."""
        if self.forest is None:
            return sum(self.lengths)
        if self.repeated is not None:
            return self._counted(True).computed(parts)
        owners = np.empty(len(self.lengths), np.int64)
        for number, part in enumerate(parts):
            owners[part] = number
        forests = self.forest.by_owner(owners, len(parts))
        return sum(self.lengths) - sum(int(each.common.sum()) for each in forests if each.saving > LEAST_SAVING)


def load_of(sequences: Sequence[np.ndarray], targets: list[int], *, shares: bool, has_pairs: bool) -> Load:
    """With `has_pairs`, an entry is two neighbouring sequences, which are never parted."""
    lengths = list(map(len, sequences))
    if not has_pairs:
        return Load(lengths, targets, find_prefixes(sequences) if shares else None)
    lengths, targets = ([a + b for a, b in zip(each[::2], each[1::2], strict=True)] for each in (lengths, targets))
    if not (shares and sequences):
        return Load(lengths, targets)
    within = find_prefixes(sequences).grouped(np.arange(len(sequences)) // 2).common[1::2]
    return Load(lengths, targets, find_prefixes(sequences[::2]), within.tolist())


def loads_by_rank(
    lengths: np.ndarray, targets: np.ndarray, forest: Forest | None, owners: np.ndarray, world_size: int
) -> list[Load]:
    order, counts = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=world_size)
    bounds = [0, *itertools.accumulate(counts.tolist())]
    forests: list[Forest | None] = [None] * world_size
    if forest is not None:
        number_in_rank = np.empty(len(order), np.int64)
        number_in_rank[order] = np.arange(len(order)) - np.repeat(bounds[:-1], counts)
        forests = [each._replace(order=number_in_rank[each.order]) for each in forest.by_owner(owners, world_size)]
    own_lengths, own_targets = lengths[order].tolist(), targets[order].tolist()
    return [
        Load(own_lengths[a:b], own_targets[a:b], own)
        for (a, b), own in zip(itertools.pairwise(bounds), forests, strict=True)
    ]
