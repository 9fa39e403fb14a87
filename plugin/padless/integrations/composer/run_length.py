"""Keeping Composer's lengths true. It reads `len()` once, and takes every epoch to be that long."""

from composer.core import State, Time, TimeUnit

from padless.batching.rank_batches import RankBatches
from padless.batching.timeline import Position
from padless.config.times import parse_duration, parse_time
from padless.integrations.composer.internals import schedules_of, subset_being_given


class RunLength:
    """Tells the schedule how long the run is, and Composer how long each epoch is."""

    def __init__(self, batches: RankBatches) -> None:
        self._batches = batches
        # As the user gave them.
        self.subset = 0
        self.max_duration: Time | None = None
        self._duration_set: Time | None = None

    def note_subset(self) -> None:
        """Note `train_subset_num_batches`. This is called whenever the loader is asked its length."""
        if (subset := subset_being_given()) is not None:
            self.subset = subset

    def follow(self, state: State, position: Position) -> None:
        """Bring the schedule and Composer's lengths up to date. This is called as each epoch opens."""
        schedule, is_first = self._batches.schedule, self.max_duration is None
        if state.max_duration is not self._duration_set:
            self.max_duration = state.max_duration
        schedule.set_length(parse_duration(self.max_duration), self.subset, None if is_first else position)
        timeline = schedule.timeline
        state.dataloader_len = Time(timeline.steps_in(position.epoch), TimeUnit.BATCH)

        def in_batches(time: object) -> object:
            """Composer would multiply epochs by one length."""
            amount, unit = parse_time(time) or (0, "")
            if unit != "ep" or timeline.is_regular:
                return time
            left = timeline.steps_before(Position(int(amount), 0)) - timeline.steps_before(position)
            return Time(max(0, state.timestamp.batch.value + left), TimeUnit.BATCH)

        state.max_duration = self._duration_set = in_batches(self.max_duration)
        for scheduler in schedules_of(state):
            for name in vars(scheduler).keys() & {"t_max", "t_warmup"}:
                setattr(scheduler, name, in_batches(getattr(scheduler, name)))
