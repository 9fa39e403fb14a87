"""Converting between steps and tokens, in the last stage of a run."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from padless.batching.timeline import Position, Timeline
from padless.batching.windows import Windows
from padless.order.mixed import MixedOrder

# Up to here a run's tokens are counted. Beyond, their mean is within about 0.3%, and takes no time.
_MOST_COUNTED_EXAMPLES, _MOST_COUNTED_EPOCHS = 1 << 17, 100


class TokenClock:
    """Counts tokens where that is quick and the stage's data is all there, and otherwise goes by their mean."""

    def __init__(self, timeline: Timeline, order: MixedOrder) -> None:
        self._timeline, self._order, self._stage = timeline, order, timeline.stages[-1]
        self._steps_before_stage = timeline.steps_before(self._stage.start)
        places_per_step = order.mixtures[-1].size / timeline.steps_in(self._stage.start.epoch + 1)
        self._places_per_step = min(self._stage.batch_size, places_per_step)
        self._tokens_per_step = order.tokens_per_place() * self._places_per_step

    def tokens_before(self, position: Position, *, may_count: bool) -> int:
        """Return the tokens that the run is fed before this step."""
        steps = self._timeline.steps_before(position)
        steps_in_stage = steps - self._steps_before_stage
        if may_count and self._can_count(steps):
            return next(itertools.islice(self._running_tokens(), steps_in_stage, None))
        return self._stage.tokens + round(steps_in_stage * self._tokens_per_step)

    def steps_until(self, tokens: int) -> int:
        """Return the steps after which the run has had so many tokens: an estimate, if that was before the stage."""
        estimate = self._steps_before_stage + math.ceil((tokens - self._stage.tokens) / self._tokens_per_step)
        if tokens <= self._stage.tokens or not self._can_count(estimate):
            return estimate
        running = enumerate(self._running_tokens(), self._steps_before_stage)
        return next(steps for steps, reached in running if reached >= tokens)

    def _can_count(self, steps: int) -> bool:
        examples_per_step = self._order.indices_per_place() * self._places_per_step
        shares, missing = self._order.mixtures[-1].shares, self._order.missing_sources
        return (
            self._order.pool.knows_lengths
            and steps * examples_per_step <= _MOST_COUNTED_EXAMPLES
            and self._timeline.position(steps).epoch <= _MOST_COUNTED_EPOCHS
            and not any(share.passes for source, share in enumerate(shares) if source in missing)
        )

    def _running_tokens(self) -> Iterator[int]:
        """Yield the run's tokens as the stage begins, and after each of its steps."""
        position, tokens, windows = self._stage.start, self._stage.tokens, Windows(self._timeline, self._order)
        yield tokens
        while True:
            for window in windows.starting_at(position):
                running = tokens + np.cumsum(window.sizes(self._order.dataset)[1])
                yield from running.tolist()
                tokens = int(running[-1])
            position = Position(position.epoch + 1, 0)
