"""Where a run is in its data, and how a checkpoint holds that."""

import json
from typing import Any, NamedTuple

from padless.batching.timeline import Position
from padless.feeds.feed import Feed
from padless.order.shuffle import ORDER_VERSION
from padless.util.errors import PadlessError, warn_once

# The keys of the state never change, since a sharded checkpoint is loaded into a template of them.
STATE_VERSION = 1


class Wording(NamedTuple):
    """What a message calls things, under one host."""

    batch_size_key: str
    how_to_start_afresh: str


def save_state(position: Position, fingerprint: dict[str, Any]) -> dict[str, Any]:
    return {
        "padless_state_version": STATE_VERSION,
        "order_version": ORDER_VERSION,
        "epoch": position.epoch,
        "step": position.step,
        "fingerprint": json.dumps(fingerprint, separators=(",", ":")),
    }


def load_state(state: Any, feed: Feed, wording: Wording) -> Position:
    """The feed goes on from there."""
    afresh = wording.how_to_start_afresh
    if not isinstance(state, dict) or "padless_state_version" not in state:
        raise stock_checkpoint_error(afresh)
    if state["padless_state_version"] > STATE_VERSION or state["order_version"] > ORDER_VERSION:
        raise PadlessError(f"This checkpoint was written by a later padless. Upgrade to resume it. {afresh}")
    saved, position = json.loads(state["fingerprint"]), Position(state["epoch"], state["step"])
    changes = feed.changes_since(saved, wording.batch_size_key)
    listed = "".join(f"\n  {each}" for each in (*changes.others, *changes.continuable))
    if changes.others:
        raise PadlessError(
            f"This checkpoint cannot resume in the same order, since these have changed:{listed}\nRestore them. "
            "`on_change: continue` serves only another batch size, and with prepared data other weights or sources. "
            f"{afresh}"
        )
    if changes.continuable and feed.config.dataset.on_change != "continue":
        raise PadlessError(
            f"This checkpoint cannot resume in the same order, since these have changed:{listed}\nRestore them, or "
            "set `on_change: continue` under `dataset`: each source then goes on from where it was, with the new "
            f"batch size and mix. {afresh}"
        )
    feed.resume(saved, position)
    if changes.continuable:
        warn_once(f"From step {feed.timeline.steps_before(position) + 1}, the run goes on with these changes:{listed}")
    return position


def stock_checkpoint_error(how_to_start_afresh: str) -> PadlessError:
    return PadlessError(
        f"This checkpoint comes from a stock loader, whose place in the data does not carry over. {how_to_start_afresh}"
    )
