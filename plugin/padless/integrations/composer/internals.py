"""Every use of Composer's private attributes, and of torchmetrics'. They are why Composer's version is pinned."""

import inspect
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


def subset_being_given() -> int | None:
    """`train_subset_num_batches`, or 0 for none, if a trainer that is being told of it is among the callers.

    It cannot be read afterwards, since `dataloader_len` is the lesser of that and the loader's length.
    """
    given = caller_variables(Trainer.fit) or caller_variables(Trainer.__init__)
    if not given or (given["train_subset_num_batches"] is None and given["train_dataloader"] is None):
        return None
    return max(0, int(given["train_subset_num_batches"] or 0))


def schedules_of(state: State) -> list[Any]:
    """Composer's own schedulers, which it has wrapped in torch's, and those within them."""
    functions = (function for each in state.schedulers for function in getattr(each, "lr_lambdas", ()))
    found = [inspect.getclosurevars(each).nonlocals.get("scheduler") for each in filter(inspect.isfunction, functions)]
    found = [each for each in found if hasattr(each, "__dict__")]
    return found + [part for each in found for part in vars(each).values() if hasattr(part, "t_max")]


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
