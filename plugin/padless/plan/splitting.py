"""Cutting a rank's batch into microbatches."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np

from padless.plan.prefixes import LEAST_SAVING, computed_tokens, find_prefixes


def _greedy_ends(sizes: Sequence[int], budget: int) -> list[int]:
    reach = [0, *itertools.accumulate(sizes)]
    ends = [0]
    while ends[-1] < len(sizes):
        ends.append(max(ends[-1] + 1, bisect.bisect_right(reach, reach[ends[-1]] + budget) - 1))
    return ends


def microbatches_needed(sizes: Sequence[int], budget: int) -> int:
    return 1 if sum(sizes) <= budget else len(_greedy_ends(sizes, budget)) - 1


def split(sizes: Sequence[int], budget: int, count: int, tokens: Sequence[np.ndarray] | None = None) -> list[list[int]]:
    """The sequences of `count` microbatches, some of which may be empty, each within the budget.

    With their `tokens`, sequences with a common prefix stay together where that is faster and fits.
    """
    plain = _evenly(list(range(len(sizes))), sizes, budget, count)
    prefixes = find_prefixes(tokens) if tokens is not None and count > 1 else None
    if tokens is None or prefixes is None or microbatches_needed([sizes[i] for i in prefixes.order], budget) > count:
        return plain
    together = _evenly(prefixes.order, sizes, budget, count)
    before, after = (sum(computed_tokens([tokens[i] for i in part]) for part in way) for way in (plain, together))
    return together if after < (1 - LEAST_SAVING) * before else plain


def _evenly(order: list[int], sizes: Sequence[int], budget: int, count: int) -> list[list[int]]:
    """Runs of `order`, the largest as small as it can be, since that one sets the peak of memory."""
    if count == 1:
        return [order]
    ordered = [sizes[each] for each in order]
    limits = range(max(ordered, default=1), budget)
    least = limits.start + bisect.bisect_left(limits, True, key=lambda n: microbatches_needed(ordered, n) <= count)
    parts = [order[start:end] for start, end in itertools.pairwise(_greedy_ends(ordered, least))]
    return parts + [[] for _ in range(count - len(parts))]
