"""Keeping Composer's lengths true. It reads `len()` once, and takes every epoch to be that long."""

from composer.core import State, Time, TimeUnit

from padless.config.times import parse_duration
from padless.feeds.course import Course
from padless.plan.timeline import Position


class RunLength:
    def __init__(self, course: Course) -> None:
        self._course = course
        self.lengths_given: set[int] = set()  # Any other `dataloader_len` is `train_subset_num_batches`.
        self.subset: int | None = None
        self.max_duration: Time | None = None  # As the user gave it.
        self._length_set: int | None = None
        self._duration_set: Time | None = None

    def follow(self, state: State, position: Position) -> None:
        """As each epoch opens."""
        course, is_first = self._course, self.max_duration is None
        if (length := int(state.dataloader_len)) != self._length_set:
            self.subset = None if length in self.lengths_given else length
        if state.max_duration is not self._duration_set:
            self.max_duration = state.max_duration
        course.set_length(parse_duration(self.max_duration), self.subset, None if is_first else position)
        timeline, duration = course.timeline, course.duration
        self._length_set = timeline.steps_in(position.epoch)
        state.dataloader_len = Time(self._length_set, TimeUnit.BATCH)
        if duration and duration.unit == "ep" and not timeline.is_regular:
            # Schedules and intervals would multiply the epochs by one length.
            left = timeline.steps_before(Position(int(duration.amount), 0)) - timeline.steps_before(position)
            state.max_duration = state.timestamp.batch + left
        self._duration_set = state.max_duration
