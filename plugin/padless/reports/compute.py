"""The part of `padless plan` that depends on steps and ranks: their balance, the tokens computed, and padding."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from padless.batching.assignment import assignment_for, load_of_examples
from padless.batching.opening import open_schedule
from padless.batching.ranks import sequences_by_rank
from padless.batching.splitting import Load
from padless.batching.timeline import Position
from padless.config.dataset import TextConfig
from padless.data.sources.mds import MdsFolder
from padless.data.sources.rows import Input
from padless.data.sources.token_arrays import TokenArray
from padless.order.order import Picks
from padless.reports.run import Run
from padless.reports.samples import ROWS_SAMPLED
from padless.util.errors import BadRow

_MOST_STEPS_EXAMINED, _MOST_INDICES_EXAMINED, _MOST_ROWS_TOKENISED = 3000, 100_000, 20_000
_MOST_EXAMPLES_GROUPED = 2_000_000


class Compute(NamedTuple):
    """What an epoch costs."""

    rank_balance: float  # The mean work of a rank, over that of the slowest.
    sequences: int
    sequence_tokens: int  # The tokens of all sequences, each by itself.
    computed: int
    padding_to_limit: int  # What a stock loader would add by default.
    padding_to_longest: int  # What it would add with `pad_to_longest`.


class _Step(NamedTuple):
    """The examples of a step."""

    sources: np.ndarray
    records: np.ndarray
    lengths: list[list[int]]  # Those of each example's sequences.
    loads: list[Load]  # Those of each rank.


def estimate_compute(run: Run, examples: int, fed_tokens: int) -> Compute:
    """Examine the steps of an epoch of so many examples and tokens. In a long one, the first steps stand for all."""
    rank_batch_size = max(1, run.schedule.batch_size // run.data_ranks)
    budget = min(run.microbatch_size or rank_batch_size, rank_batch_size) * run.config.dataset.max_seq_len
    is_padded_source = _sources_that_stock_pads(run)
    mean_work = slowest_work = 0.0
    totals = Counter[str]()
    for step, is_full in _first_steps(run):
        totals.update(examples=len(step.records), fed=int(step.records["length"].sum()))
        totals.update(sequences=sum(map(len, step.lengths)), sequence_tokens=sum(map(sum, step.lengths)))
        # A stock loader gives a row one padded sequence, however many pieces it has here.
        stock_rows = np.flatnonzero(is_padded_source[step.sources] & (step.records["start"] == 0))
        totals.update(_padding([step.lengths[row] for row in stock_rows], rank_batch_size, run))
        # The model shares the prefixes of documents too, but the loader does not split a batch by them.
        as_split = step.loads if run.config.shares_prefixes else [load._replace(forest=None) for load in step.loads]
        count = max(load.microbatches_needed(budget, is_shared=True) for load in as_split)
        splits = [load.split(budget, count, is_shared=True) for load in as_split]
        rank_tokens = [load.computed_tokens(split) for load, split in zip(step.loads, splits, strict=True)]
        if run.config.is_padded:
            totals["computed"] += sum(len(load.lengths) * max(load.lengths, default=0) for load in step.loads)
        else:
            totals["computed"] += sum(rank_tokens)
        # Sharing lightens a rank in proportion to the tokens that it saves.
        work = [
            run.cost(np.array(load.lengths)).sum() * tokens / max(sum(load.lengths), 1)
            for load, tokens in zip(step.loads, rank_tokens, strict=True)
        ]
        if is_full or not slowest_work:
            mean_work, slowest_work = mean_work + sum(work) / len(work), slowest_work + max(work)
    scale = fed_tokens / max(totals["fed"], 1)
    return Compute(
        float(mean_work / slowest_work) if slowest_work else 1.0,
        round(examples * totals["sequences"] / max(totals["examples"], 1)),
        *(round(totals[name] * scale) for name in ("sequence_tokens", "computed", "to_limit", "to_longest")),
    )


def computed_if_grouped(run: Run, examples: int, fed_tokens: int) -> int | None:
    """Count the tokens that would be computed with `group_by_prefix: true`, where that is not set and could be."""
    config = run.config
    may_group = run.dataset.is_tokenised and config.shares_prefixes and not config.dataset.group_by_prefix
    if not may_group or len(run.dataset) > _MOST_EXAMPLES_GROUPED:
        return None
    grouped = dataclasses.replace(config, dataset=config.dataset.model_copy(update={"group_by_prefix": True}))
    schedule = open_schedule(grouped, run.tokenizer.original, run.schedule.batch_size)
    return estimate_compute(dataclasses.replace(run, config=grouped, schedule=schedule), examples, fed_tokens).computed


def _padding(rows: Sequence[list[int]], batch_size: int, run: Run) -> dict[str, int]:
    padding = {"to_limit": 0, "to_longest": 0}
    for first in range(0, len(rows), batch_size):
        lengths = [length for row in rows[first : first + batch_size] for length in row]
        padding["to_limit"] += sum(max(0, run.config.padded_row_tokens - length) for length in lengths)
        padding["to_longest"] += len(lengths) * max(lengths) - sum(lengths)
    return padding


def _sources_that_stock_pads(run: Run) -> np.ndarray:
    """Tell for each source whether a stock loader would pad its rows. It takes concatenated tokens as they are."""
    keys = {source.keys.name: source.dataset for source in run.config.sources}
    flags = []
    for name, inputs in zip(run.dataset.names, run.dataset.inputs, strict=True):
        own = keys.get(name, run.config.dataset)
        flags.append(not isinstance(own, TextConfig) or not _holds_tokens(inputs[0], own.text_field))
    return np.array(flags)


def _holds_tokens(given: Input, text_field: str) -> bool:
    if isinstance(given, TokenArray):
        return True
    if isinstance(given, MdsFolder):
        columns = set(given.shards[0].get("column_names", ()))
    else:
        rows = (fields for block in given.blocks() for _, fields in block.rows() if not isinstance(fields, BadRow))
        columns = set(next(rows, ()))
    return text_field not in columns and bool(columns & {"tokens", "input_ids"})


def _first_steps(run: Run) -> Iterator[tuple[_Step, bool]]:
    """Yield the first steps of the present epoch that hold anything, and whether each is full."""
    dataset, config = run.dataset, run.config
    assignment = assignment_for(config, run.schedule, run.data_ranks, run.cost)
    reads_rows = not run.is_remote
    may_share = bool(config.keys.share_prefixes) and not config.is_padded
    most_indices = _MOST_INDICES_EXAMINED
    if reads_rows and not dataset.is_tokenised:
        most_indices = ROWS_SAMPLED if run.samples else _MOST_ROWS_TOKENISED
    for position, picks in _first_picks(run, most_indices):
        if reads_rows:
            listed_sources, reading = dataset.read(picks.indices)
            sources, records, per_index = np.array(listed_sources), reading.records, reading.per_index
        else:
            sources, records, per_index = dataset.records(picks.indices)
        if not len(records):
            continue
        by_rank = sequences_by_rank(np.repeat(assignment.ranks_of(position, picks), per_index), run.data_ranks)
        if reads_rows:
            lengths = [[len(sequence.tokens) for sequence in example.sequences()] for example in reading.examples]
            batches = [[reading.examples[index] for index in own] for own in by_rank]
            loads = [load_of_examples(batch, dataset.keeps_groups_whole, finds_prefixes=may_share) for batch in batches]
        else:
            lengths = records["length"][:, None].tolist()
            loads = [Load(records["length"][own].tolist(), []) for own in by_rank]
        is_full = len(np.unique(picks.places)) == run.timeline.stage_at(position).batch_size
        yield _Step(sources, records, lengths, loads), is_full


def _first_picks(run: Run, most_indices: int) -> Iterator[tuple[Position, Picks]]:
    epoch, examined = run.present_epoch, 0
    for window in run.schedule.windows.starting_at(Position(epoch, 0)):
        for step in window.steps:
            if step >= _MOST_STEPS_EXAMINED or examined >= most_indices:
                return
            picks = window.picks(step)
            examined += len(picks.indices)
            if len(picks.indices):
                yield Position(epoch, step), picks
