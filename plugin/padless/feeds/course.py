"""A run's course: the stages that it has been through, and those that its keys plan from there."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from padless.batching.history import History
from padless.batching.timeline import Position, Stage, Timeline
from padless.config.loader import LoaderConfig
from padless.config.times import Time
from padless.util.errors import PadlessError, warn_once

HISTORY, BATCH_SIZE = "history", "global batch size"  # Keys of a saved fingerprint.


class Course:
    """For data whose epochs have one order, whatever the batch size. `timeline` is a new object after each change."""

    timeline: Timeline
    _whole: History

    def __init__(self, config: LoaderConfig, batch_size: int, epoch_size: int = 0) -> None:
        self._config, self._batch_size, self._size = config, batch_size, epoch_size
        self._past, self.resumed_at = self._beginning(), Position()
        self.duration: Time | None = None
        self._subset = 0
        self._lay_out()

    def read_history(self, saved: Mapping[str, Any]) -> History:
        """From a saved fingerprint. Version 1 holds none, since such a run had one stage."""
        if HISTORY not in saved:
            return self._history_of_version_1(saved)
        try:
            return History.model_validate(saved[HISTORY])
        except ValidationError as error:
            raise PadlessError(f"The saved history of the run is damaged: {error.errors()[0]['msg']}.") from None

    def resume(self, past: History, position: Position) -> None:
        self._past, self.resumed_at = past, position
        self._lay_out()

    @property
    def lacks_duration(self) -> bool:
        """Whether a stage waits for `set_length`."""
        return False

    def require_duration(self) -> None:
        if self.lacks_duration:
            raise PadlessError("A stage at a fraction of the run needs `max_duration` in ep, ba or tok.")

    def open_the_past(self) -> None:
        """For reports: also read the sources that are no longer in the YAML."""

    def start_afresh(self) -> None:
        self.resume(self._beginning(), Position())

    def set_length(self, duration: Time | None, subset: int, position: Position | None = None) -> None:
        """Tell it `max_duration` and `train_subset_num_batches`, or 0. All before `position` stays as it was."""
        if subset == self._subset and (duration == self.duration or not self._config.stages):
            self.duration = duration
            return
        past = None if position is None else self.history(position)
        self.duration, self._subset = duration, subset
        self.resume(past or self._past, self.resumed_at if position is None else position)

    @property
    def whole(self) -> History:
        """With the stages and the skipped steps that are yet to come."""
        return self._whole

    def history(self, position: Position) -> History:
        """Up to and including the stage of this step."""
        position = self.timeline.normalised(position)
        stages = [each for each in self._whole.stages if each.start <= position]
        skipped = [each for each in self._whole.skipped if each <= self.timeline.steps_before(position)]
        blends = self._whole.blends[: stages[-1].blend + 1]
        return self._whole.model_copy(update={"stages": stages, "skipped": skipped, "blends": blends})

    def _beginning(self) -> History:
        return History(stages=[Stage(Position(), 0, self._batch_size)])

    def _history_of_version_1(self, saved: Mapping[str, Any]) -> History:
        return History(stages=[Stage(Position(), 0, saved[BATCH_SIZE])])

    def _epoch_size(self, history: History, epoch: int) -> int:
        return self._size

    def _update(self, **parts: Any) -> None:
        history = self._whole = self._whole.model_copy(update=parts)
        self.timeline = Timeline(
            history.stages,
            lambda epoch: self._epoch_size(history, epoch),
            drop_last=self._config.drop_last,
            skipped=history.skipped,
        )

    def _lay_out(self) -> None:
        self._whole = self._past
        self._update(
            stages=[each._replace(subset=self._subset) if each.subset is None else each for each in self._past.stages]
        )
        position = self.timeline.normalised(self.resumed_at)
        done, wanted = self.timeline.steps_before(position), set(self._config.skip_steps)
        if late := sorted(each for each in wanted if each <= done and each not in self._past.skipped):
            warn_once(f"`skip_steps` names step {late[0]}, which is already trained. Resume from before it to skip it.")
        self._update(skipped=sorted({*self._past.skipped, *(each for each in wanted if each > done)}))
        self._go_on(position)

    def _go_on(self, position: Position) -> None:
        if self._has_other_steps():
            self._add_stage(position)

    def _has_other_steps(self) -> bool:
        last = self._whole.stages[-1]
        return (last.batch_size, last.subset) != (self._batch_size, self._subset)

    def _add_stage(self, position: Position, tokens: int = 0, **parts: Any) -> None:
        blend = max(0, len(parts.get("blends", self._whole.blends)) - 1)
        stage = Stage(position, self.timeline.first_place(position), self._batch_size, blend, tokens, self._subset)
        self._update(stages=[*self._whole.stages, stage], **parts)
