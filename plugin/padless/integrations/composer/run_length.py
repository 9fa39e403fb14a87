"""Keeping Composer's lengths true. It reads `len()` once, and takes every epoch to be that long."""

from composer.core import State, Time, TimeUnit

from padless.batching.timeline import Position
from padless.config.times import parse_duration, parse_time
from padless.feeds.course import Course
from padless.integrations.composer.internals import schedules_of, subset_being_given


class RunLength:
    def __init__(self, course: Course) -> None:
        self._course = course
        # As the user gave them.
        self.subset = 0
        self.max_duration: Time | None = None
        self._duration_set: Time | None = None

    def notice_subset(self) -> None:
        """Whenever the loader is asked its length."""
        if (subset := subset_being_given()) is not None:
            self.subset = subset

    def follow(self, state: State, position: Position) -> None:
        """As each epoch opens."""
        course, is_first = self._course, self.max_duration is None
        if state.max_duration is not self._duration_set:
            self.max_duration = state.max_duration
        course.set_length(parse_duration(self.max_duration), self.subset, None if is_first else position)
        timeline = course.timeline
        state.dataloader_len = Time(timeline.steps_in(position.epoch), TimeUnit.BATCH)

        def in_batches(time: object) -> object:
            """Composer would multiply epochs by one length."""
            amount, unit = parse_time(time) or (0, "")
            if unit != "ep" or timeline.is_regular:
                return time
            left = timeline.steps_before(Position(int(amount), 0)) - timeline.steps_before(position)
            return Time(max(0, state.timestamp.batch.value + left), TimeUnit.BATCH)

        state.max_duration = self._duration_set = in_batches(self.max_duration)
        for schedule in schedules_of(state):
            for name in vars(schedule).keys() & {"t_max", "t_warmup"}:
                setattr(schedule, name, in_batches(getattr(schedule, name)))
