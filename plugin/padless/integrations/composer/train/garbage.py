"""`scheduled_gc`."""

import gc

from composer.core import Callback, Event, State
from composer.loggers import Logger


class ScheduledGarbageCollector(Callback):
    """All ranks collect garbage in the same steps, so that none keeps the others waiting."""

    def __init__(
        self, batch_interval: int, gen_1_batch_interval: int | None = None, eval_keep_disabled: bool = False
    ) -> None:
        self._intervals = {1: gen_1_batch_interval, 2: batch_interval}
        self._collects_in_evaluation, self._is_fitting = not eval_keep_disabled, False

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        if event in (Event.FIT_START, Event.FIT_END):
            self._is_fitting = event == Event.FIT_START
        if event == Event.FIT_END or (event == Event.EVAL_START and self._collects_in_evaluation):
            gc.enable()
        elif event in (Event.FIT_START, Event.EVAL_END) and self._is_fitting:
            gc.disable()
        elif event == Event.BEFORE_DATALOADER:
            for generation, interval in self._intervals.items():
                if interval and state.timestamp.batch.value % interval == 0:
                    gc.collect(generation)
