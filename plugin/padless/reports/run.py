"""A run as a number of steps, from its data and its duration."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from padless.batching.timeline import Position
from padless.config.times import Time, parse_duration
from padless.feeds.feed import Feed
from padless.util.errors import PadlessError
from padless.util.ranges import bounds_of

_MOST_EPOCHS_COUNTED = 200  # In the last stage, where they differ. Their mean stands for any more.


class Totals(NamedTuple):
    """As Composer counts them."""

    steps: int
    samples: int | None
    tokens: int | None
    is_estimate: bool = False


@dataclass(frozen=True)
class Run:
    feed: Feed
    duration: str | int = "1ep"
    data_ranks: int = 1
    microbatch_size: int | None = None
    is_as_trained: bool = False  # Whether a checkpoint or an order file vouches for its order.

    @property
    def present_epoch(self) -> int:
        """The first that is whole with the present settings, and not wholly skipped."""
        epoch, step = self.feed.timeline.normalised(self.feed.course.resumed_at)
        has_changed = any(Position() < each.start <= (epoch, step) for each in self.feed.timeline.stages)
        epoch, skipped = epoch + (step > 0) if has_changed else 0, self.feed.timeline.skipped
        while sum(each.epoch == epoch for each in skipped) == self.feed.timeline.steps_in(epoch):
            epoch += 1
        return epoch

    def _goal(self) -> Time:
        """In ba, sp or tok."""
        if not (time := parse_duration(self.duration)):
            raise PadlessError(f"Steps cannot be counted for `max_duration: {self.duration}`. Use ep, ba, sp or tok.")
        return Time(self.feed.timeline.steps_before(Position(int(time.amount), 0)), "ba") if time.unit == "ep" else time

    def steps(self) -> int:
        amount, unit = self._goal()
        return int(amount) if unit == "ba" else self.totals().steps

    def totals(self) -> Totals:
        (amount, unit), timeline = self._goal(), self.feed.timeline
        column, goal = {"sp": 1, "tok": 2}.get(unit, 0), int(amount)
        if column == 0 and self.feed.known_stores() is None:
            return Totals(goal, None, None)
        reached, whole_epoch = np.zeros(3, np.int64), self._whole_epoch()
        if whole_epoch is not None:
            reached += whole_epoch * (goal // whole_epoch[column])
        first = timeline.position(int(reached[0])).epoch
        steady, at_steady = max(first, timeline.stages[-1].start.epoch) + 1, reached
        for epoch in itertools.count(first):
            at_steady = reached if epoch == steady else at_steady
            if epoch == steady + _MOST_EPOCHS_COUNTED:
                mean = (reached - at_steady) / (reached - at_steady)[0]
                estimate = reached + mean * math.ceil((goal - reached[column]) / mean[column])
                return Totals(*estimate.round().astype(np.int64).tolist(), is_estimate=True)  # type: ignore[misc]
            for counts in self._counts(epoch) if reached[column] < goal else ():
                running = reached + np.cumsum(counts, axis=0)
                # Composer stops after the step that reaches the goal.
                reached = running[min(np.searchsorted(running[:, column], goal), len(running) - 1)]
                if reached[column] >= goal:
                    break
            if reached[column] >= goal:
                break
        return Totals(*reached.tolist())

    def _whole_epoch(self) -> np.ndarray | None:
        """The steps, samples and tokens of an epoch, where all epochs have the same."""
        feed = self.feed
        if not feed.whole_passes or not self._counts_real_tokens:
            return None
        sizes = [(len(store), store.fed_tokens) for store in feed.prepare()]
        return np.array([feed.timeline.steps_in(0), *np.dot(feed.whole_passes, sizes)])

    @property
    def _counts_real_tokens(self) -> bool:
        keys = self.feed.config.keys
        return keys.token_counter == "non_padding" or (keys.token_counter, keys.collator) == ("all", "padding_free")

    def _counts(self, epoch: int) -> Iterator[np.ndarray]:
        """The steps, samples and tokens of each step, a few steps at a time."""
        if not self._counts_real_tokens:
            yield from self._counts_of_batches(epoch)
            return
        catalogue = self.feed.catalogue()
        for window in self.feed.windows(epoch):
            tokens = np.diff(bounds_of(catalogue.lengths(window.sequences))[window.bounds])
            yield np.stack([np.ones_like(tokens), np.diff(window.bounds), tokens], axis=1)

    def _counts_of_batches(self, epoch: int) -> Iterator[np.ndarray]:
        from padless.batching.collators import collator_factory
        from padless.batching.counters import count_samples, token_counter
        from padless.batching.loader import make_batch

        feed, keys = self.feed, self.feed.config.keys
        collator, count = (
            collator_factory(keys.collator)(feed.config.collator, feed.tokenizer.original),
            token_counter(keys.token_counter),
        )
        for step in range(feed.timeline.steps_in(epoch)):
            batches = [
                make_batch(*feed.for_rank(epoch, step, rank, self.data_ranks)[:2], collator, epoch)
                for rank in range(self.data_ranks)
            ]
            yield np.array([[1, sum(map(count_samples, batches)), sum(count(each)["total"] for each in batches)]])
