"""Where Composer's loader is in its data."""

from padless.batching.loader import StepSampler
from padless.batching.rank_batches import RankBatches
from padless.batching.timeline import Position
from padless.integrations.composer.internals import CallingTrainer
from padless.integrations.composer.run_length import RunLength
from padless.util.errors import warn_once


class ClockSampler(StepSampler):
    """Knows the loader's position: that of the trainer's clock or, if it is read in any other way, its own count.

    Neither moves the other, so a look at a batch never changes what is trained.
    """

    def __init__(self, batches: RankBatches) -> None:
        super().__init__(batches)
        self._is_evaluation, self._batches = batches.config.keys.evaluation, batches
        self.run_length = RunLength(batches)
        self.opens_at = self._counted = Position()  # Without a trainer: where reading begins, and how far it has come.
        self._loaded: Position | None = None  # Until a trainer has begun from it.
        self._trainer: CallingTrainer | None = None
        # A state may be loaded without its clock. The data then leads by some steps, to the end of that epoch.
        self._lead = Position()

    def set_epoch(self, epoch: int) -> None:
        # To an eval loader, Composer passes the training step.
        if not self._is_evaluation and epoch != self.opens_at.epoch:
            self.opens_at = self._counted = Position(epoch, 0)
        trainer = CallingTrainer.opening_an_epoch()
        if trainer and getattr(trainer.state.dataloader, "sampler", None) is self:
            position, schedule = self._follow(trainer), self._batches.schedule
            if position < schedule.resumed_at:  # The clock was reset, so the run's history is no longer its own.
                schedule.start_afresh()
            self.run_length.follow(trainer.state, position)

    def seek(self, position: Position) -> None:
        """Go on from the position of a state that was loaded."""
        self.opens_at = self._counted = self._loaded = position
        self._trainer = None

    def count(self, following: Position) -> None:
        """Note that all before this step has been read, without a trainer."""
        if not self._is_evaluation:
            self._counted = following
            if following.step >= self._batches.steps_in(following.epoch):
                self.opens_at = Position(following.epoch + 1, 0)

    def _follow(self, trainer: CallingTrainer) -> Position:
        """Take the position from this trainer's clock, from now on."""
        clock = _clock(trainer)
        is_new = self._trainer is None or self._trainer.trainer is not trainer.trainer
        if self._loaded and self._loaded.epoch == clock.epoch and not trainer.has_reset_time:
            self._lead = Position(clock.epoch, self._loaded.step - clock.step)
        elif is_new and not (self._loaded or trainer.trainer.spin_dataloaders):  # Composer's way to restart the data.
            self._lead = Position(clock.epoch, -clock.step)
        elif is_new or clock.step == 0:
            self._lead = Position()
            if is_new and not self._loaded and clock != Position():
                warn_once(
                    "The clock was restored without the loader's state, so the data begins at the clock's place, and "
                    "`show` and `find` know nothing of the steps before. `on_change: continue` keeps track of both."
                )
        self._loaded, self._trainer = None, trainer
        return self.position(None)

    def position(self, samples_in_epoch: int | None) -> Position:
        """Return the next step. Composer passes 0 samples when it saves between two epochs."""
        if self._trainer is not None and self._trainer.is_alive:
            epoch, step = _clock(self._trainer)
            return Position(epoch, step + (self._lead.step if epoch == self._lead.epoch else 0))
        is_between_epochs = samples_in_epoch == 0 and self._counted.step >= self._batches.steps_in(self._counted.epoch)
        return Position(self._counted.epoch + 1, 0) if is_between_epochs else self._counted


def _clock(trainer: CallingTrainer) -> Position:
    return Position(int(trainer.state.timestamp.epoch), int(trainer.state.timestamp.batch_in_epoch))
