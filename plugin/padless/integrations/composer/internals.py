"""Every use of Composer's private attributes, and of torchmetrics'. They are why Composer's version is pinned."""

import inspect
import weakref
from typing import NamedTuple

from composer import Trainer
from composer.core import State
from composer.models import ComposerModel, HuggingFaceModel
from composer.optim import ComposerScheduler
from composer.trainer.trainer import TrainerMode
from composer.utils import reproducibility
from torch import Tensor
from torchmetrics import Metric

from padless.model.patching import patched_attributes
from padless.util.callers import caller_variables


class CallingTrainer:
    """This is the trainer that a loader finds among its callers.

    Composer hands a loader nothing, and a user could forget a callback.
    """

    def __init__(self, trainer: Trainer, *, is_training: bool, has_reset_time: bool) -> None:
        self._trainer = weakref.ref(trainer)  # A loader that outlives its trainer must not keep the model.
        self.is_training, self.has_reset_time = is_training, has_reset_time

    @classmethod
    def find(cls) -> "CallingTrainer | None":
        """Return the trainer that is reading the loader, if one is."""
        variables = caller_variables(Trainer._iter_dataloader)
        if not variables:
            return None
        return cls._of(variables["self"], is_training=variables["trainer_mode"] == TrainerMode.TRAIN)

    @classmethod
    def opening_an_epoch(cls) -> "CallingTrainer | None":
        """Return the trainer that is starting an epoch of training, if one is.

        It calls the sampler's `set_epoch` before it looks at the loader's length.
        """
        if caller_variables(Trainer._eval_loop):
            return None
        variables = caller_variables(Trainer._train_loop)
        return cls._of(variables["self"], is_training=True) if variables else None

    @classmethod
    def _of(cls, trainer: Trainer, *, is_training: bool) -> "CallingTrainer":
        fit_variables = caller_variables(Trainer.fit) or {}
        has_reset_time = bool(fit_variables.get("reset_time"))
        return cls(trainer, is_training=is_training, has_reset_time=has_reset_time)

    @property
    def is_alive(self) -> bool:
        return self._trainer() is not None

    @property
    def trainer(self) -> Trainer:
        """This is Composer's trainer, for as long as it `is_alive`."""
        return self._trainer()

    @property
    def state(self) -> State:
        return self.trainer.state

    @property
    def model(self) -> ComposerModel:
        """This is the trainer's model, without DDP around it."""
        return self.trainer._original_model

    @property
    def has_trained_a_step(self) -> bool:
        """Say whether the current call of `fit` has finished a step."""
        return self.trainer.first_train_batch_complete

    def leave_seeking_to_the_loader(self) -> None:
        """Keep Composer from reading up to its clock's place.

        It restores the random generators only after doing so, so that is done here.
        """
        self.state.dataset_resumption["train"] = True
        if self.trainer._rng_state is not None:
            reproducibility.load_rng_state(self.trainer._rng_state)
            self.trainer._rng_state = None

    def keep_out_of_memory_hooks(self) -> None:
        """Keep the hooks through which, under `auto`, FSDP's ranks tell each other of an overflow.

        Without them, a rank deadlocks. Composer removes them after three clean steps, since it takes all steps to be
        one size.
        """
        self.trainer.num_consecutive_non_OOM_batches = 0


class TrainerFlags(NamedTuple):
    """These are arguments of `Trainer` that it does not keep."""

    save_overwrite: bool
    autoresume: bool


def trainer_flags() -> TrainerFlags:
    """Return the flags of the trainer that is being built among the callers. Without one, they are off."""
    given = caller_variables(Trainer.__init__) or {}
    return TrainerFlags(bool(given.get("save_overwrite")), bool(given.get("autoresume")))


def evaluated_metrics() -> list[Metric] | None:
    """Return the metrics of the evaluator that is running among the callers, if one is. A model is not told them."""
    variables = caller_variables(Trainer._eval_loop)
    return list(variables["metrics"].values()) if variables else None


def subset_being_given() -> int | None:
    """Return `train_subset_num_batches`, or 0 for none, if a trainer that is being told of it is among the callers.

    It cannot be read afterwards, since `dataloader_len` is the lesser of that and the loader's length.
    """
    given = caller_variables(Trainer.fit) or caller_variables(Trainer.__init__)
    if not given:
        return None
    subset = given["train_subset_num_batches"]
    if subset is None and given["train_dataloader"] is None:
        return None
    return max(0, int(subset or 0))


def schedules_of(state: State) -> list[ComposerScheduler]:
    """Return Composer's own schedulers, which it has wrapped in torch's, and the schedulers within them."""
    schedulers = []
    for wrapper in state.schedulers:
        for function in getattr(wrapper, "lr_lambdas", ()):
            if not inspect.isfunction(function):
                continue
            scheduler = inspect.getclosurevars(function).nonlocals.get("scheduler")
            if hasattr(scheduler, "__dict__"):
                schedulers.append(scheduler)
    nested = [part for scheduler in schedulers for part in vars(scheduler).values() if hasattr(part, "t_max")]
    return schedulers + nested


class AnyConfigModel(HuggingFaceModel):
    """A multimodal model keeps the size of its vocabulary in its text config, where Composer does not look."""

    def _check_tokenizer_and_maybe_resize_embeddings(self, allow_embedding_resizing: bool) -> None:
        with patched_attributes((self, "config", self.config.get_text_config())):
            super()._check_tokenizer_and_maybe_resize_embeddings(allow_embedding_resizing)


def unwrapped_model(state: State) -> ComposerModel:
    """Return the trainer's model without the wrappers of DDP and `torch.compile`."""
    model = state.model.module if state.is_model_ddp else state.model
    return getattr(model, "_orig_mod", model)


def add_to_metric(metric: Metric, **sums: Tensor) -> None:
    """Update a metric whose state is sums, by adding to each of them by name."""
    for name, value in sums.items():
        setattr(metric, name, getattr(metric, name) + value.to(metric.device))
    metric._update_count += 1
    metric._computed = None
