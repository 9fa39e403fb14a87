"""The schedule: which places of the order make each step, given batch sizes, stages, skips and resumes."""

import json
from functools import cached_property

from padless.batching.fingerprint import BATCH_SIZE, DATA, Settings, settings_of
from padless.batching.history import History, PlannedStage
from padless.batching.timeline import Position, Stage, Timeline
from padless.batching.token_clock import TokenClock
from padless.batching.windows import Windows
from padless.config.loader import LoaderConfig
from padless.config.times import Time
from padless.data.concat import ConcatDataset
from padless.data.examples.tokenizer import Tokenizer
from padless.order.changes import change
from padless.order.mixed import MixedOrder
from padless.order.order import Order
from padless.util.errors import PadlessError, warn_once


class Schedule:
    """A run's steps: those of the history that it resumed from, and then those that the config plans.

    Any order can go on with another batch size or with skipped steps. A `MixedOrder` can also change its mixture.

    Attributes:
        dataset: What the order's indices point into.
        present_dataset: The config's sources. For a report, `dataset` may have earlier ones after them.
        order: What stands at each place, through all the run's mixtures.
        timeline: The places of each step. It is a new object after each change.
        windows: The indices of each step.
        batch_size: The present global batch size. `timeline` has that of each step.
        duration, subset: What `set_length` was last given.
        resumed_at: The first step of the present settings.
    """

    def __init__(
        self, config: LoaderConfig, tokenizer: Tokenizer, dataset: ConcatDataset, order: Order, batch_size: int
    ) -> None:
        self.dataset, self.order, self.batch_size = dataset, order, batch_size
        self._config, self._tokenizer = config, tokenizer
        self.present_dataset, self._first_order = dataset, order
        self._planned_stages = [PlannedStage(at=stage.at, weights=stage.weights) for stage in config.stages]
        self.duration: Time | None = None
        self.subset = 0
        self.start_afresh()

    @cached_property
    def settings(self) -> Settings:
        """All that decides the order of a new run. A checkpoint holds it, to be compared at a resume."""
        vocabulary = self._tokenizer.vocabulary_digest
        return settings_of(self._config, vocabulary, self.present_dataset, self._first_order, self.batch_size)

    @property
    def skipped_steps(self) -> list[int]:
        """The numbers of the steps that were skipped or will be, from 1."""
        return self._history.skipped_steps

    @property
    def lacks_duration(self) -> bool:
        """Whether a planned stage waits for `set_length`."""
        return bool(self._planned_stages) and self._history.mixtures[-1].stages_begun < len(self._planned_stages)

    def require_duration(self) -> None:
        if self.lacks_duration:
            raise PadlessError("A stage at a fraction of the run needs `max_duration` in ep, ba or tok.")

    def whole_passes(self) -> list[int] | None:
        """Return how often every epoch passes over each source, where those are whole and nothing is left out."""
        timeline = self.timeline
        takes_all = timeline.steps_in(0) * self.batch_size >= timeline.epoch_size(0)
        return self.order.whole_passes() if takes_all and len(timeline.stages) == 1 and not timeline.skipped else None

    def history(self, position: Position) -> History:
        """Return the run's history up to and including the stage of this step."""
        position = self.timeline.normalised(position)
        stages = [stage for stage in self._history.stages if stage.start <= position]
        skipped = [step for step in self._history.skipped_steps if step <= self.timeline.steps_before(position)]
        mixtures = self._history.mixtures[: stages[-1].mixture + 1]
        return self._history.model_copy(update={"stages": stages, "skipped_steps": skipped, "mixtures": mixtures})

    def completed(self, past: History | None, settings: Settings) -> History:
        """Make up what an early checkpoint lacks, from its settings: its history, or the mixture of its streams."""
        past = past or History(stages=[Stage(Position(), 0, settings[BATCH_SIZE])])
        if isinstance(self.order, MixedOrder) and not past.mixtures:
            order = self.order.of_unlisted(settings.get(DATA, ""), settings, past.stages[0].batch_size)
            return _with_mixtures_of(past, order)
        return past

    def is_left_out(self, position: Position) -> bool:
        """Tell whether a step is skipped, or has only the empty place at the end of its epoch."""
        timeline = self.timeline
        if position in timeline.skipped:
            return True
        if not self._has_empty_places or position.step != timeline.steps_in(position.epoch) - 1:
            return False
        return timeline.first_place(position) >= self.order.filled_places(position.epoch)

    def mixture_changes(self, past: History) -> list[str]:
        """List how the config's sources, shares and planned stages differ from those at the end of a history."""
        order = self._order_of(past)
        if not isinstance(order, MixedOrder):
            return []
        changes = order.changes()
        if not order.mixtures:
            return changes
        names = order.present_names()
        renamed = [
            PlannedStage(at=stage["at"], weights={names.get(name, name): w for name, w in stage["weights"].items()})
            for stage in past.planned_stages
        ]
        if renamed != self._planned_stages:
            lists = [json.dumps(stages) if stages else "none" for stages in (past.planned_stages, self._planned_stages)]
            changes.append(change("stages", *lists))
        return changes

    def start_afresh(self) -> None:
        """Forget any history."""
        history = History(stages=[Stage(Position(), 0, self.batch_size)], planned_stages=self._planned_stages)
        if isinstance(self._first_order, MixedOrder):
            history = _with_mixtures_of(history, self._first_order)
        self.resume(history, Position())

    def resume(self, past: History, position: Position) -> None:
        """Keep a history up to this step, and plan the rest of the run from the config."""
        if isinstance(self.order, MixedOrder) and not past.mixtures:
            raise PadlessError(
                "This checkpoint is from an earlier padless, which did not list its sources, and one of them cannot be "
                "found. Resume once with the old data, save a checkpoint, and change it then."
            )
        self._past, self.resumed_at = past, position
        stages = [stage._replace(subset=self.subset) if stage.subset is None else stage for stage in past.stages]
        self._follow(past.model_copy(update={"stages": stages}))
        position = self.timeline.normalised(position)
        self._skip_steps_after(self.timeline.steps_before(position))
        if isinstance(self.order, MixedOrder):
            self._go_on_mixing(position)
        elif self._has_other_steps():
            self._add_stage(position, self._history)

    def set_length(self, duration: Time | None, subset: int, position: Position | None = None) -> None:
        """Take `max_duration` and `train_subset_num_batches`, or 0 for none. All before `position` stays as it was."""
        moves_steps = subset != self.subset or (duration != self.duration and bool(self._planned_stages))
        self.duration, self.subset = duration, subset
        if moves_steps and position is None:
            self.resume(self._past, self.resumed_at)
        elif moves_steps and position is not None:
            self.resume(self.history(position), position)

    def reopen_past_sources(self) -> None:
        """Also read the sources that are no longer in the config, for reports."""
        if isinstance(self.order, MixedOrder):
            self.order.pool.reopens_past_sources = True
            self._follow(self._history)
            for source in self._mixed.missing_sources:
                name = self._history.sources[source].name
                warn_once(f"The earlier data of `{name}` is neither in its files nor in the cache, so it is left out.")

    @property
    def _mixed(self) -> MixedOrder:
        assert isinstance(self.order, MixedOrder)
        return self.order

    def _order_of(self, history: History) -> Order:
        if isinstance(self.order, MixedOrder):
            return MixedOrder(self.order.pool, history.sources, history.mixtures, history.stages[0].batch_size)
        return self.order

    def _follow(self, history: History) -> None:
        """Make this the whole run's history, with what is yet to come."""
        self._history, self.order = history, self._order_of(history)
        self.dataset = self.order.dataset if isinstance(self.order, MixedOrder) else self.present_dataset
        drop_last = self._config.drop_last
        self.timeline = Timeline(history.stages, self.order.size, drop_last=drop_last, skipped=history.skipped_steps)
        self.windows = Windows(self.timeline, self.order)
        self._has_empty_places = any(mixture.empty_rate for mixture in history.mixtures)

    def _skip_steps_after(self, steps_done: int) -> None:
        skipped, wanted = set(self._history.skipped_steps), set(self._config.skip_steps)
        ahead = {step for step in wanted if step > steps_done}
        if late := wanted - ahead - skipped:
            warn_once(
                f"`skip_steps` names step {min(late)}, which is already trained. Resume from before it to skip it."
            )
        self._follow(self._history.model_copy(update={"skipped_steps": sorted(skipped | ahead)}))

    def _has_other_steps(self) -> bool:
        last = self._history.stages[-1]
        return (last.batch_size, last.subset) != (self.batch_size, self.subset)

    def _add_stage(self, position: Position, history: History, tokens: int = 0) -> None:
        """Begin a stage at this step, with the present batch size and the last mixture of `history`."""
        mixture = max(0, len(history.mixtures) - 1)
        stage = Stage(position, self.timeline.first_place(position), self.batch_size, mixture, tokens, self.subset)
        self._follow(history.model_copy(update={"stages": [*history.stages, stage]}))

    def _go_on_mixing(self, position: Position) -> None:
        past = self._history
        has_new_mixture = bool(self.mixture_changes(past))
        if has_new_mixture:
            order = self._mixed.with_present_shares(position.epoch, self.timeline.first_place(position))
        else:
            order = self._mixed.with_present_sources()
        history = _with_mixtures_of(past, order).model_copy(update={"planned_stages": self._planned_stages})
        if has_new_mixture or self._has_other_steps():
            tokens = 0
            if self._mixed.pool.knows_lengths:
                tokens = TokenClock(self.timeline, self._mixed).tokens_before(position, may_count=True)
            self._add_stage(position, history, tokens)
        else:
            self._follow(history)
        begun = past.planned_stages[: past.mixtures[-1].stages_begun]
        self._add_planned_stages(self.timeline.steps_before(position), {stage["at"] for stage in begun})
        stages_begun = self.history(position).mixtures[-1].stages_begun
        if has_new_mixture and stages_begun:
            at = self._planned_stages[stages_begun - 1]["at"]
            warn_once(f"The stage at {at} has begun, so its weights hold, and not those of `sources`.")

    def _add_planned_stages(self, steps_done: int, begun: set[str]) -> None:
        """A stage whose time has passed begins now. So does one that had `begun` under another `max_duration`."""
        stages = self._config.stages
        times = [Time(0, "ba") if stage.at in begun else self._in_steps_or_tokens(stage.time) for stage in stages]
        counts_tokens, latest = any(time and time.unit == "tok" for time in times), steps_done
        first = self._history.mixtures[-1].stages_begun
        if first == len(stages):
            return
        order, last_stage = self._mixed, self._history.stages[-1]
        if counts_tokens and not order.pool.knows_lengths:
            last_stage = last_stage._replace(tokens=order.tokens_before(last_stage.start.epoch, last_stage.place))
            warn_once("The steps of stages in tokens are estimated from a sample of rows. `padless plan` lists them.")
        # Each stage is planned from the one before it alone, so that the time does not grow with their number.
        timeline, order = self.timeline.going_on_with(last_stage, order.size), order.latest()
        all_stages, mixtures = list(self._history.stages), list(self._history.mixtures)
        for stage, time in zip(stages[first:], times[first:], strict=True):
            if time is None:
                break
            clock = TokenClock(timeline, order) if counts_tokens or order.pool.knows_lengths else None
            steps = clock.steps_until(int(time.amount)) if clock and time.unit == "tok" else int(time.amount)
            if latest > max(steps, steps_done):
                warn_once(f"The stage at {stage.at} comes before the one above it, which so gets no step.")
            latest = max(steps, latest)
            position = timeline.position(latest)
            place = timeline.first_place(position)
            tokens = clock.tokens_before(position, may_count=counts_tokens) if clock else 0
            order = order.reweighted(position.epoch, place, stage.weights).latest()
            all_stages.append(Stage(position, place, self.batch_size, len(mixtures), tokens, self.subset))
            mixtures.append(order.mixtures[-1])
            timeline = timeline.going_on_with(all_stages[-1], order.size)
        self._follow(self._history.model_copy(update={"stages": all_stages, "mixtures": mixtures}))

    def _in_steps_or_tokens(self, time: Time) -> Time | None:
        """Convert a time to `ba` or `tok`, or return None while it depends on a duration that is not known."""
        if time.unit == "ep":
            return Time(self.timeline.steps_before(Position(int(time.amount), 0)), "ba")
        if time.unit != "dur":
            return time
        if self.duration is None or self.duration.unit == "sp":
            return None
        whole = self._in_steps_or_tokens(self.duration)
        return whole and Time(int(round(time.amount * whole.amount, 6)), whole.unit)


def _with_mixtures_of(history: History, order: MixedOrder) -> History:
    return history.model_copy(update={"sources": order.records, "mixtures": order.mixtures})
