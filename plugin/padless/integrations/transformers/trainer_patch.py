"""The patch of one trainer. It stands in for a few methods of that object, and leaves the class alone."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer

from padless.integrations.transformers import trl_internals
from padless.integrations.transformers.advice import advise
from padless.integrations.transformers.labelled_logits import logits_at_labels
from padless.integrations.transformers.rows import Inputs, StepRows
from padless.model.padded.model_patch import ModelPatch, patch_model, patch_of, unpatch_model
from padless.model.scorer import Sharing
from padless.util.errors import PadlessError, warn_once

if TYPE_CHECKING:
    from transformers.trainer_utils import EvalLoopOutput

_PATCH = "_padless_patch"  # The attribute of a trainer that holds its patch.
_ADVISED_STEPS = 8  # Only a run's first steps are searched for savings that it misses.

_Method = Callable[..., Any]  # A trainer's own method, whose signature depends on the version and the subclass.


class TrainerPatch:
    """Keeps a trainer's models patched, regroups its microbatches, and adds the counts of tokens to its logs."""

    def __init__(self, trainer: Trainer, share_prefixes: Sharing) -> None:
        self._trainer, self._share_prefixes = trainer, share_prefixes
        self._is_known_trl = trl_internals.is_known_trainer(trainer)
        self._regrouper = trl_internals.Regrouper(trainer) if trl_internals.scatters_completions(trainer) else None
        self._known_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._stock: dict[str, _Method] = {}
        self._replaced: dict[str, _Method] = {}  # Stock methods that were attributes of the object itself.
        self._steps_begun = 0
        self._unadvised_step: list[Inputs] = []
        self._has_stock_prediction = self._has_stock("prediction_step")
        self._is_loss_alone_read = False
        # Each of these holds the tokens fed and the tokens computed.
        self._step_counts = np.zeros(2, np.int64)  # On this rank.
        self._unlogged_counts: Tensor | None = None  # On all ranks.

    def install(self) -> None:
        """Patch the trainer's models, and take the place of its methods."""
        self._patch_new_models()
        trainer = self._trainer
        names = ["get_batch_samples", "training_step", "_prepare_inputs", "evaluation_loop", "prediction_step", "log"]
        if self._has_stock("compute_loss"):
            names.append("compute_loss")
        self._replaced = {name: vars(trainer)[name] for name in names if name in vars(trainer)}
        self._stock = {name: getattr(trainer, name) for name in names}
        vars(trainer).update({name: getattr(self, name) for name in names}, **{_PATCH: self})

    def remove(self) -> None:
        """Give the trainer its methods back."""
        attributes = vars(self._trainer)
        for name in (*self._stock, _PATCH):
            attributes.pop(name, None)
        attributes.update(self._replaced)

    def _has_stock(self, name: str) -> bool:
        return getattr(getattr(self._trainer, name), "__func__", None) is getattr(Trainer, name)

    def _patch_new_models(self) -> None:
        """Patch the models that were not there before, such as the one that `model_init` makes for each run."""
        for model in _models_of(self._trainer):
            if model not in self._known_models:
                patch_model(model, self._share_prefixes)
                self._known_models.add(model)

    def _count_tokens(self) -> np.ndarray:
        patches = {patch_of(model) for model in _models_of(self._trainer)}
        counts = [(patch.counts.fed, patch.counts.computed) for patch in patches if patch]
        return np.array(counts, np.int64).reshape(-1, 2).sum(0)

    def _sum_over_ranks(self, counts: np.ndarray) -> Tensor:
        accelerator = self._trainer.accelerator
        return accelerator.reduce(torch.tensor(counts, device=accelerator.device), "sum")

    def _scoring_labels_alone(self) -> contextlib.AbstractContextManager[None]:
        return trl_internals.scoring_labels_alone(self._trainer) if self._is_known_trl else contextlib.nullcontext()

    def get_batch_samples(self, *args: object, **kwargs: object) -> tuple[list[Inputs], object]:
        """Begin an optimizer step. The last one of an epoch may have fewer microbatches than the others."""
        microbatches, item_count = self._stock["get_batch_samples"](*args, **kwargs)
        self._steps_begun += 1
        if self._regrouper:
            self._regrouper.begin_step(len(microbatches))
        elif self._steps_begun <= _ADVISED_STEPS:
            self._unadvised_step = list(microbatches)
        return microbatches, item_count

    def training_step(self, *args: object, **kwargs: object) -> Tensor:
        """Train on one microbatch, and count its tokens."""
        self._patch_new_models()
        before = self._count_tokens()
        with self._scoring_labels_alone():
            loss = self._stock["training_step"](*args, **kwargs)
        self._step_counts += self._count_tokens() - before
        # All ranks end a step together, whereas one of them may call `log` alone.
        if self._trainer.accelerator.sync_gradients:
            counts = self._sum_over_ranks(self._step_counts)
            self._unlogged_counts = counts if self._unlogged_counts is None else self._unlogged_counts + counts
            self._step_counts = np.zeros(2, np.int64)
        return loss

    def _prepare_inputs(self, *args: object, **kwargs: object) -> Inputs:
        """Return the next microbatch. The model is in its mode by now, so its dropout can be seen."""
        trainer = self._trainer
        inputs = self._stock["_prepare_inputs"](*args, **kwargs)
        policy = patch_of(trainer.model) if trainer.model.training else None
        if policy is None or not self._share_prefixes:
            return inputs
        if self._regrouper:
            return self._regrouper.next_microbatch(inputs, policy, gives_advice=self._steps_begun <= _ADVISED_STEPS)
        microbatches, self._unadvised_step = self._unadvised_step, []
        if rows := StepRows.of_padded(microbatches):
            advise(trainer.args, policy, rows)
        return inputs

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: object = None
    ) -> object:
        """Run `Trainer.compute_loss`, with logits only at the labels where nobody will see them."""
        with self._fewest_logits(inputs, return_outputs) as model_inputs:
            return self._stock["compute_loss"](model, model_inputs, return_outputs, num_items_in_batch)

    @contextlib.contextmanager
    def _fewest_logits(self, inputs: Inputs, return_outputs: bool) -> Iterator[Inputs]:
        trainer = self._trainer
        are_logits_read = (
            (return_outputs and not self._is_loss_alone_read)
            or trainer.label_smoother is not None
            or trainer.compute_loss_func is not None
        )
        # Liger has a loss of its own, and a compiled model would be compiled again for each number of labels.
        is_forward_replaced = trainer.args.use_liger_kernel or trainer.args.torch_compile
        policy: ModelPatch | None = patch_of(trainer.model)
        if policy is None or are_logits_read or is_forward_replaced:
            yield inputs
            return
        with logits_at_labels(trainer.accelerator.unwrap_model(trainer.model), policy, inputs) as model_inputs:
            yield model_inputs

    def evaluation_loop(self, *args: object, **kwargs: object) -> "EvalLoopOutput":
        """Evaluate, and add the counts to the metrics, under the prefix that the others have."""
        self._patch_new_models()
        before = self._count_tokens()
        output = self._stock["evaluation_loop"](*args, **kwargs)
        metrics = _metrics(self._sum_over_ranks(self._count_tokens() - before))
        prefix = args[4] if len(args) > 4 else kwargs.get("metric_key_prefix", "eval")
        if output.metrics is not None:
            output.metrics.update({f"{prefix}_{name}": value for name, value in metrics.items()})
        return output

    def prediction_step(
        self, model: nn.Module, inputs: Inputs, prediction_loss_only: bool, *args: object, **kwargs: object
    ) -> object:
        """Evaluate one batch. Trainer asks `compute_loss` for the outputs even where it then drops them."""
        self._is_loss_alone_read = bool(prediction_loss_only) and self._has_stock_prediction
        try:
            with self._scoring_labels_alone():
                return self._stock["prediction_step"](model, inputs, prediction_loss_only, *args, **kwargs)
        finally:
            self._is_loss_alone_read = False

    def log(self, logs: dict[str, float], *args: object, **kwargs: object) -> None:
        """Log, and beside a training loss also the tokens since the last one."""
        if self._unlogged_counts is not None and ("loss" in logs or "train_loss" in logs):
            logs.update(_metrics(self._unlogged_counts))
            self._unlogged_counts = None
        self._stock["log"](logs, *args, **kwargs)


