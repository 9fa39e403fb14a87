"""Saving where a run is in its data, and resuming from there. It is the same for every dataset and order."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple, TypedDict

from pydantic import ValidationError

from padless.batching.earlier_rules import Corrections, describe, find_corrections, has_earlier_rules
from padless.batching.fingerprint import (
    BATCH_SIZE,
    DATA,
    HOLDOUT_BY,
    ORDER,
    RULES,
    Settings,
    setting_changes,
    shard_changes,
)
from padless.batching.history import History
from padless.batching.schedule import Schedule
from padless.batching.timeline import Position, Stage
from padless.config.dataset import DatasetConfig
from padless.data.examples.encoder import RULES_VERSION
from padless.data.lazy import PREPROCESSING_VALUES
from padless.order.changes import change
from padless.order.mixed import MixedOrder
from padless.order.order import ORDER_VERSION
from padless.order.source_pool import SHARDS
from padless.util.disk import digest
from padless.util.errors import PadlessError, warn_once

STATE_VERSION = 1
STATE_KEY = "padless_state_version"
HISTORY, OBJECTIVE = "history", "reference"  # Keys that a saved fingerprint has beside the settings.
_OPTIONAL_KEYS = (HISTORY, OBJECTIVE, SHARDS, HOLDOUT_BY, PREPROCESSING_VALUES, "rules for chats")


class LoaderState(TypedDict):
    """A loader's state. Its keys never change, since a sharded checkpoint is loaded into a template of them."""

    padless_state_version: int
    order_version: int
    epoch: int
    step: int
    fingerprint: str  # JSON text, with the settings, the history and the objective's state.


class Wording(NamedTuple):
    """What a message calls things, under one host."""

    batch_size_key: str
    how_to_start_afresh: str


class Changes(NamedTuple):
    """What differs from a saved run, each as "setting: was, is"."""

    refused: list[str]
    continuable: list[str]  # `on_change: continue` accepts these.


def fingerprint_at(schedule: Schedule, position: Position) -> Settings:
    """Return the run's settings, with its history up to this step."""
    history = _with_run_id(schedule.history(position), schedule.settings)
    return {**schedule.settings, HISTORY: history.model_dump(mode="json", by_alias=True, exclude_defaults=True)}


def state_of(fingerprint: Settings, position: Position) -> LoaderState:
    return LoaderState(
        padless_state_version=STATE_VERSION,
        order_version=ORDER_VERSION,
        epoch=position.epoch,
        step=position.step,
        fingerprint=json.dumps(fingerprint, separators=(",", ":")),
    )


