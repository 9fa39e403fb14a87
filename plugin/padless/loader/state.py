"""Where a run is in its data, and how a checkpoint holds that."""

import json
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import DistributedSampler

from padless.feeds.feed import describe_changes
from padless.plan.order import ORDER_VERSION
from padless.util.errors import PadlessError

# The keys of the state never change, since a sharded checkpoint is loaded into a template of them.
STATE_VERSION = 1

_AFRESH = (
    "To start the data afresh, name the checkpoint in `load_path`, with a new `save_folder`, and set "
    '`load_weights_only: true`. To keep the optimizer and clock too: `load_ignore_keys: ["state/dataset_state"]`.'
)


class Cursor(DistributedSampler):
    """The next step. It lives in the main process, and moves only when the trainer takes a batch.

    Composer tells the epoch to a `DistributedSampler` alone, hence the base class.
    """

    def __init__(self, dataset: Sized, *, is_evaluation: bool) -> None:
        super().__init__(dataset, num_replicas=1, rank=0, shuffle=False)
        self.epoch, self.step = 0, 0
        self.end = len(dataset)  # Lower under `train_subset_num_batches`.
        self._is_evaluation = is_evaluation
        self._was_placed = self._seeks = False
        self._first = 0

    def set_epoch(self, epoch: int) -> None:
        if not self._is_evaluation:  # For those, Composer passes the training step.
            self.epoch, self.step = epoch, self.step if epoch == self.epoch else 0
            self._was_placed = True

    def seek(self, epoch: int, step: int) -> None:
        self.epoch, self.step = epoch, step
        self._was_placed = self._seeks = True

    def begin(self) -> None:
        """Without a loaded state Composer skips to its own place, so an epoch then opens at its start."""
        if not (self._was_placed or self._is_evaluation) and self.step >= self.end:
            self.epoch, self.step = self.epoch + 1, 0
        elif not self._seeks:
            self.step = 0
        self._first, self._was_placed = self.step, False
        self._seeks &= self.step < self.end

    def advance(self) -> None:
        self.step += 1
        self._seeks &= self.step < self.end

    def __iter__(self) -> Iterator[tuple[int, int]]:
        epoch = self.epoch
        return ((epoch, step) for step in range(self._first, self.end))


def save_state(cursor: Cursor, fingerprint: dict[str, Any], samples_in_epoch: int | None) -> dict[str, Any]:
    is_between_epochs = samples_in_epoch == 0 and cursor.step >= cursor.end
    epoch, step = (cursor.epoch + 1, 0) if is_between_epochs else (cursor.epoch, cursor.step)
    return {
        "padless_state_version": STATE_VERSION,
        "order_version": ORDER_VERSION,
        "epoch": epoch,
        "step": step,
        "fingerprint": json.dumps(fingerprint),
    }


def load_state(cursor: Cursor, fingerprint: dict[str, Any], state: Any) -> None:
    if not isinstance(state, dict) or "padless_state_version" not in state:
        raise stock_checkpoint_error()
    if state["padless_state_version"] > STATE_VERSION or state["order_version"] > ORDER_VERSION:
        raise PadlessError(f"This checkpoint was written by a later padless. Upgrade to resume it. {_AFRESH}")
    changes = describe_changes(json.loads(state["fingerprint"]), fingerprint)
    if changes:
        raise PadlessError(
            f"This checkpoint cannot resume in the same order: {changes}. Restore what changed. {_AFRESH}"
        )
    cursor.seek(state["epoch"], state["step"])


def stock_checkpoint_error() -> PadlessError:
    return PadlessError(
        f"This checkpoint comes from a stock loader, whose place in the data does not carry over. {_AFRESH}"
    )
