"""A run as a number of steps, from its data and its duration."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from padless.feeds.feed import Feed
from padless.store.catalogue import Catalogue
from padless.util.errors import PadlessError
from padless.util.ranges import bounds_of


class Totals(NamedTuple):
    """As Composer counts them."""

    steps: int
    samples: int | None
    tokens: int | None


@dataclass(frozen=True)
class Run:
    feed: Feed
    duration: str | int = "1ep"
    data_ranks: int = 1
    microbatch_size: int | None = None
    subset_steps: int = -1

    @property
    def steps_per_epoch(self) -> int:
        return min(self.subset_steps, self.feed.steps_per_epoch) if self.subset_steps > 0 else self.feed.steps_per_epoch

    def _amount_and_unit(self) -> tuple[int, str]:
        found = re.fullmatch(
            r"(\d[\d_]*(?:\.\d*)?(?:e\+?\d+)?)(ep|ba|sp|tok|)", str(self.duration).strip(), re.IGNORECASE
        )
        if not found:
            raise PadlessError(f"Steps cannot be counted for `max_duration: {self.duration}`. Use ep, ba, sp or tok.")
        return int(float(found[1])), found[2].lower() or "ep"

    def steps(self) -> int:
        amount, unit = self._amount_and_unit()
        return {"ep": amount * self.steps_per_epoch, "ba": amount}.get(unit) or self.totals().steps

    def totals(self) -> Totals:
        amount, unit = self._amount_and_unit()
        column = {"sp": 1, "tok": 2}.get(unit, 0)
        goal = amount * self.steps_per_epoch if unit == "ep" else amount
        if column == 0 and self.feed.known_stores() is None:
            return Totals(goal, None, None)
        reached, whole_epoch = np.zeros(3, np.int64), self._whole_epoch()
        if whole_epoch is not None:
            reached += whole_epoch * (goal // whole_epoch[column])
        for epoch in itertools.count(int(reached[0]) // self.steps_per_epoch):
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
        if not feed.whole_passes or self.steps_per_epoch < feed.steps_per_epoch or not self._counts_real_tokens:
            return None
        sizes = [(len(store), store.ledger["trained"] + store.ledger["context"]) for store in feed.prepare()]
        return np.array([self.steps_per_epoch, *np.dot(feed.whole_passes, sizes)])

    @property
    def _counts_real_tokens(self) -> bool:
        keys = self.feed.config.keys
        return keys.token_counter == "non_padding" or (keys.token_counter, keys.collator) == ("all", "padding_free")

    def _counts(self, epoch: int) -> Iterator[np.ndarray]:
        """The steps, samples and tokens of each step, a few steps at a time."""
        if not self._counts_real_tokens:
            yield from self._counts_of_batches(epoch)
            return
        catalogue = Catalogue(self.feed.prepare())
        for window in self.feed.windows(epoch):
            if window.first_step >= self.steps_per_epoch:
                return
            bounds = window.bounds[: self.steps_per_epoch - window.first_step + 1]
            tokens = np.diff(bounds_of(catalogue.lengths(window.sequences))[bounds])
            yield np.stack([np.ones_like(tokens), np.diff(bounds), tokens], axis=1)

    def _counts_of_batches(self, epoch: int) -> Iterator[np.ndarray]:
        from padless.batches.collators import collator_factory
        from padless.batches.counters import count_samples, token_counter
        from padless.loader.batches import make_batch

        feed, keys = self.feed, self.feed.config.keys
        collator, count = (
            collator_factory(keys.collator)(feed.config.collator, feed.tokenizer.original),
            token_counter(keys.token_counter),
        )
        for step in range(self.steps_per_epoch):
            batches = [
                make_batch(feed.for_rank(epoch, step, rank, self.data_ranks), collator, epoch)
                for rank in range(self.data_ranks)
            ]
            yield np.array([[1, sum(map(count_samples, batches)), sum(count(each)["total"] for each in batches)]])
