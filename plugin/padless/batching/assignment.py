"""Which rank gets which examples of a step. This never changes what the step holds."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections import Counter
from typing import NamedTuple

import numpy as np

from padless.batching.cost import DEFAULT_COST, Cost
from padless.batching.metadata import StepCounts
from padless.batching.prefixes import Forest, find_prefixes_in
from padless.batching.ranks import assign_ranks, sequences_by_rank
from padless.batching.schedule import Schedule
from padless.batching.splitting import Load, load_of, loads_by_rank
from padless.batching.timeline import Position
from padless.config.loader import LoaderConfig
from padless.data.examples.encoded import Example
from padless.order.order import Picks
from padless.util.errors import PadlessError, counted, warn_once
from padless.util.ranges import expand

_MOST_RANKS_WITH_TREES = 16  # For more, working out every rank's microbatches takes longer than asking.
_BATCHES_DOWNLOADED_AHEAD = 8


class RankPart(NamedTuple):
    """One rank's part of a step. `BatchMetadata` describes the fields that it takes from here."""

    examples: list[Example]
    sources: list[int]
    origins: np.ndarray | None = None
    counts: Counter[str] | None = None
    rank_loads: list[Load] | None = None
    step: StepCounts | None = None


class Assignment(ABC):
    """A way to share out steps among ranks. Ranks that are simulated in one process cannot ask each other."""

    def __init__(
        self, config: LoaderConfig, schedule: Schedule, world_size: int, cost: Cost, *, can_ask_ranks: bool
    ) -> None:
        self._config, self._schedule, self.cost = config, schedule, cost
        self._world_size, self._can_ask_ranks = world_size, can_ask_ranks

    def read(self, position: Position, rank: int) -> RankPart:
        """Read a rank's part of a step."""
        timeline = self._schedule.timeline
        if not self._schedule.is_left_out(position):
            return self._read(position, rank)
        counts = Counter[str]()
        if rank == 0 and position in timeline.skipped:
            counts = count_skipped(self._schedule, position)
            lost = f"{counted(counts['skipped_sequences'], 'sequence')} of {counts['skipped_tokens']:,} tokens"
            warn_once(f"Step {timeline.steps_before(position) + 1} is skipped, which leaves out {lost}.")
        return RankPart([], [], counts=counts, rank_loads=[], step=StepCounts())

    @abstractmethod
    def ranks_of(self, position: Position, picks: Picks) -> np.ndarray:
        """Return the rank of each index that a step holds."""

    @abstractmethod
    def _read(self, position: Position, rank: int) -> RankPart: ...

    def _read_indices(self, indices: np.ndarray) -> RankPart:
        sources, reading = self._schedule.dataset.read(indices)
        counts = reading.row_log.counts if reading.row_log else None
        return RankPart(reading.examples, sources, reading.records, counts)


