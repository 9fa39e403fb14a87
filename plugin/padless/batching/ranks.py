"""Assigning a step's sequences to ranks, so that all finish together. It never changes what a step holds."""

import bisect
import heapq

import numpy as np

from padless.batching.cost import COST_UNITS, DEFAULT_COST, Cost
from padless.batching.prefixes import LEAST_SAVING, Forest
from padless.util.errors import PadlessError

_MOST_TRADES = 32
_TRADING_PARTNERS = 8  # The slowest rank tries this many of the fastest.
_OFFERED_PER_RANK = 5  # Each of two ranks offers this many sequences for a trade.
_EVEN_ENOUGH = 0.995  # Trading stops when the mean load is this share of the highest.
# Row i holds the bits of i, so the rows are all subsets of the sequences on offer.
_SUBSETS = (np.arange(1 << 2 * _OFFERED_PER_RANK)[:, None] >> np.arange(2 * _OFFERED_PER_RANK) & 1).astype(np.float64)


def count_data_ranks(world_size: int, replication: int) -> int:
    """Return how many ranks get batches of their own, when `replication` ranks get each batch."""
    if world_size % replication:
        raise PadlessError(f"`replication: {replication}` must divide the number of ranks, {world_size}.")
    return world_size // replication


def assign_ranks(
    lengths: np.ndarray,
    packs: np.ndarray,
    world_size: int,
    *,
    packs_per_rank: int | None,
    tokens_per_rank: int,
    forest: Forest | None = None,
    cost: Cost = DEFAULT_COST,
) -> np.ndarray:
    """Assign the sequences of one step to ranks, so that the slowest rank has little work.

    Args:
        lengths: The length of each sequence.
        packs: The pack that each sequence is in. Without packing, each is in a pack of its own.
        world_size: The number of ranks.
        packs_per_rank: The most packs that a rank starts with, or None for no limit.
        tokens_per_rank: The most tokens that a trade of single sequences may leave on a rank.
        forest: The sequences' common prefixes. Sequences that share one then stay together where that is faster,
            whatever the two limits.
        cost: The work of a sequence under the model.

    Returns:
        The rank of each sequence.
    """
    if world_size == 1:
        return np.zeros(len(lengths), np.int64)
    costs = cost(lengths)
    pack_index = np.unique(packs, return_inverse=True)[1]
    by_pack = _longest_first(np.bincount(pack_index, costs), world_size, packs_per_rank)[pack_index]
    ranks = by_pack
    has_packs_of_several = pack_index.max() + 1 < len(pack_index)
    if has_packs_of_several:
        ranks = _trade(by_pack.copy(), costs, lengths, world_size, tokens_per_rank)
    if forest is None or forest.saving <= LEAST_SAVING:
        return ranks

    candidates = [_cut_into_runs(forest, world_size, cost), by_pack]
    loads = [_highest_load(forest, candidate, cost) for candidate in candidates]
    load_to_beat = _highest_load(forest, ranks, cost) if has_packs_of_several else loads[1]
    common_cost = float(cost(forest.common[1:].min()))
    if common_cost:
        # Where little else is shared, a rank's work is what its sequences add to the prefix that all have.
        added_costs = np.bincount(pack_index, costs - common_cost)
        if common_cost + added_costs.sum() / world_size < min(loads):
            candidates.append(_longest_first(added_costs, world_size, None)[pack_index])
            loads.append(_highest_load(forest, candidates[-1], cost))
    if min(loads) < (1 - LEAST_SAVING) * load_to_beat:
        return candidates[np.argmin(loads)]
    return ranks


def sequences_by_rank(ranks: np.ndarray, world_size: int) -> list[np.ndarray]:
    """Return the indices of each rank's sequences, in the step's order, given the rank of each sequence."""
    ends = np.cumsum(np.bincount(ranks, minlength=world_size))
    return np.split(np.argsort(ranks, kind="stable"), ends[:-1])


def _highest_load(forest: Forest, ranks: np.ndarray, cost: Cost) -> float:
    """Return the work of the slowest rank, when each rank computes its common prefixes once."""
    order, lengths, common = forest.grouped(ranks)
    return float(np.bincount(ranks[order], cost(lengths) - cost(common)).max())


