"""What a run needs from a callback to be exact. Foundry runs get it without asking."""

from typing import Any

import torch
from composer.core import Callback, State
from composer.loggers import Logger
from composer.utils import reproducibility

from padless.batches.tally import TALLY
from padless.loader import Loader

__all__ = ["RunSupport"]


class RunSupport(Callback):
    """Restores the random generators after a mid-epoch resume, which Composer skips for a loader that seeks.

    It also keeps `train_subset_num_batches` true across a resume, and a stock model's logged loss finite on filler.
    """

    def __init__(self) -> None:
        self._loaded_generators: tuple[Any, ...] | None = None

    def state_dict(self) -> dict[str, Any]:
        # A tuple is one entry of a sharded checkpoint, whatever the number of ranks.
        return {"generators": tuple(reproducibility.get_rng_state())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded_generators = state["generators"]

    def fit_start(self, state: State, logger: Logger) -> None:
        if isinstance(state.train_dataloader, Loader) and state.dataloader_len is not None:
            steps = state.train_dataloader.dataset
            steps.cursor.end = min(len(steps), int(state.dataloader_len))

    def before_dataloader(self, state: State, logger: Logger) -> None:
        generators, self._loaded_generators = self._loaded_generators, None
        if generators and state.timestamp.batch_in_epoch > 0 and "train" in state.dataset_resumption:
            reproducibility.load_rng_state(list(generators))

    def after_loss(self, state: State, logger: Logger) -> None:
        tally = state.batch.get(TALLY) if isinstance(state.batch, dict) else None
        if tally is not None and not any(tally.targets) and isinstance(state.loss, torch.Tensor):
            state.loss = torch.nan_to_num(state.loss)  # The mean over no targets.
