"""The indices of every step. They are worked out for a window of steps at a time, which is faster than one by one."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from padless.batching.timeline import Position, StepRange, Timeline
from padless.data.concat import ConcatDataset
from padless.order.order import Order, Picks
from padless.util.ranges import bounds_of

_INDICES_IN_A_WINDOW = 1 << 14


class Window(NamedTuple):
    """Consecutive steps of an epoch."""

    first_step: int
    bounds: np.ndarray  # Where each step begins in the two arrays below.
    indices: np.ndarray
    places: np.ndarray

    @property
    def steps(self) -> range:
        return range(self.first_step, self.first_step + len(self.bounds) - 1)

    def picks(self, step: int) -> Picks:
        """Return what one of its steps holds."""
        span = slice(self.bounds[step - self.first_step], self.bounds[step - self.first_step + 1])
        return Picks(self.indices[span], self.places[span])

    def sizes(self, dataset: ConcatDataset) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of examples and of tokens in each step, from the dataset's lengths."""
        _, records, per_index = dataset.records(self.indices)
        example_bounds = bounds_of(per_index)[self.bounds]
        return np.diff(example_bounds), np.diff(bounds_of(records["length"])[example_bounds])


class Windows:
    """Reads an order along a timeline. A skipped step holds nothing."""

    def __init__(self, timeline: Timeline, order: Order) -> None:
        self._timeline, self._order = timeline, order
        self._most_places = int(_INDICES_IN_A_WINDOW / max(order.indices_per_place(), 1))
        self._last: tuple[int, Window] | None = None

    def picks(self, position: Position) -> Picks:
        """Return what a step holds."""
        epoch, step = position
        if self._last is None or self._last[0] != epoch or step not in self._last[1].steps:
            self._last = epoch, self._window(epoch, self._timeline.step_range(position, self._most_places))
        return self._last[1].picks(step)

    def starting_at(self, first: Position) -> Iterator[Window]:
        """Yield windows from this step to the end of its epoch."""
        for steps in self._timeline.step_ranges(first, self._most_places):
            yield self._window(first.epoch, steps)

    def _window(self, epoch: int, steps: StepRange) -> Window:
        indices, places = self._order.at(epoch, steps.places)
        return Window(steps.first_step, np.searchsorted(places, steps.edges), indices, places)
