"""Every use of Composer's private attributes, and of torchmetrics'. They are why Composer's version is pinned."""

import weakref
from typing import Any

from composer import Trainer
from composer.core import State
from composer.models import HuggingFaceModel
from composer.trainer.trainer import TrainerMode
from composer.utils import reproducibility

from padless.model.patching import patched_attributes
from padless.util.callers import caller_variables


class CallingTrainer:
    """Composer hands a loader nothing, and a callback could be forgotten, so the loader finds it among its callers."""

    def __init__(self, trainer: Trainer, *, is_training: bool, has_reset_time: bool) -> None:
        self._trainer = weakref.ref(trainer)  # A loader that outlives its trainer must not keep the model.
        self.is_training, self.has_reset_time = is_training, has_reset_time

    @classmethod
    def find(cls) -> "CallingTrainer | None":
        """That reads the loader."""
        reading = caller_variables(Trainer._iter_dataloader)
        return cls._of(reading["self"], is_training=reading["trainer_mode"] == TrainerMode.TRAIN) if reading else None

    @classmethod
    def opening_an_epoch(cls) -> "CallingTrainer | None":
        """Of training. It calls the sampler's `set_epoch` before it looks at the loader's length."""
        training = None if caller_variables(Trainer._eval_loop) else caller_variables(Trainer._train_loop)
        return cls._of(training["self"], is_training=True) if training else None

    @classmethod
    def _of(cls, trainer: Trainer, *, is_training: bool) -> "CallingTrainer":
        has_reset_time = bool((caller_variables(Trainer.fit) or {}).get("reset_time"))
        return cls(trainer, is_training=is_training, has_reset_time=has_reset_time)

    @property
    def is_alive(self) -> bool:
        return self._trainer() is not None

    @property
    def trainer(self) -> Any:
        return self._trainer()

    @property
    def state(self) -> State:
        return self.trainer.state

    @property
    def model(self) -> Any:
        """Without DDP."""
        return self.trainer._original_model

    @property
    def has_trained_a_step(self) -> bool:
        """In this call of `fit`."""
        return self.trainer.first_train_batch_complete

    def leave_seeking_to_the_loader(self) -> None:
        """Composer would read up to its clock's place, and restore the random generators only if it did."""
        self.state.dataset_resumption["train"] = True
        if self.trainer._rng_state is not None:
            reproducibility.load_rng_state(self.trainer._rng_state)
            self.trainer._rng_state = None

    def keep_out_of_memory_hooks(self) -> None:
        """Under `auto`, FSDP's ranks tell each other of an overflow through hooks, without which one deadlocks.

        Composer removes them after three clean steps, since it takes all steps to be one size.
        """
        self.trainer.num_consecutive_non_OOM_batches = 0


class AnyConfigModel(HuggingFaceModel):
    """A multimodal model keeps the size of its vocabulary in its text config, where Composer does not look."""

    def _check_tokenizer_and_maybe_resize_embeddings(self, allow_embedding_resizing: bool) -> None:
        with patched_attributes((self, "config", self.config.get_text_config())):
            super()._check_tokenizer_and_maybe_resize_embeddings(allow_embedding_resizing)


def unwrapped_model(state: State) -> Any:
    model = state.model.module if state.is_model_ddp else state.model
    return getattr(model, "_orig_mod", model)


def add_to_metric(metric: Any, **sums: Any) -> None:
    """An update of a metric whose state is sums, by those sums."""
    for name, value in sums.items():
        setattr(metric, name, getattr(metric, name) + value.to(metric.device))
    metric._update_count += 1
    metric._computed = None
