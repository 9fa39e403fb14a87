"""The arithmetic of a schedule: which places of an epoch each step takes, given the run's stages."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from padless.util.errors import PadlessError


class Position(NamedTuple):
    """A step, by its epoch and its number in that. Both count from 0."""

    epoch: int = 0
    step: int = 0


class Stage(NamedTuple):
    """Steps with one batch size and one mixture. Checkpoints hold these fields as a list, so their order is fixed."""

    start: Position
    place: int  # The first place that it takes.
    batch_size: int
    mixture: int = 0  # The number of its mixture.
    tokens: int = 0  # The tokens that the run was fed before it.
    subset: int | None = None  # An epoch ends after this many steps. 0 is no limit, and None not yet known.


class StepRange(NamedTuple):
    """Consecutive steps of one stage."""

    first_step: int
    edges: np.ndarray  # The first place of each step, and the end of the last.
    places: np.ndarray  # All their places, without those of skipped steps.


class Timeline:
    """The steps of a run. It never changes. `skipped` holds step numbers, from 1.

    It may leave out a run's first stages. `steps_before_first_epoch` then counts the steps before the epoch in which
    its own first stage begins.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        epoch_size: Callable[[int], int],
        *,
        drop_last: bool = False,
        skipped: Sequence[int] = (),
        steps_before_first_epoch: int = 0,
    ) -> None:
        self.stages, self.epoch_size, self._drop_last = list(stages), epoch_size, drop_last
        self._starts = [stage.start for stage in stages]
        # An era begins at each of these epochs. Within an era, all epochs have the same number of steps.
        self._era_epochs = sorted({stage.start.epoch + later for stage in stages for later in (0, 1)})
        self._era_steps = [self._count_steps(epoch) for epoch in self._era_epochs]
        if not self._era_steps[-1]:
            raise PadlessError(
                f"The data fills {epoch_size(self._era_epochs[-1])} of the {stages[-1].batch_size} places in one step, "
                "so `drop_last: true` leaves nothing to train on. Set `drop_last: false`, or lower the batch size."
            )
        self._steps_before_era = [steps_before_first_epoch]
        for epoch, next_era in itertools.pairwise(self._era_epochs):
            self._steps_before_era.append(self._steps_before_era[-1] + (next_era - epoch) * self.steps_in(epoch))
        self._skipped_numbers = [number for number in skipped if number > steps_before_first_epoch]
        self.skipped = {self.position(number - 1) for number in self._skipped_numbers}

    def going_on_with(self, stage: Stage, epoch_size: Callable[[int], int]) -> "Timeline":
        """Return the timeline from a stage on that begins in this one's last. It takes no time for earlier stages."""
        return Timeline(
            [stage],
            epoch_size,
            drop_last=self._drop_last,
            skipped=self._skipped_numbers,
            steps_before_first_epoch=self.steps_before(Position(stage.start.epoch, 0)),
        )

    @property
    def is_regular(self) -> bool:
        """Whether every epoch has as many steps."""
        return len(set(self._era_steps)) == 1

    def steps_in(self, epoch: int) -> int:
        """Count the steps of an epoch, skipped ones included."""
        return self._era_steps[bisect.bisect_right(self._era_epochs, epoch) - 1]

    def steps_before(self, position: Position) -> int:
        """Count the run's steps before this one."""
        era = bisect.bisect_right(self._era_epochs, position.epoch) - 1
        whole_epochs = position.epoch - self._era_epochs[era]
        return self._steps_before_era[era] + whole_epochs * self._era_steps[era] + position.step

    def position(self, steps_before: int) -> Position:
        """Return the step that has so many before it."""
        era = bisect.bisect_right(self._steps_before_era, steps_before) - 1
        epochs, step = divmod(steps_before - self._steps_before_era[era], self._era_steps[era])
        return Position(self._era_epochs[era] + epochs, step)

    def normalised(self, position: Position) -> Position:
        """Turn the end of an epoch into the beginning of the next."""
        return position if position.step < self.steps_in(position.epoch) else Position(position.epoch + 1, 0)

    def stage_at(self, position: Position) -> Stage:
        return self.stages[bisect.bisect_right(self._starts, position) - 1]

    def first_place(self, position: Position) -> int:
        stage = self.stage_at(position)
        first_step, first_place = _beginning_in(stage, position.epoch)
        return first_place + (position.step - first_step) * stage.batch_size

    def places(self, position: Position) -> np.ndarray:
        """Return the places of a step, even if it is skipped."""
        first = self.first_place(position)
        return np.arange(first, min(first + self.stage_at(position).batch_size, self.epoch_size(position.epoch)))

    def step_range(self, first: Position, most_places: int) -> StepRange:
        """Return the steps from `first` on that have up to so many places. They are at least one, and of one stage."""
        batch_size, (epoch, first_step) = self.stage_at(first).batch_size, first
        next_stage = bisect.bisect_right(self._starts, first)
        end = self.steps_in(epoch)
        if next_stage < len(self._starts) and self._starts[next_stage].epoch == epoch:
            end = self._starts[next_stage].step
        steps = max(1, min(most_places // batch_size, end - first_step))
        edges = np.minimum(self.first_place(first) + np.arange(steps + 1) * batch_size, self.epoch_size(epoch))
        places = np.arange(edges[0], edges[-1])
        if skipped := [position.step - first_step for position in self.skipped if position.epoch == epoch]:
            places = places[~np.isin((places - edges[0]) // batch_size, skipped)]
        return StepRange(first_step, edges, places)

    def step_ranges(self, first: Position, most_places: int) -> Iterator[StepRange]:
        """Yield such ranges from `first` to the end of its epoch."""
        epoch, step = first
        while step < self.steps_in(epoch):
            steps = self.step_range(Position(epoch, step), most_places)
            yield steps
            step += len(steps.edges) - 1

    def _count_steps(self, epoch: int) -> int:
        last_stage = self.stages[bisect.bisect_left(self._starts, (epoch + 1, 0)) - 1]
        first_step, first_place = _beginning_in(last_stage, epoch)
        whole_steps, left_over = divmod(self.epoch_size(epoch) - first_place, last_stage.batch_size)
        steps = first_step + whole_steps + (left_over > 0 and not self._drop_last)
        return max(first_step, min(steps, last_stage.subset or steps))


def _beginning_in(stage: Stage, epoch: int) -> tuple[int, int]:
    """Return the first step and the first place that a stage has in an epoch."""
    return (stage.start.step, stage.place) if stage.start.epoch == epoch else (0, 0)
