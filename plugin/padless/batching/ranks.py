"""Dealing a step's sequences to ranks, so that all finish together. It never changes what a step holds."""

import bisect
import heapq

import numpy as np

from padless.batching.prefixes import LEAST_SAVING, Forest
from padless.util.errors import PadlessError

# The length at which attention costs as much as the rest of the model: 7,800 for SmolLM2-135M, more for larger ones.
_ATTENTION_BREAKS_EVEN = 8192

_MOST_TRADES, _TRADING_PARTNERS, _TRADED_EACH = 32, 8, 5
_EVEN_ENOUGH = 0.995
_SUBSETS = (np.arange(1 << 2 * _TRADED_EACH)[:, None] >> np.arange(2 * _TRADED_EACH) & 1).astype(np.float64)


def count_data_ranks(world_size: int, replication: int) -> int:
    """How many ranks get batches of their own."""
    if world_size % replication:
        raise PadlessError(f"`replication: {replication}` must divide the number of ranks, {world_size}.")
    return world_size // replication


def cost(lengths: np.ndarray) -> np.ndarray:
    """The work of each sequence, in units of one token without attention."""
    return lengths * (1 + lengths / _ATTENTION_BREAKS_EVEN)


def assign_ranks(
    lengths: np.ndarray,
    packs: np.ndarray,
    world_size: int,
    *,
    packs_a_rank: int | None,
    tokens_a_rank: int,
    forest: Forest | None = None,
) -> np.ndarray:
    """The rank of each sequence. With their `forest`, those with a common prefix stay together where that is faster."""
    if world_size == 1:
        return np.zeros(len(lengths), np.int64)
    costs = cost(lengths)
    pack = np.unique(packs, return_inverse=True)[1]
    whole = _longest_first(np.bincount(pack, costs), world_size, packs_a_rank)[pack]
    owners = _trade(whole.copy(), costs, lengths, world_size, tokens_a_rank) if pack.max() + 1 < len(pack) else whole
    if forest is None or forest.saving <= LEAST_SAVING:
        return owners

    def slowest(dealt: np.ndarray) -> float:
        order, own_lengths, common = forest.grouped(dealt)
        return float(np.bincount(dealt[order], cost(own_lengths) - cost(common)).max())

    ways = [_in_runs(forest, world_size), whole]
    times = list(map(slowest, ways))
    unaware = times[1] if owners is whole else slowest(owners)
    if universal := float(cost(forest.common[1:].min())):
        # Where little else is shared, a rank's work is what its sequences add to the prefix that all have.
        added = np.bincount(pack, costs - universal)
        if universal + added.sum() / world_size < min(times):
            ways.append(_longest_first(added, world_size, None)[pack])
            times.append(slowest(ways[-1]))
    return ways[np.argmin(times)] if min(times) < (1 - LEAST_SAVING) * unaware else owners


def sequences_by_rank(owners: np.ndarray, world_size: int) -> list[np.ndarray]:
    """The sequences of each rank, in the step's order."""
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners, minlength=world_size))[:-1])


def _longest_first(costs: np.ndarray, world_size: int, most: int | None) -> np.ndarray:
    """Each goes to the rank with the least load, among those that have fewer than `most`."""
    order, owners = np.argsort(-costs, kind="stable"), np.empty(len(costs), np.int64)
    # An entry of the heap is one integer, `load * world_size + rank`, since tuples are slower to compare.
    heap = list(range(world_size))
    steps = ((costs[order] * _ATTENTION_BREAKS_EVEN).astype(np.int64) * world_size).tolist()
    if most is None:
        taken = [heapq.heapreplace(heap, heap[0] + step) for step in steps]
    else:
        taken, room = [], [most] * world_size
        for step in steps:
            room[rank := heap[0] % world_size] -= 1
            taken.append(heapq.heapreplace(heap, heap[0] + step) if room[rank] else heapq.heappop(heap))
    owners[order] = np.array(taken, np.int64) % world_size
    return owners


def _trade(owners: np.ndarray, costs: np.ndarray, lengths: np.ndarray, world_size: int, capacity: int) -> np.ndarray:
    """Full packs differ in attention, so the slowest rank trades sequences with a fast one while that helps.

    Costs are multiples of a power of two, so their sums are exact and every rank reaches the same deal.
    """
    for _ in range(_MOST_TRADES):
        loads, filled = np.bincount(owners, costs, world_size), np.bincount(owners, lengths, world_size)
        slow = int(loads.argmax())
        if loads.mean() >= _EVEN_ENOUGH * loads[slow]:
            break
        for fast in loads.argsort(kind="stable")[:_TRADING_PARTNERS].tolist():
            if fast == slow:
                continue
            offered = np.concatenate([_spread(np.flatnonzero(owners == rank), lengths) for rank in (slow, fast)])
            subsets = _SUBSETS[: 1 << len(offered), : len(offered)]
            change = subsets - (owners[offered] == slow)
            extra_cost, extra_tokens = change @ costs[offered], change @ lengths[offered]
            worst = np.maximum(loads[slow] + extra_cost, loads[fast] - extra_cost)
            worst[(filled[slow] + extra_tokens > capacity) | (filled[fast] - extra_tokens > capacity)] = np.inf
            if worst.min() < loads[slow]:
                owners[offered] = np.where(subsets[worst.argmin()], slow, fast)
                break
        else:
            break
    return owners


def _spread(sequences: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A few of the sequences, from the shortest to the longest."""
    if len(sequences) <= _TRADED_EACH:
        return sequences
    by_length = sequences[np.argsort(lengths[sequences], kind="stable")]
    return by_length[np.arange(_TRADED_EACH) * (len(sequences) - 1) // (_TRADED_EACH - 1)]


def _in_runs(forest: Forest, world_size: int) -> np.ndarray:
    """Cut the prefix order into a run for each rank, as evenly as can be. Each run computes its first in full."""
    saved = cost(forest.common)
    work = np.append(0, np.cumsum(cost(forest.lengths) - saved))
    starts = (work[:-1] - saved).tolist()
    reach = work.tolist()

    def cut(limit: float) -> list[int] | None:
        ends, end = [0], 0
        for _ in range(world_size):
            ends.append(end := bisect.bisect_right(reach, starts[end] + limit, end + 1) - 1)
            if end == len(starts):
                return ends
        return None

    # Beside its share of the work, a run computes a prefix again, and may end one sequence late.
    universal = float(saved[1:].min())
    share, most_added = (reach[-1] - universal) / world_size, np.diff(work[1:]).max(initial=work[1] - universal)
    low, high = share + universal, share + float(saved.max() + most_added) + 1
    best = None
    while high - low > 0.002 * high:
        middle = (low + high) / 2
        if ends := cut(middle):
            best, high = ends, middle
        else:
            low = middle
    best = best or cut(high) or [0, len(starts)]
    owners = np.zeros(len(starts), np.int64)
    owners[forest.order] = np.repeat(np.arange(len(best) - 1), np.diff(best))
    return owners