def _longest_first(costs: np.ndarray, world_size: int, most_packs: int | None) -> np.ndarray:
    """Give each pack, the costliest first, to the least loaded of the ranks that have fewer than `most_packs`."""
    order = np.argsort(-costs, kind="stable")
    # An entry of the heap is one integer, `load * world_size + rank`, since tuples are slower to compare.
    heap = list(range(world_size))
    increments = [int(units) * world_size for units in (costs[order] * COST_UNITS).tolist()]
    if most_packs is None:
        chosen_entries = [heapq.heapreplace(heap, heap[0] + increment) for increment in increments]
    else:
        chosen_entries = []
        room = [most_packs] * world_size
        for increment in increments:
            rank = heap[0] % world_size
            room[rank] -= 1
            if room[rank]:
                chosen_entries.append(heapq.heapreplace(heap, heap[0] + increment))
            else:
                chosen_entries.append(heapq.heappop(heap))
    ranks = np.empty(len(costs), np.int64)
    ranks[order] = np.array(chosen_entries, np.int64) % world_size
    return ranks


def _trade(ranks: np.ndarray, costs: np.ndarray, lengths: np.ndarray, world_size: int, capacity: int) -> np.ndarray:
    """Let the slowest rank trade sequences with a fast one while that helps, since full packs differ in attention."""
    for _ in range(_MOST_TRADES):
        if not _trade_once(ranks, costs, lengths, world_size, capacity):
            break
    return ranks


def _trade_once(ranks: np.ndarray, costs: np.ndarray, lengths: np.ndarray, world_size: int, capacity: int) -> bool:
    """Change `ranks` by one trade that relieves the slowest rank. Return False if none is needed or none helps."""
    loads = np.bincount(ranks, costs, world_size)
    slow = int(loads.argmax())
    if loads.mean() >= _EVEN_ENOUGH * loads[slow]:
        return False
    tokens = np.bincount(ranks, lengths, world_size)
    for fast in loads.argsort(kind="stable")[:_TRADING_PARTNERS].tolist():
        if fast == slow:
            continue
        offered = np.concatenate([_offer(np.flatnonzero(ranks == rank), lengths) for rank in (slow, fast)])
        # A subset is what the slow rank would have of the offered sequences. The fast rank would have the rest.
        subsets = _SUBSETS[: 1 << len(offered), : len(offered)]
        gains = subsets - (ranks[offered] == slow)
        gained_cost, gained_tokens = gains @ costs[offered], gains @ lengths[offered]
        higher_loads = np.maximum(loads[slow] + gained_cost, loads[fast] - gained_cost)
        overflows = (tokens[slow] + gained_tokens > capacity) | (tokens[fast] - gained_tokens > capacity)
        higher_loads[overflows] = np.inf
        if higher_loads.min() < loads[slow]:
            ranks[offered] = np.where(subsets[higher_loads.argmin()], slow, fast)
            return True
    return False


def _offer(sequences: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Pick a few of a rank's sequences for a trade, evenly spaced from its shortest to its longest."""
    if len(sequences) <= _OFFERED_PER_RANK:
        return sequences
    by_length = sequences[np.argsort(lengths[sequences], kind="stable")]
    return by_length[np.arange(_OFFERED_PER_RANK) * (len(sequences) - 1) // (_OFFERED_PER_RANK - 1)]


def _cut_into_runs(forest: Forest, world_size: int, cost: Cost) -> np.ndarray:
    """Cut the forest's order into a run for each rank, as evenly as can be, and return the rank of each sequence.

    A run computes its first sequence in full. The least load that lets the runs cover all is found by bisection.
    """
    count = len(forest.order)
    prefix_costs = cost(forest.common)
    work = np.append(0, np.cumsum(cost(forest.lengths) - prefix_costs))
    # The run of sequences `start` to `end` has the load `work_until[end] - work_before[start]`.
    work_before = (work[:-1] - prefix_costs).tolist()
    work_until = work.tolist()

    def bounds_within(most_load: float) -> list[int] | None:
        """Return the bounds of runs that are as long as this load allows, or None if sequences are left over."""
        bounds = [0]
        end = 0
        for _ in range(world_size):
            end = bisect.bisect_right(work_until, work_before[end] + most_load, end + 1) - 1
            bounds.append(end)
            if end == count:
                return bounds
        return None

    # Beside its share of the work, a run computes a prefix again, and may end one sequence late.
    common_cost = float(prefix_costs[1:].min())
    share = (work_until[-1] - common_cost) / world_size
    costliest_branch = np.diff(work[1:]).max(initial=work[1] - common_cost)
    low = share + common_cost
    high = share + float(prefix_costs.max() + costliest_branch) + 1
    best_bounds = None
    while high - low > 0.002 * high:
        middle = (low + high) / 2
        if bounds := bounds_within(middle):
            best_bounds, high = bounds, middle
        else:
            low = middle
    if best_bounds is None:
        best_bounds = bounds_within(high) or [0, count]
    ranks = np.zeros(count, np.int64)
    ranks[forest.order] = np.repeat(np.arange(len(best_bounds) - 1), np.diff(best_bounds))
    return ranks
