"""Where a run is in its data, and how a checkpoint holds that."""

import json
from typing import Any, NamedTuple

from padless.feeds.feed import describe_changes
from padless.plan.order import ORDER_VERSION
from padless.util.errors import PadlessError

# The keys of the state never change, since a sharded checkpoint is loaded into a template of them.
STATE_VERSION = 1


class Position(NamedTuple):
    """The next step. Both count from 0."""

    epoch: int = 0
    step: int = 0


def save_state(position: Position, fingerprint: dict[str, Any]) -> dict[str, Any]:
    return {
        "padless_state_version": STATE_VERSION,
        "order_version": ORDER_VERSION,
        "epoch": position.epoch,
        "step": position.step,
        "fingerprint": json.dumps(fingerprint),
    }


def load_state(state: Any, fingerprint: dict[str, Any], how_to_start_afresh: str) -> Position:
    if not isinstance(state, dict) or "padless_state_version" not in state:
        raise stock_checkpoint_error(how_to_start_afresh)
    if state["padless_state_version"] > STATE_VERSION or state["order_version"] > ORDER_VERSION:
        raise PadlessError(
            f"This checkpoint was written by a later padless. Upgrade to resume it. {how_to_start_afresh}"
        )
    if changes := describe_changes(json.loads(state["fingerprint"]), fingerprint):
        raise PadlessError(
            f"This checkpoint cannot resume in the same order: {changes}. Restore what changed. {how_to_start_afresh}"
        )
    return Position(state["epoch"], state["step"])


def stock_checkpoint_error(how_to_start_afresh: str) -> PadlessError:
    return PadlessError(
        f"This checkpoint comes from a stock loader, whose place in the data does not carry over. {how_to_start_afresh}"
    )
