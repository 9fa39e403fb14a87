"""Between steps and tokens, in the last stage of a history."""

import itertools
import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from padless.batching.history import History
from padless.batching.timeline import Position
from padless.batching.windows import Plan
from padless.data.store.catalogue import Catalogue
from padless.util.ranges import bounds_of

# Up to here a run's tokens are counted. Beyond, their mean is within about 0.3%, and takes no time.
_MOST_COUNTED_SEQUENCES, _MOST_COUNTED_EPOCHS = 1 << 17, 100

Amount = Literal["sequences", "tokens"]


def mean_of_a_place(history: History, what: Amount) -> float:
    blend = history.blends[-1]
    amounts = [getattr(each, what) for each in history.sources[: len(blend.shares)]]
    if blend.is_joint:
        return float(np.dot(amounts, [each.passes for each in blend.shares]) / blend.size)
    means = [amount / max(each.places, 1) for amount, each in zip(amounts, blend.shares, strict=True)]
    return float(np.average(means, weights=[each.rate for each in blend.shares]))


class TokenClock:
    """There is no `catalogue` where some of the stage's data is gone."""

    def __init__(self, history: History, plan: Plan, catalogue: Catalogue | None) -> None:
        self._history, self._plan, self._catalogue = history, plan, catalogue
        self._stage, self._timeline = history.stages[-1], plan.timeline
        self._first = self._timeline.steps_before(self._stage.start)

    def tokens_before(self, position: Position, *, is_counted: bool) -> int:
        steps = self._timeline.steps_before(position)
        if is_counted and self._can_count(steps):
            return next(itertools.islice(self._running_tokens(), steps - self._first, None))
        return self._stage.tokens + round((steps - self._first) * self._mean_of_a_step("tokens"))

    def steps_until(self, tokens: int) -> int:
        """The steps after which the run has had so many. It is an estimate where that was before the stage."""
        steps = self._first + math.ceil((tokens - self._stage.tokens) / self._mean_of_a_step("tokens"))
        if tokens > self._stage.tokens and self._can_count(steps):
            return self._first + next(own for own, running in enumerate(self._running_tokens()) if running >= tokens)
        return steps

    def _mean_of_a_step(self, what: Amount) -> float:
        places = self._history.blends[-1].size / self._timeline.steps_in(self._stage.start.epoch + 1)
        return mean_of_a_place(self._history, what) * min(self._stage.batch_size, places)

    def _can_count(self, steps: int) -> bool:
        is_short = steps * self._mean_of_a_step("sequences") <= _MOST_COUNTED_SEQUENCES
        return self._catalogue is not None and is_short and self._timeline.position(steps).epoch <= _MOST_COUNTED_EPOCHS

    def _running_tokens(self) -> Iterator[int]:
        """The run's tokens as the stage begins, and after each of its steps."""
        assert self._catalogue is not None
        (epoch, step), tokens = self._stage.start, self._stage.tokens
        yield tokens
        while True:
            for window in self._plan.windows(epoch, step):
                running = tokens + bounds_of(self._catalogue.lengths(window.sequences))[window.bounds[1:]]
                yield from running.tolist()
                tokens = int(running[-1])
            epoch, step = epoch + 1, 0