class SavedRun:
    """A saved fingerprint and position, held against the schedule and the keys of the present run."""

    def __init__(self, fingerprint: Settings, position: Position, schedule: Schedule, keys: DatasetConfig) -> None:
        self.fingerprint, self.position, self._schedule, self._keys = fingerprint, position, schedule, keys

    @cached_property
    def history(self) -> History:
        saved = self.fingerprint
        try:
            history = History.model_validate(saved[HISTORY]) if HISTORY in saved else None
        except ValidationError as error:
            fault = error.errors()[0]
            if fault["type"] == "extra_forbidden":
                raise _unknown_field(".".join(map(str, (HISTORY, *fault["loc"])))) from None
            raise PadlessError(f"The saved history of the run is damaged: {fault['msg']}.") from None
        return self._schedule.completed(history, saved)

    @cached_property
    def corrections(self) -> Corrections:
        """Why today's rules give some rows other tokens than the saved run's."""
        return (
            find_corrections(self._schedule.dataset) if has_earlier_rules(self.fingerprint) else Corrections([], True)
        )

    def changes(self, batch_size_key: str = "global_train_batch_size") -> Changes:
        """Compare the saved run with the present one."""
        saved, schedule = self.fingerprint, self._schedule
        ignored = [BATCH_SIZE, PREPROCESSING_VALUES]
        is_mixed = isinstance(schedule.order, MixedOrder)
        if is_mixed:  # It compares its sources one by one.
            ignored += [DATA, "mix"] if self._keys.is_streamed else [DATA, "mix", HOLDOUT_BY]
        if is_mixed and self._keys.is_streamed and None in (saved.get("seed"), schedule.settings["seed"]):
            ignored.append("seed")  # Without `shuffle` it counts only under some weights, and the history has it.
        refused = setting_changes(saved, schedule.settings, ignored)
        if not (refused or is_mixed):
            refused = shard_changes(saved, schedule.settings, schedule.dataset)
        unknown = saved.keys() - {*schedule.settings, *_OPTIONAL_KEYS}
        if saved.get(RULES, 0) > RULES_VERSION:
            unknown.add(RULES)
        if unknown and not refused:
            raise _unknown_field(min(unknown))
        changes = Changes(refused, [] if refused else self._data_changes())
        # Some of these values may not bear on the rows, so the user can let the run go on.
        values = {name: value for name, value in saved.items() if name == PREPROCESSING_VALUES}
        changes.continuable.extend(setting_changes(values, schedule.settings, [ORDER]))
        if saved[BATCH_SIZE] != schedule.batch_size:
            sizes = [size * self._keys.replication for size in (saved[BATCH_SIZE], schedule.batch_size)]
            # Streaming's other methods make the order of whole batches.
            keeps_order = schedule.settings.get("batching_method", "random") == "random"
            (changes.continuable if keeps_order else changes.refused).insert(0, change(batch_size_key, *sizes))
        return changes

    def resume(self) -> None:
        """Make the schedule go on from the saved run, whose changes the caller has accepted."""
        history = _with_run_id(self.history, self.fingerprint)
        if self._keys.is_streamed and self._keys.packing and self.position.step and self.corrections.causes:
            # Other lengths make other packs, so a place no longer says which rows were seen. The epoch's packs begin
            # again, which loses none.
            again = Stage(self.position, 0, self._schedule.batch_size)
            history = history.model_copy(update={"stages": [*history.stages, again]})
        self._schedule.resume(history, self.position)

    def _data_changes(self) -> list[str]:
        saved, schedule = self.fingerprint, self._schedule
        changes = schedule.mixture_changes(self.history)
        if not schedule.dataset.is_tokenised:
            return [*changes, describe(self.corrections.causes)] if self.corrections.causes else changes
        if changes and saved[DATA] != schedule.settings[DATA] and has_earlier_rules(saved):
            causes = "; ".join(self.corrections.causes) or "see CHANGELOG.md"
            changes.append(
                "If your files are the same, the cause is a correction: the padless that wrote this misread some of "
                f"these rows, and that reading cannot be restored ({causes})."
            )
        return changes


def load_state(state: object, schedule: Schedule, keys: DatasetConfig, wording: Wording) -> SavedRun:
    """Resume the schedule from a loader's state, or refuse with what has changed."""
    afresh = wording.how_to_start_afresh
    if not isinstance(state, Mapping) or STATE_KEY not in state:
        raise stock_checkpoint_error(afresh)
    if state[STATE_KEY] > STATE_VERSION or state["order_version"] > ORDER_VERSION:
        raise PadlessError(f"This checkpoint was written by a later padless. Upgrade to resume it. {afresh}")
    saved = SavedRun(json.loads(state["fingerprint"]), Position(state["epoch"], state["step"]), schedule, keys)
    changes = saved.changes(wording.batch_size_key)
    listed = "".join(f"\n  {line}" for line in (*changes.refused, *changes.continuable))
    if changes.refused:
        raise PadlessError(
            f"This checkpoint cannot resume in the same order, since these have changed:{listed}\nRestore them. "
            "`on_change: continue` serves only another batch size, and other weights, `sources` or `streams`. Streams "
            f"need the default `batching_method` and `sampling_method` for that. {afresh}"
        )
    if changes.continuable and keys.on_change != "continue":
        raise PadlessError(
            f"This checkpoint cannot resume in the same order, since these have changed:{listed}\nRestore them, or "
            "set `on_change: continue` under `dataset`: each source then goes on from where it was, with the new "
            f"batch size and mix. {afresh}"
        )
    saved.resume()
    if changes.continuable:
        first_step = schedule.timeline.steps_before(saved.position) + 1
        warn_once(f"From step {first_step}, the run goes on with these changes:{listed}")
    return saved


def stock_checkpoint_error(how_to_start_afresh: str) -> PadlessError:
    return PadlessError(
        f"This checkpoint comes from a stock loader, whose place in the data does not carry over. {how_to_start_afresh}"
    )


def _unknown_field(name: str) -> PadlessError:
    return PadlessError(
        f"The saved state of the run has the field `{name}`, which this padless does not know, so its order cannot be "
        "kept. Upgrade padless, or restore the file."
    )


def _with_run_id(history: History, fingerprint: Settings) -> History:
    """A run is named by its first settings, as version 1 named an order file, so that it keeps to one such file."""
    if history.run_id:
        return history
    settings = {name: value for name, value in fingerprint.items() if name != OBJECTIVE}
    return history.model_copy(update={"run_id": digest({"order_version": 1, "fingerprint": settings})[:8]})
