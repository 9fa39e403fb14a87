"""The plan: the sequences of every step, worked out for some steps at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from padless.batching.timeline import Position, Stage, Stretch, Timeline
from padless.util.ranges import find_in_runs

_WINDOW_SEQUENCES = 1 << 14

# From a stage, some places and an epoch: the sequences there, and for each the index of its own place.
Members = Callable[[Stage, np.ndarray, int], tuple[np.ndarray, np.ndarray]]


class Window(NamedTuple):
    """Consecutive steps, computed together."""

    first_step: int
    bounds: np.ndarray  # Where each step begins in the two arrays below.
    sequences: np.ndarray
    packs: np.ndarray  # The place of each sequence's pack in the epoch. Without packing, a pack is one sequence.

    def search(self, sequences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where these sequences stand in the window, and in which steps."""
        places = np.flatnonzero(np.isin(self.sequences, sequences))
        return places, self.first_step + find_in_runs(self.bounds, places)[0]


class Plan:
    def __init__(self, timeline: Timeline, members: Members, sequences_a_place: float = 1) -> None:
        self.timeline, self._members = timeline, members
        self._window_places = int(_WINDOW_SEQUENCES / max(sequences_a_place, 1))
        self._last_window: tuple[int, Window] | None = None

    def step(self, epoch: int, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The sequences of a step, and the pack of each."""
        last = self._last_window
        if last is None or last[0] != epoch or not 0 <= step - last[1].first_step < len(last[1].bounds) - 1:
            stretch = self.timeline.stretch(Position(epoch, step), self._window_places)
            self._last_window = last = epoch, self._window(stretch, epoch)
        first, bounds, sequences, packs = last[1]
        own = slice(bounds[step - first], bounds[step - first + 1])
        return sequences[own], packs[own]

    def left_out(self, position: Position) -> np.ndarray:
        """The sequences that a skipped step would have held."""
        return self._members(self.timeline.stage_at(position), self.timeline.places(position), position.epoch)[0]

    def windows(self, epoch: int, first_step: int = 0) -> Iterator[Window]:
        """To the end of the epoch."""
        for stretch in self.timeline.stretches(Position(epoch, first_step), self._window_places):
            yield self._window(stretch, epoch)

    def _window(self, stretch: Stretch, epoch: int) -> Window:
        places = stretch.places
        sequences, nth = self._members(stretch.stage, places, epoch) if len(places) else (places, places)
        return Window(stretch.first_step, np.searchsorted(places[nth], stretch.edges), sequences, places[nth])
