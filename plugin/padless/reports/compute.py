"""The part of `padless plan` that depends on ranks and microbatches: their balance, and the tokens computed."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from padless.batching.assignment import assignment_for
from padless.batching.opening import open_schedule
from padless.batching.ranks import cost, sequences_by_rank
from padless.batching.timeline import Position
from padless.order.order import Picks
from padless.reports.run import Run

_MOST_STEPS_EXAMINED, _MOST_INDICES_EXAMINED = 3000, 100_000
_MOST_EXAMPLES_GROUPED = 2_000_000


class Compute(NamedTuple):
    """What an epoch costs, in tokens."""

    rank_balance: float  # The mean work of a rank, over that of the slowest.
    computed: int
    padded_to_longest: int  # What a stock loader with `pad_to_longest` would feed.


def estimate_compute(run: Run, fed_tokens: int) -> Compute:
    """Examine the steps of an epoch that feeds so many tokens. In a long epoch, the first steps stand for all."""
    assignment = assignment_for(run.config, run.schedule, run.data_ranks)
    rank_batch_size = max(1, run.schedule.batch_size // run.data_ranks)
    budget = min(run.microbatch_size or rank_batch_size, rank_batch_size) * run.config.dataset.max_seq_len
    mean_work = slowest_work = 0.0
    real = computed = padded = 0
    for position, picks in _first_steps(run):
        lengths = run.dataset.records(picks.indices)[1]["length"].astype(np.int64)
        if not len(lengths):
            continue
        real += int(lengths.sum())
        stock_batches = np.split(lengths, range(rank_batch_size, len(lengths), rank_batch_size))
        padded += sum(len(batch) * int(batch.max()) for batch in stock_batches)
        by_rank = sequences_by_rank(assignment.ranks_of(position, picks), run.data_ranks)
        loads = [assignment.load_of(picks.indices[chosen]) for chosen in by_rank]
        count = max(load.microbatches_needed(budget, is_shared=True) for load in loads)
        rank_tokens = [load.computed_tokens(load.split(budget, count, is_shared=True)) for load in loads]
        computed += sum(rank_tokens)
        # Sharing lightens a rank in proportion to the tokens that it saves.
        work = [
            cost(np.array(load.lengths)).sum() * tokens / max(sum(load.lengths), 1)
            for load, tokens in zip(loads, rank_tokens, strict=True)
        ]
        is_full = len(np.unique(picks.places)) == run.schedule.batch_size
        if is_full or not slowest_work:
            mean_work, slowest_work = mean_work + sum(work) / len(work), slowest_work + max(work)
    return Compute(
        float(mean_work / slowest_work) if slowest_work else 1.0,
        round(fed_tokens * (padded if run.config.is_padded else computed) / max(real, 1)),
        round(fed_tokens * padded / max(real, 1)),
    )


def computed_if_grouped(run: Run, fed_tokens: int) -> int | None:
    """Count the tokens that would be computed with `group_by_prefix: true`, where that is not set and could be."""
    config = run.config
    may_group = run.dataset.is_tokenised and config.shares_prefixes and not config.dataset.group_by_prefix
    if not may_group or len(run.dataset) > _MOST_EXAMPLES_GROUPED:
        return None
    grouped = dataclasses.replace(config, dataset=config.dataset.model_copy(update={"group_by_prefix": True}))
    schedule = open_schedule(grouped, run.tokenizer.original, run.schedule.batch_size)
    return estimate_compute(dataclasses.replace(run, config=grouped, schedule=schedule), fed_tokens).computed


def _first_steps(run: Run) -> Iterator[tuple[Position, Picks]]:
    epoch, examined = run.present_epoch, 0
    for window in run.schedule.windows.starting_at(Position(epoch, 0)):
        for step in window.steps:
            if step >= _MOST_STEPS_EXAMINED or examined >= _MOST_INDICES_EXAMINED:
                return
            picks = window.picks(step)
            examined += len(picks.indices)
            yield Position(epoch, step), picks
