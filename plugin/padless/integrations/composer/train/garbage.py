"""`scheduled_gc`: garbage collection at fixed steps."""

import gc

from composer.core import Callback, Event, State
from composer.loggers import Logger


class ScheduledGarbageCollector(Callback):
    """All ranks collect garbage in the same steps, so that none keeps the others waiting."""

    def __init__(
        self, batch_interval: int, gen_1_batch_interval: int | None = None, eval_keep_disabled: bool = False
    ) -> None:
        self._interval_by_generation = {1: gen_1_batch_interval, 2: batch_interval}
        self._collects_in_evaluation = not eval_keep_disabled
        self._is_fitting = False

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.FIT_START:
            self._is_fitting = True
            gc.disable()
        elif event == Event.FIT_END:
            self._is_fitting = False
            gc.enable()
        elif event == Event.EVAL_START and self._collects_in_evaluation:
            gc.enable()
        elif event == Event.EVAL_END and self._is_fitting:
            gc.disable()
        elif event == Event.BEFORE_DATALOADER:
            for generation, interval in self._interval_by_generation.items():
                if interval and state.timestamp.batch.value % interval == 0:
                    gc.collect(generation)
