"""A run as the reports see it: its schedule, and how many steps, samples and tokens its duration comes to."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from padless.batching.cost import DEFAULT_COST, Cost
from padless.batching.schedule import Schedule
from padless.batching.timeline import Position, Timeline
from padless.config.loader import LoaderConfig
from padless.config.times import Time, parse_duration
from padless.data.concat import ConcatDataset
from padless.data.examples.tokenizer import Tokenizer
from padless.reports.samples import Sample, estimated_step_sizes
from padless.util.errors import PadlessError

_MOST_EPOCHS_COUNTED = 200  # In the last stage, where epochs differ. Their mean stands for any more.
_COLUMN_OF_UNIT = {"ba": 0, "sp": 1, "tok": 2}


class Totals(NamedTuple):
    """The size of a run, as Composer counts it. Samples and tokens are None while lengths are not known."""

    steps: int
    samples: int | None
    tokens: int | None
    is_estimate: bool = False


@dataclass(frozen=True)
class Run:
    """One loader of a training YAML, with what the rest of the YAML says of its length and its ranks."""

    config: LoaderConfig
    tokenizer: Tokenizer
    schedule: Schedule
    duration: str | int = "1ep"
    data_ranks: int = 1
    microbatch_size: int | None = None
    is_as_trained: bool = False  # Whether a checkpoint or an order file vouches for its order.
    cost: Cost = DEFAULT_COST
    samples: Sequence[Sample] = ()  # Those of each source, if the lengths are to be estimated.

    @property
    def is_remote(self) -> bool:
        """Whether its rows must be downloaded to be read."""
        keys = self.config.dataset
        return keys.is_streamed and any(stream.remote for stream in keys.stream_keys().values())

    @property
    def dataset(self) -> ConcatDataset:
        return self.schedule.dataset

    @property
    def timeline(self) -> Timeline:
        return self.schedule.timeline

    @property
    def present_epoch(self) -> int:
        """The first epoch that is whole with the present settings, and not wholly skipped."""
        timeline, epoch = self.timeline, 0
        resumed_at = timeline.normalised(self.schedule.resumed_at)
        if any(Position() < stage.start <= resumed_at for stage in timeline.stages):
            epoch = resumed_at.epoch + (resumed_at.step > 0)
        while sum(position.epoch == epoch for position in timeline.skipped) == timeline.steps_in(epoch):
            epoch += 1
        return epoch

    def steps(self) -> int:
        """Count the run's steps."""
        amount, unit = self._goal()
        return int(amount) if unit == "ba" else self.totals().steps

    def totals(self) -> Totals:
        """Count the run's steps, samples and tokens."""
        amount, unit = self._goal()
        column, goal = _COLUMN_OF_UNIT[unit], int(amount)
        can_estimate = self.samples and self._counts_real_tokens
        if unit == "ba" and self.dataset.known_stores() is None and not can_estimate:
            return Totals(goal, None, None)
        reached, whole_epoch = np.zeros(3, np.int64), self._whole_epoch()
        if whole_epoch is not None:
            reached += whole_epoch * (goal // whole_epoch[column])
        first_epoch = self.timeline.position(int(reached[0])).epoch
        steady_epoch = max(first_epoch, self.timeline.stages[-1].start.epoch) + 1
        before_steady = reached
        for epoch in itertools.count(first_epoch):
            if reached[column] >= goal:
                break
            if epoch == steady_epoch:
                before_steady = reached
            if epoch == steady_epoch + _MOST_EPOCHS_COUNTED:
                mean_step = (reached - before_steady) / (reached - before_steady)[0]
                estimate = reached + mean_step * math.ceil((goal - reached[column]) / mean_step[column])
                steps, samples, tokens = estimate.round().astype(np.int64).tolist()
                return Totals(steps, samples, tokens, is_estimate=True)
            reached = self._count_on(epoch, reached, column, goal)
        return Totals(*reached.tolist())

    def _goal(self) -> Time:
        """Return the duration in ba, sp or tok."""
        time = parse_duration(self.duration)
        if time is None:
            raise PadlessError(f"Steps cannot be counted for `max_duration: {self.duration}`. Use ep, ba, sp or tok.")
        return Time(self.timeline.steps_before(Position(int(time.amount), 0)), "ba") if time.unit == "ep" else time

    def _count_on(self, epoch: int, reached: np.ndarray, column: int, goal: int) -> np.ndarray:
        """Add an epoch to the totals. Like Composer, stop after the step that reaches the goal."""
        for sizes in self._step_sizes(epoch):
            running = reached + np.cumsum(sizes, axis=0)
            reached = running[min(int(np.searchsorted(running[:, column], goal)), len(running) - 1)]
            if reached[column] >= goal:
                break
        return reached

    def _whole_epoch(self) -> np.ndarray | None:
        """Return the steps, samples and tokens of an epoch, where all epochs have the same."""
        passes = self.schedule.whole_passes()
        if not passes or not self._counts_real_tokens or self.samples:
            return None
        sizes = [(len(store), store.fed_tokens) for store in self.schedule.present_dataset.stores()]
        return np.array([self.timeline.steps_in(0), *np.dot(passes, sizes)])

    @property
    def _counts_real_tokens(self) -> bool:
        keys = self.config.keys
        return keys.token_counter == "non_padding" or (keys.token_counter, keys.collator) == ("all", "padding_free")

    def _step_sizes(self, epoch: int) -> Iterator[np.ndarray]:
        """Yield a row of 1, samples and tokens for each step of an epoch, a few steps at a time."""
        if not self._counts_real_tokens:
            yield from self._sizes_of_batches(epoch)
            return
        if self.samples:
            yield from estimated_step_sizes(self.schedule, self.samples, epoch)
            return
        for window in self.schedule.windows.starting_at(Position(epoch, 0)):
            examples, tokens = window.sizes(self.dataset)
            yield np.stack([np.ones_like(tokens), examples, tokens], axis=1)

    def _sizes_of_batches(self, epoch: int) -> Iterator[np.ndarray]:
        # These import torch, which the other reports do without.
        from padless.batching.assignment import assignment_for
        from padless.batching.collators import collator_factory
        from padless.batching.counters import count_samples, token_counter
        from padless.batching.rank_batches import make_batch

        collator = collator_factory(self.config.keys.collator)(self.config.collator, self.tokenizer.original)
        count_tokens = token_counter(self.config.keys.token_counter)
        assignment = assignment_for(self.config, self.schedule, self.data_ranks, self.cost)
        for step in range(self.timeline.steps_in(epoch)):
            parts = [assignment.read(Position(epoch, step), rank) for rank in range(self.data_ranks)]
            batches = [make_batch(part.examples, part.sources, collator, epoch) for part in parts]
            tokens = sum(count_tokens(batch)["total"] for batch in batches)
            yield np.array([[1, sum(map(count_samples, batches)), tokens]])