def patch_trainer(trainer: Trainer, share_prefixes: Sharing) -> None:
    """Patch a trainer and its models. A second call replaces the first."""
    _check_is_trainer(trainer)
    _check_can_run(trainer)
    if version := trl_internals.unknown_version(trainer):
        warn_once(
            f"padless knows the trainers of TRL {trl_internals.KNOWN_VERSION}, and this is TRL {version}, so it "
            "patches the models alone. The results are the same, but a prompt's completions are not brought into one "
            "microbatch, and fewer tokens may be saved."
        )
    patch_model(trainer.model, share_prefixes)  # If this is refused, an earlier patch stays as it is.
    if earlier := vars(trainer).get(_PATCH):
        earlier.remove()
    TrainerPatch(trainer, share_prefixes).install()


def unpatch_trainer(trainer: Trainer) -> None:
    """Undo `patch_trainer`."""
    _check_is_trainer(trainer)
    if patch := vars(trainer).get(_PATCH):
        patch.remove()
    for model in _models_of(trainer):
        unpatch_model(model)


def _check_is_trainer(trainer: object) -> None:
    if not isinstance(trainer, Trainer):
        raise PadlessError(
            "`padless.patch` takes a model of transformers, or a trainer of transformers or TRL, not "
            f"{type(trainer).__name__}."
        )


def _check_can_run(trainer: Trainer) -> None:
    if trainer.args.n_gpu > 1:
        raise PadlessError(
            f"This process sees {trainer.args.n_gpu} GPUs, so Trainer would copy the model with `nn.DataParallel`, "
            "under which padless cannot run. Start a process for each GPU with `torchrun` or `accelerate launch`, or "
            "choose one GPU with `CUDA_VISIBLE_DEVICES`."
        )
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if getattr(parallelism, "cp_enabled", False) or getattr(parallelism, "sp_enabled", False):
        raise PadlessError(
            "Context and sequence parallelism give each rank a part of every row, and padless needs whole rows. "
            "Set `cp_size` and `sp_size` to 1, or leave out `padless.patch`."
        )


def _models_of(trainer: Trainer) -> list[nn.Module]:
    """Return the policy, and those of the trainer's other models that padless can run."""
    others = [model for model in trl_internals.other_models(trainer) if _is_causal(model)]
    return [trainer.model, *others]


def _is_causal(model: nn.Module) -> bool:
    """Tell a decoder of transformers, which may be wrapped, from an encoder or a module of the user's own."""
    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None or inner.config.is_encoder_decoder:
        return False
    config = inner.config.get_text_config()
    if getattr(config, "is_causal", True) is False or getattr(config, "use_bidirectional_attention", False) is True:
        return False
    return inner.can_generate() or any(getattr(module, "is_causal", False) for module in inner.modules())


def _metrics(counts: Tensor) -> dict[str, float]:
    fed, computed = counts.tolist()
    if not computed:
        return {}
    return {"padless/tokens_fed": fed, "padless/tokens_computed": computed, "padless/token_ratio": fed / computed}
