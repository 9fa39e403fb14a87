"""What a loader must do to the `Trainer` that reads it, for a run to be exact.

Composer hands a loader nothing, and a callback could be forgotten, so the loader finds the trainer among its callers.
"""

import sys
from types import FrameType

import torch
from composer import Trainer
from composer.core import Callback, State
from composer.loggers import Logger
from composer.utils import reproducibility

from padless.batches.tally import TALLY
from padless.composer.pairing import leaking_pair_error
from padless.loader.state import Cursor
from padless.util.errors import notice


def calling_trainer() -> Trainer | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is Trainer._iter_dataloader.__code__:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def check_model_reads_flat_rows(trainer: Trainer) -> None:
    """A `HuggingFaceModel` drops the keys that it does not list. What any other model does is its author's affair."""
    model = trainer._original_model
    if "cu_seq_lens_q" not in getattr(model, "model_forward_args", ["cu_seq_lens_q"]):
        raise leaking_pair_error(type(model).__name__)


def begin_training_epoch(trainer: Trainer, cursor: Cursor, steps_per_epoch: int) -> None:
    state = trainer.state
    # Composer counts `train_subset_num_batches` from wherever a resumed epoch begins.
    cursor.end = min(steps_per_epoch, int(state.dataloader_len))
    # Mid-epoch, it restores the random generators only for a loader whose batches it replays.
    if "train" in state.dataset_resumption and trainer._rng_state is not None:
        reproducibility.load_rng_state(trainer._rng_state)
        trainer._rng_state = None
    if not any(isinstance(each, _FiniteFillerLoss) for each in state.callbacks):
        state.callbacks.append(_FiniteFillerLoss())
    if not trainer.accumulate_train_batch_on_tokens:
        notice("Without `accumulate_train_batch_on_tokens`, the gradient depends on how a step is split. Turn it on.")


class _FiniteFillerLoss(Callback):
    """A stock model's mean over no targets is NaN, which would spoil the logged loss."""

    def after_loss(self, state: State, logger: Logger) -> None:
        tally = state.batch.get(TALLY) if isinstance(state.batch, dict) else None
        if tally is not None and not any(tally.targets) and isinstance(state.loss, torch.Tensor):
            state.loss = torch.nan_to_num(state.loss)
