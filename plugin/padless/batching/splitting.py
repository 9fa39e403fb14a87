"""Choosing the sequences of each microbatch, so that none computes more tokens than a budget."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from padless.batching.prefixes import LEAST_SAVING, Forest, find_prefixes
from padless.util.ranges import bounds_of, expand


class _Queue:
    """Entries in one order, to be cut into consecutive runs. A run computes its first entry in full."""

    def __init__(self, order: list[int], lengths: list[int], common: list[int], targets: list[int]) -> None:
        self._order, self._common = order, common
        added = (length - shared for length, shared in zip(lengths, common, strict=True))
        self._computed_before = [0, *itertools.accumulate(added)]
        self._targets_before = [0, *itertools.accumulate(targets)]
        self._longest = max(lengths, default=1)

    def runs_needed(self, budget: int) -> int:
        return max(1, len(self._bounds(budget, budget)) - 1)

    def cut_evenly(self, budget: int, count: int) -> list[list[int]]:
        """Cut into `count` runs, of which the largest is as small as it can be, since it sets the peak of memory."""
        limits = range(self._longest, budget)
        first_to_fit = bisect.bisect_left(limits, True, key=lambda limit: len(self._bounds(limit, budget)) <= count + 1)
        bounds = self._bounds(limits.start + first_to_fit, budget)
        runs = [self._order[start:end] for start, end in itertools.pairwise(bounds)]
        return runs + [[] for _ in range(count - len(runs))]

    def _bounds(self, most_tokens: int, most_targets: int) -> list[int]:
        # Targets have a limit of their own: a shared token may be a target many times over, and each needs memory.
        bounds = [0]
        while (first := bounds[-1]) < len(self._order):
            token_limit = self._computed_before[first] + most_tokens - self._common[first]
            end_by_tokens = bisect.bisect_right(self._computed_before, token_limit)
            end_by_targets = bisect.bisect_right(self._targets_before, self._targets_before[first] + most_targets)
            bounds.append(max(first + 1, min(end_by_tokens, end_by_targets) - 1))
        return bounds


class Load(NamedTuple):
    """A rank's batch, as far as splitting depends on it. An entry is a sequence, or a group that must stay whole."""

    lengths: list[int]
    targets: list[int]
    forest: Forest | None = None  # The entries' common prefixes, or None where none are looked for.
    group_sizes: list[int] | None = None  # Where entries are groups, the sequences of each.
    repeated: list[int] | None = None  # Where entries are groups, the tokens that each repeats within itself.

    def microbatches_needed(self, budget: int, *, is_shared: bool) -> int:
        """Count the fewest microbatches that fit the budget, which is of tokens fed unless the model shares them."""
        load = self._as_computed() if is_shared else self._as_fed()
        if sum(load.lengths) <= budget:
            return 1
        queues = [load._in_own_order(), load._in_prefix_order(is_shared=True) if is_shared else None]
        return min(queue.runs_needed(budget) for queue in queues if queue)

    def split(self, budget: int, count: int, *, is_shared: bool) -> list[list[int]]:
        """Return the entries of `count` microbatches, some of which may be empty."""
        if count == 1:
            return [list(range(len(self.lengths)))]
        load = self._as_computed() if is_shared else self._as_fed()
        queues = [load._in_own_order(), load._in_prefix_order(is_shared=is_shared)]
        splits = [queue.cut_evenly(budget, count) for queue in queues if queue and queue.runs_needed(budget) <= count]
        if len(splits) == 1:
            return splits[0]
        in_own_order, by_prefix = splits
        saves_enough = self.computed_tokens(by_prefix) < (1 - LEAST_SAVING) * self.computed_tokens(in_own_order)
        return by_prefix if saves_enough else in_own_order

    def sequences_of(self, entries: list[int]) -> list[int]:
        """Return the indices of the sequences that these entries hold."""
        if self.group_sizes is None:
            return entries
        bounds = bounds_of(self.group_sizes).tolist()
        return [sequence for group in entries for sequence in range(bounds[group], bounds[group + 1])]

    def computed_tokens(self, microbatches: list[list[int]]) -> int:
        """Count the tokens that a model which shares prefixes computes for these microbatches."""
        load = self._as_computed()
        if load.forest is None:
            return sum(load.lengths)
        microbatch_of = np.empty(len(load.lengths), np.int64)
        for number, entries in enumerate(microbatches):
            microbatch_of[entries] = number
        forests = load.forest.split(microbatch_of, len(microbatches))
        return sum(load.lengths) - sum(int(forest.common.sum()) for forest in forests if forest.saving > LEAST_SAVING)

    def _as_fed(self) -> "Load":
        return self if self.group_sizes is None else Load(self.lengths, self.targets)

    def _as_computed(self) -> "Load":
        """Treat each group as one sequence, of the tokens that are computed for it."""
        if self.repeated is None or self.forest is None:
            return self
        lengths = np.subtract(self.lengths, self.repeated)
        return Load(lengths.tolist(), self.targets, self.forest._replace(lengths=lengths[self.forest.order]))

    def _in_own_order(self) -> _Queue:
        zeros = [0] * len(self.lengths)
        return _Queue(list(range(len(self.lengths))), self.lengths, zeros, zeros)

    def _in_prefix_order(self, *, is_shared: bool) -> _Queue | None:
        if self.forest is None or self.forest.saving <= LEAST_SAVING:
            return None
        order = self.forest.order.tolist()
        common = self.forest.common.tolist() if is_shared else [0] * len(order)
        return _Queue(order, self.forest.lengths.tolist(), common, [self.targets[entry] for entry in order])


def load_of(
    sequences: Sequence[np.ndarray], targets: list[int], group_sizes: list[int] | None, *, finds_prefixes: bool
) -> Load:
    """Measure some sequences. With `group_sizes`, runs of so many neighbours are never parted."""
    lengths = [len(tokens) for tokens in sequences]
    if not sequences:
        return Load([], [])
    if group_sizes is None:
        return Load(lengths, targets, find_prefixes(sequences) if finds_prefixes else None)
    firsts = bounds_of(group_sizes)[:-1]
    load = Load(np.add.reduceat(lengths, firsts).tolist(), np.add.reduceat(targets, firsts).tolist(), None, group_sizes)
    if not finds_prefixes:
        return load
    within_groups = find_prefixes(sequences).grouped(expand(np.array(group_sizes))[0])
    between_groups = find_prefixes([sequences[first] for first in firsts])
    return load._replace(forest=between_groups, repeated=np.add.reduceat(within_groups.common, firsts).tolist())


def loads_by_rank(
    lengths: np.ndarray, targets: np.ndarray, forest: Forest | None, ranks: np.ndarray, world_size: int
) -> list[Load]:
    """Return the load of every rank, from a step's sequences and the rank of each."""
    order, sizes = np.argsort(ranks, kind="stable"), np.bincount(ranks, minlength=world_size)
    bounds = bounds_of(sizes).tolist()
    forests: list[Forest | None] = [None] * world_size
    if forest is not None:
        index_in_rank = np.empty(len(order), np.int64)
        index_in_rank[order] = expand(sizes)[1]
        forests = [part._replace(order=index_in_rank[part.order]) for part in forest.split(ranks, world_size)]
    sorted_lengths, sorted_targets = lengths[order].tolist(), targets[order].tolist()
    return [
        Load(sorted_lengths[start:end], sorted_targets[start:end], rank_forest)
        for (start, end), rank_forest in zip(itertools.pairwise(bounds), forests, strict=True)
    ]
