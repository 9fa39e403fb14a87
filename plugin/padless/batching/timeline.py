"""Which places of an epoch each step takes, through every change of the batch size and the mix."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from padless.util.errors import PadlessError


class Position(NamedTuple):
    """A step, by its epoch and its number in that. Both count from 0."""

    epoch: int = 0
    step: int = 0


class Stage(NamedTuple):
    """Steps with one batch size and one mix. Checkpoints hold these fields, in this order."""

    start: Position
    place: int  # The first that it takes. A place of an epoch holds a sequence, a pack, or a row of lazy data.
    batch_size: int
    blend: int = 0  # The number of its mix.
    tokens: int = 0  # That the run was fed before it.
    subset: int | None = None  # An epoch ends after this many steps. 0 is no limit, and None not yet known.


class Stretch(NamedTuple):
    """Consecutive steps of one stage."""

    stage: Stage
    first_step: int
    edges: np.ndarray  # The first place of each step, and the end of the last.
    places: np.ndarray  # Without those of skipped steps.


class Timeline:
    """`skipped` holds step numbers, from 1."""

    def __init__(
        self,
        stages: Sequence[Stage],
        epoch_size: Callable[[int], int],
        *,
        drop_last: bool = False,
        skipped: Sequence[int] = (),
    ) -> None:
        self.stages, self.epoch_size, self._drop_last = list(stages), epoch_size, drop_last
        self._starts = [stage.start for stage in stages]
        # Epochs have the same number of steps from each of these to the next.
        self._epochs = sorted({stage.start.epoch + later for stage in stages for later in (0, 1)})
        self._lengths = list(map(self._count_steps, self._epochs))
        if not self._lengths[-1]:
            raise PadlessError(
                f"The data fills {epoch_size(self._epochs[-1])} of the {stages[-1].batch_size} places in one step, so "
                "`drop_last: true` leaves nothing to train on. Set `drop_last: false`, or lower the batch size."
            )
        self._steps_before = [0]
        for epoch, following in zip(self._epochs, self._epochs[1:], strict=False):
            self._steps_before.append(self._steps_before[-1] + (following - epoch) * self.steps_in(epoch))
        self.skipped = {self.position(number - 1) for number in skipped}

    def _count_steps(self, epoch: int) -> int:
        stage = self._last_stage_of(epoch)
        step, place = (stage.start.step, stage.place) if stage.start.epoch == epoch else (0, 0)
        left = self.epoch_size(epoch) - place
        steps = step + (left // stage.batch_size if self._drop_last else -(-left // stage.batch_size))
        return max(step, min(steps, stage.subset or steps))

    def _last_stage_of(self, epoch: int) -> Stage:
        return self.stages[bisect.bisect_left(self._starts, (epoch + 1, 0)) - 1]

    @property
    def is_regular(self) -> bool:
        """Whether every epoch has as many steps."""
        return len(set(self._lengths)) == 1

    def steps_in(self, epoch: int) -> int:
        return self._lengths[bisect.bisect_right(self._epochs, epoch) - 1]

    def steps_before(self, position: Position) -> int:
        run = bisect.bisect_right(self._epochs, position.epoch) - 1
        whole_epochs = position.epoch - self._epochs[run]
        return self._steps_before[run] + whole_epochs * self.steps_in(position.epoch) + position.step

    def position(self, steps_before: int) -> Position:
        run = bisect.bisect_right(self._steps_before, steps_before) - 1
        epochs, step = divmod(steps_before - self._steps_before[run], self.steps_in(self._epochs[run]))
        return Position(self._epochs[run] + epochs, step)

    def normalised(self, position: Position) -> Position:
        """The end of an epoch is the beginning of the next."""
        return position if position.step < self.steps_in(position.epoch) else Position(position.epoch + 1, 0)

    def stage_at(self, position: Position) -> Stage:
        return self.stages[bisect.bisect_right(self._starts, position) - 1]

    def first_place(self, position: Position) -> int:
        stage = self.stage_at(position)
        step, place = (stage.start.step, stage.place) if stage.start.epoch == position.epoch else (0, 0)
        return place + (position.step - step) * stage.batch_size

    def places(self, position: Position) -> np.ndarray:
        """Of one step, skipped or not."""
        first = self.first_place(position)
        return np.arange(first, min(first + self.stage_at(position).batch_size, self.epoch_size(position.epoch)))

    def stretch(self, first: Position, places: int) -> Stretch:
        """With about so many places."""
        stage, (epoch, step) = self.stage_at(first), first
        later = self._starts[bisect.bisect_right(self._starts, first) :]
        end = later[0].step if later and later[0].epoch == epoch else self.steps_in(epoch)
        steps = max(1, min(places // stage.batch_size, end - step))
        edges = np.minimum(self.first_place(first) + np.arange(steps + 1) * stage.batch_size, self.epoch_size(epoch))
        taken = np.arange(edges[0], edges[-1])
        if skipped := [each.step - step for each in self.skipped if each.epoch == epoch]:
            taken = taken[~np.isin((taken - edges[0]) // stage.batch_size, skipped)]
        return Stretch(stage, step, edges, taken)

    def stretches(self, first: Position, places: int) -> Iterator[Stretch]:
        """To the end of the epoch."""
        epoch, step = first
        while step < self.steps_in(epoch):
            yield (stretch := self.stretch(Position(epoch, step), places))
            step += len(stretch.edges) - 1