class ByCost(Assignment):
    """For data that is tokenised ahead. Ranks get equal work, and examples with a common prefix stay together."""

    def ranks_of(self, position: Position, picks: Picks) -> np.ndarray:
        sources, records, _ = self._schedule.dataset.records(picks.indices)
        return self._assign(position, picks.places, sources, records)[0]

    @functools.cached_property
    def _has_groups(self) -> bool:
        """Whether any example has several sequences."""
        return any(store.counts["forks"] for store in self._schedule.dataset.stores())

    def _read(self, position: Position, rank: int) -> RankPart:
        indices, places = self._schedule.windows.picks(position)
        if self._world_size == 1:
            return self._read_indices(indices)
        if not len(indices):
            return RankPart([], [], rank_loads=[], step=StepCounts())
        sources, records, _ = self._schedule.dataset.records(indices)
        ranks, forest = self._assign(position, places, sources, records)
        part = self._read_indices(indices[ranks == rank])
        lengths = records["length"].astype(np.int64)
        # A masked language model picks its targets later, from any of the tokens.
        targets = lengths if self._config.collator.mlm_probability else records["trained"].astype(np.int64)
        step = StepCounts(int(targets.sum()), len(indices), len(indices))
        would_rather_ask = self._can_ask_ranks and self._world_size > _MOST_RANKS_WITH_TREES
        if not self._has_groups:
            if would_rather_ask and forest is not None:
                return part._replace(step=step)
            return part._replace(step=step, rank_loads=loads_by_rank(lengths, targets, forest, ranks, self._world_size))
        if would_rather_ask:
            return part
        readings = (self._schedule.dataset.read(indices[own])[1] for own in sequences_by_rank(ranks, self._world_size))
        is_whole, shares = self._schedule.dataset.keeps_groups_whole, self._config.shares_prefixes
        loads = [load_of_examples(reading.examples, is_whole, finds_prefixes=shares) for reading in readings]
        sequences = sum(sum(load.group_sizes) if load.group_sizes else len(load.lengths) for load in loads)
        return part._replace(step=step._replace(sequences=sequences), rank_loads=loads)

    def _assign(
        self, position: Position, places: np.ndarray, sources: np.ndarray, records: np.ndarray
    ) -> tuple[np.ndarray, Forest | None]:
        """Return the rank of each example, and their common prefixes if they have any."""
        config, lengths, forest = self._config, records["length"].astype(np.int64), None
        if config.shares_prefixes and self._world_size > 1:
            # A group stands here as its tokens in depth-first order, which begin as its first sequence does.
            forest = find_prefixes_in(*self._schedule.dataset.tokens(sources, records), lengths)
            forest = forest if forest.common.any() else None
        places_per_rank = -(-self._schedule.timeline.stage_at(position).batch_size // self._world_size)
        ranks = assign_ranks(
            lengths,
            places,
            self._world_size,
            packs_per_rank=places_per_rank if config.dataset.packing or config.is_padded else None,
            tokens_per_rank=places_per_rank * config.dataset.max_seq_len,
            forest=forest,
            cost=self.cost,
        )
        return ranks, forest


class ByShard(Assignment):
    """For data that a rank must fetch and tokenise. Neighbouring ranks get neighbouring rows, so they share shards."""

    def ranks_of(self, position: Position, picks: Picks) -> np.ndarray:
        places_by_rank = self._places_by_rank(position)
        ranks = expand(np.array([len(places) for places in places_by_rank]))[0]
        rank_of_place = ranks[np.argsort(np.concatenate(places_by_rank))]
        return rank_of_place[picks.places - self._schedule.timeline.first_place(position)]

    def _read(self, position: Position, rank: int) -> RankPart:
        part = self._read_indices(self._schedule.order.at(position.epoch, self._places_of(position, rank)).indices)
        self._schedule.dataset.prefetch(functools.partial(self._upcoming_indices, position, rank))
        return part

    def _places_by_rank(self, position: Position) -> list[np.ndarray]:
        places = self._schedule.timeline.places(position)
        neighbourhoods = self._schedule.order.neighbourhoods(position.epoch, places)
        return np.array_split(places[np.argsort(neighbourhoods, kind="stable")], self._world_size)

    def _places_of(self, position: Position, rank: int) -> np.ndarray:
        return np.sort(self._places_by_rank(position)[rank])

    def _upcoming_indices(self, position: Position, rank: int) -> np.ndarray:
        rank_batch_size = max(1, self._schedule.batch_size // self._world_size)
        rows_ahead = self._config.dataset.predownload or _BATCHES_DOWNLOADED_AHEAD * rank_batch_size
        epoch, step = position
        end = min(step + 1 + rows_ahead // rank_batch_size, self._schedule.timeline.steps_in(epoch))
        places = [self._places_of(Position(epoch, later), rank) for later in range(step + 1, end)]
        return self._schedule.order.at(epoch, np.concatenate([np.empty(0, np.int64), *places])).indices


def assignment_for(
    config: LoaderConfig, schedule: Schedule, world_size: int, cost: Cost = DEFAULT_COST, *, can_ask_ranks: bool = False
) -> Assignment:
    """Return the assignment that suits the data. All ranks must have the same `cost`."""
    kind = ByCost if schedule.dataset.is_tokenised else ByShard
    return kind(config, schedule, world_size, cost, can_ask_ranks=can_ask_ranks)


def load_of_examples(examples: list[Example], keeps_groups_whole: bool, *, finds_prefixes: bool) -> Load:
    """Measure some examples as a rank's batch."""
    groups = [example.sequences() for example in examples]
    sequences = [sequence for group in groups for sequence in group]
    return load_of(
        [sequence.tokens for sequence in sequences],
        [int(sequence.trained().sum()) for sequence in sequences],
        [len(group) for group in groups] if keeps_groups_whole else None,
        finds_prefixes=finds_prefixes,
    )


def count_skipped(schedule: Schedule, position: Position) -> Counter[str]:
    """Count the examples and the tokens that a skipped step leaves out."""
    dataset = schedule.dataset
    indices = schedule.order.at(position.epoch, schedule.timeline.places(position)).indices
    lengths = dataset.records(indices)[1]["length"].tolist() if dataset.is_tokenised else []
    for index in () if dataset.is_tokenised else indices:
        with contextlib.suppress(PadlessError):  # A row that cannot be read may be why the step is skipped.
            lengths += dataset.read(index[None])[1].records["length"].tolist()
    return Counter(skipped_sequences=len(lengths), skipped_tokens=sum(lengths))
