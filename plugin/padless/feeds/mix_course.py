"""The course of prepared data, whose sources and weights may change too."""

import bisect
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from padless.batching.history import History, Share, SourceRecord
from padless.batching.timeline import Position, Stage
from padless.batching.windows import Plan
from padless.config.loader import LoaderConfig
from padless.config.times import Time
from padless.data.examples.tokenizer import Tokenizer
from padless.data.store.catalogue import Catalogue
from padless.data.store.reader import Store
from padless.feeds import past_sources
from padless.feeds.changes import mix_changes
from padless.feeds.course import Course
from padless.feeds.token_clock import TokenClock, mean_of_a_place
from padless.order.blending import Blender, OrderSettings
from padless.order.mixing import passes_for_weights
from padless.util.errors import PadlessError, warn_once


class MixCourse(Course):
    """Its plan numbers sequences through `catalogue`: the present sources, and then any of the past that are open."""

    def __init__(self, config: LoaderConfig, tokenizer: Tokenizer, batch_size: int, stores: list[Store]) -> None:
        self._tokenizer, self._present = tokenizer, stores
        self._records = [past_sources.record_of(*each) for each in zip(config.sources, stores, strict=True)]
        self.shares = _shares(config, stores)
        self._schedule = [{"at": each.at, "weights": each.weights} for each in config.stages]
        self._reopened: dict[str, Store | None] = {}
        self._blenders: dict[Any, Blender] = {}
        self._reads_the_past = False
        super().__init__(config, batch_size)

    def _beginning(self) -> History:
        stages = [Stage(Position(), 0, self._batch_size)]
        history = History(stages=stages, sources=self._records, schedule=self._schedule)
        blender = self._blender(history)
        is_joint = not self._schedule and blender.can_be_joint([each.passes for each in self.shares])
        if is_joint or self._config.keys.evaluation:
            return history.model_copy(update={"blends": [blender.joint(self.shares)]})
        return history.model_copy(update={"blends": [blender.following([], 0, 0, self.shares)]})

    def _history_of_version_1(self, saved: Mapping[str, Any]) -> History:
        history, passes = super()._history_of_version_1(saved), saved.get("mix", ())
        sources = past_sources.identify(saved.get("data", ""), len(passes), self._records, self._config.dataset.cache)
        if sources is None:
            return history
        history = history.model_copy(update={"sources": sources})
        blend = self._blender(history).joint([Share(passes=each) for each in passes])
        return history.model_copy(update={"blends": [blend]})

    def changes(self, past: History) -> list[str]:
        return mix_changes(past, self._records, self.shares, self._schedule)

    def resume(self, past: History, position: Position) -> None:
        if not past.blends:
            raise PadlessError(
                "This checkpoint is from padless 0.1, which did not list its sources, and one of them is neither in "
                "the YAML nor in the cache. Resume once with the old data, save a checkpoint, and change it then."
            )
        super().resume(past, position)

    def _epoch_size(self, history: History, epoch: int) -> int:
        last = bisect.bisect_right(history.blends, epoch, key=lambda blend: blend.epoch) - 1
        return history.blends[last].size_of(epoch)

    def open_the_past(self) -> None:
        self._reads_the_past = True
        self._update()
        for record in (record for record, slot in zip(self._whole.sources, self.slots, strict=True) if slot is None):
            warn_once(
                f"The earlier data of `{record.name}` is neither in its files nor in the cache, so it is left out."
            )

    def _reopen(self, record: SourceRecord) -> Store | None:
        if record.digest not in self._reopened:
            self._reopened[record.digest] = past_sources.reopen(record, self._config.dataset, self._tokenizer)
        return self._reopened[record.digest]

    def _recover(self, sources: list[SourceRecord], source: int) -> Store:
        if store := self._reopen(sources[source]):
            return store
        raise PadlessError(
            f"padless 0.1 packed or grouped all sources together, so their order needs `{sources[source].name}` as it "
            "was. Restore its files, or its store in the cache."
        )

    def _stores_of(self, history: History) -> list[Store | None]:
        slots = past_sources.match(history.sources, self._records)
        return [
            self._present[slot] if slot is not None else self._reopen(record) if self._reads_the_past else None
            for slot, record in zip(slots, history.sources, strict=True)
        ]

    def _blender(self, history: History) -> Blender:
        """Kept, since its orders take a while to make. Groups keep the size of the run's first batch."""
        dataset, stores = self._config.dataset, self._stores_of(history)
        pack_tokens = dataset.max_seq_len if dataset.packing else None
        group_size = (pack_tokens or history.stages[0].batch_size) if dataset.group_by_prefix else None
        settings = OrderSettings(self._config.seed, dataset.shuffle, pack_tokens, group_size)
        key = settings, tuple((each.digest, id(store)) for each, store in zip(history.sources, stores, strict=True))
        if key not in self._blenders:
            recover = functools.partial(self._recover, history.sources)
            self._blenders[key] = Blender(settings, history.sources, stores, recover)
        return self._blenders[key]

    def _update(self, **parts: Any) -> None:
        super()._update(**parts)
        history, stores = self._whole, self._stores_of(self._whole)
        self.slots = past_sources.match(history.sources, self._records)
        self.names, self.stores = [each.name for each in self._records], list(self._present)
        for source, (record, store) in enumerate(zip(history.sources, stores, strict=True)):
            if store and self.slots[source] is None:
                self.slots[source] = len(self.stores)
                self.names.append(record.name)
                self.stores.append(store)
        self.catalogue, blender = Catalogue(self.stores), self._blender(history)
        firsts = np.array([-1 if slot is None else self.catalogue.bounds[slot] for slot in self.slots])

        def members(stage: Stage, places: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
            sources, sequences, nth = blender.members(history.blends, stage.blend, places, epoch)
            is_there = firsts[sources] >= 0
            return (firsts[sources] + sequences)[is_there], nth[is_there]

        self.plan = Plan(self.timeline, members, mean_of_a_place(history, "sequences"))
        has_data = all(
            slot is not None for slot, each in zip(self.slots, history.blends[-1].shares, strict=False) if each.passes
        )
        self._clock = TokenClock(history, self.plan, self.catalogue if has_data else None)

    def _go_on(self, position: Position) -> None:
        past, place = self._whole, self.timeline.first_place(position)
        has_new_mix = bool(self.changes(past))
        is_new = has_new_mix or self._has_other_steps()
        tokens = self._clock.tokens_before(position, is_counted=True) if is_new else 0
        slots = past_sources.match(past.sources, self._records)
        slots += [each for each in range(len(self._records)) if each not in slots]
        sources = [past.sources[number] if slot is None else self._records[slot] for number, slot in enumerate(slots)]
        self._update(sources=sources, schedule=self._schedule)
        if has_new_mix:
            active = {
                record.name for record, each in zip(past.sources, past.blends[-1].shares, strict=False) if each.passes
            }
            for record in (each for each in sources[len(past.sources) :] if each.name in active):
                warn_once(
                    f"The data of `{record.name}` has changed since the checkpoint, so that source starts afresh."
                )
            wanted = [Share(passes=0) if slot is None else self.shares[slot] for slot in slots]
            blend = self._blender(self._whole).following(past.blends, position.epoch, place, wanted)
            self._add_stage(position, tokens, blends=[*past.blends, blend])
        elif is_new:
            self._add_stage(position, tokens)
        done, begun = self.timeline.steps_before(position), past.schedule[: past.blends[-1].planned]
        self._plan_ahead(done, {each["at"] for each in begun})
        in_force = self.history(position).blends[-1].planned
        if has_new_mix and in_force:
            at = self._schedule[in_force - 1]["at"]
            warn_once(f"The stage at {at} has begun, so its weights hold, and not those of `sources`.")

    def _plan_ahead(self, done: int, begun: set[str]) -> None:
        """A stage whose time has passed begins now. So does one that had `begun` under another `max_duration`."""
        stages, names = self._config.stages, dict(enumerate(each.name for each in self._records))
        times = [Time(0, "ba") if each.at in begun else self._resolved(each.time) for each in stages]
        counts_tokens, latest = any(each and each.unit == "tok" for each in times), done
        for number in range(self._whole.blends[-1].planned, len(stages)):
            if (time := times[number]) is None:
                return
            steps = self._clock.steps_until(int(time.amount)) if time.unit == "tok" else int(time.amount)
            if latest > max(steps, done):
                warn_once(f"The stage at {stages[number].at} comes before the one above it, which so gets no step.")
            latest = max(steps, latest)
            position, blends = self.timeline.position(latest), self._whole.blends
            weights = [stages[number].weights[names[slot]] if slot in names else 0 for slot in self.slots]
            place = self.timeline.first_place(position)
            blend = self._blender(self._whole).reweighted(blends, position.epoch, place, weights)
            self._add_stage(
                position, self._clock.tokens_before(position, is_counted=counts_tokens), blends=[*blends, blend]
            )

    def _resolved(self, time: Time) -> Time | None:
        """In batches or tokens. None while that depends on a duration that is not known."""
        if time.unit == "dur":
            if self.duration is None or self.duration.unit == "sp":
                return None
            whole = self._resolved(self.duration)
            return whole and Time(int(round(time.amount * whole.amount, 6)), whole.unit)
        return Time(self.timeline.steps_before(Position(int(time.amount), 0)), "ba") if time.unit == "ep" else time

    @property
    def lacks_duration(self) -> bool:
        return self._whole.blends[-1].planned < len(self._schedule)


def _shares(config: LoaderConfig, stores: list[Store]) -> list[Share]:
    mix = [source.keys for source in config.sources]

    def passes_for(weights: list[float], setting: str) -> list[float]:
        passes = passes_for_weights(weights, [store.weighed_tokens for store in stores])
        for keys, weight, count, store in zip(mix, weights, passes, stores, strict=True):
            if weight and count * len(store) < 0.5:
                raise PadlessError(
                    f"The {setting} of the source `{keys.name}` is too small to draw a row in an epoch. Raise it, or "
                    "remove the source."
                )
        return passes

    for stage in config.stages:
        passes_for([stage.weights[keys.name] for keys in mix], f"weight at {stage.at}")
    if not mix[0].weight:
        return [Share(passes=keys.repeat or 1, repeat=keys.repeat) for keys in mix]
    passes = passes_for([keys.weight or 0 for keys in mix], "`weight`")
    return [Share(passes=count, weight=keys.weight) for keys, count in zip(mix, passes, strict=True)]
