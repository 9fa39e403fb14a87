"""All that padless relies on of TRL's internals. It never imports TRL: a trainer of TRL has done that.

To support another version, read its trainers for each name that this file uses, then change `KNOWN_VERSION`.
"""

import contextlib
import sys
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from padless.batching.prefixes import LEAST_SAVING
from padless.integrations.transformers.advice import WORTH_A_CHANGE, advise
from padless.integrations.transformers.rows import Inputs, StepRows
from padless.model.padded.model_patch import ModelPatch
from padless.model.patching import patched_attributes
from padless.util.errors import warn_once

if TYPE_CHECKING:
    from transformers import Trainer

KNOWN_VERSION = "1.20"

# These trainers shuffle what they generate, and keep it as `_buffered_inputs`, a list of microbatches.
_SCATTERING_TRAINERS = ("GRPOTrainer", "RLOOTrainer", "DistillationTrainer")
# GRPO's losses that are sums over rows, divided by a number that is the same for every microbatch.
_LOSSES_BY_ROW = ("grpo", "sapo", "dr_grpo", "dapo", "cispo", "vespo", "luspo")
# Each microbatch has these cut to its longest completion. The value is what TRL pads with, but for the token ids.
_COMPLETION_COLUMNS = {
    "completion_ids": None,
    "completion_mask": 0,
    "old_per_token_logps": 0.0,
    "ref_per_token_logps": 0.0,
    "sampling_per_token_logps": 0.0,
    "sampling_mask": -1,
    "tool_mask": 1,
}
# Beside images, microbatches have lists of other lengths than their rows', and their calls share nothing anyway.
_IMAGE_KEYS = ("pixel_values", "num_images", "token_type_ids", "mm_token_type_ids")
# In these modules, `_use_triton` decides nothing but whether positions without a label are left out of the head.
_MODULES_WITH_HEADS = ("trl.trainer.utils", "trl.trainer.distillation_trainer")


def _trl_classes(trainer: "Trainer") -> list[type]:
    return [base for base in type(trainer).__mro__ if base.__module__.startswith("trl.")]


def unknown_version(trainer: "Trainer") -> str | None:
    """Return TRL's version if this is one of its trainers, and padless does not know that version."""
    if not _trl_classes(trainer):
        return None
    version = str(getattr(sys.modules["trl"], "__version__", "of no version"))
    return None if version.split(".")[:2] == KNOWN_VERSION.split(".") else version


def is_known_trainer(trainer: "Trainer") -> bool:
    """Tell whether this is a trainer of the TRL that padless knows."""
    return bool(_trl_classes(trainer)) and unknown_version(trainer) is None


def _scattering_class(trainer: "Trainer") -> type | None:
    stable_classes = [base for base in _trl_classes(trainer) if base.__module__.startswith("trl.trainer.")]
    return next((base for base in stable_classes if base.__name__ in _SCATTERING_TRAINERS), None)


def scatters_completions(trainer: "Trainer") -> bool:
    """Tell whether this is a trainer whose microbatches `Regrouper` can rearrange."""
    return is_known_trainer(trainer) and _scattering_class(trainer) is not None


def other_models(trainer: "Trainer") -> list[nn.Module]:
    """Return a trainer's reference, teacher and reward models, in any version of TRL."""
    candidates: list[object] = []
    for name in ("ref_model", "teacher_model", "teacher_models", "reward_funcs"):
        value = getattr(trainer, name, None)
        if isinstance(value, dict):
            value = list(value.values())
        candidates += value if isinstance(value, list | tuple) else [value]
    return [candidate for candidate in candidates if isinstance(candidate, nn.Module)]


def scoring_labels_alone(trainer: "Trainer") -> contextlib.AbstractContextManager[None]:
    """Return a context in which TRL's heads leave out positions without a label, as they do on a GPU.

    Elsewhere TRL scores every position, for devices that need fixed shapes. A tree has no fixed shape anyway.
    """
    if trainer.accelerator.device.type not in ("cpu", "mps"):
        return contextlib.nullcontext()
    modules = [sys.modules[name] for name in _MODULES_WITH_HEADS if name in sys.modules]
    return patched_attributes(*[(module, "_use_triton", lambda device: True) for module in modules])


class Regrouper:
    """Hands out a trainer's microbatches with their rows rearranged, so that a prompt's completions meet.

    Rows move only among the microbatches that are left of the present optimizer step, so every step trains on the
    rows that it would have trained on. The trainer's buffer stays as it is.
    """

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._has_own_preparation = self._is_overridden("_prepare_inputs")  # The patch takes this method's place.
        self._microbatch_count = 0
        self._first_step: int | None = None  # TRL's `_step` counts microbatches.
        self._planned: dict[int, Inputs] = {}  # By that count.
        self._planned_buffer: list[Inputs] | None = None

    def begin_step(self, microbatch_count: int) -> None:
        """Note that an optimizer step of this many microbatches begins."""
        self._microbatch_count, self._first_step, self._planned = microbatch_count, None, {}

    def next_microbatch(self, stock_inputs: Inputs, policy: ModelPatch, *, gives_advice: bool) -> Inputs:
        """Return the microbatch to train on in the place of the one that the trainer has just prepared."""
        step, buffer = self._trainer._step, self._trainer._buffered_inputs
        if self._first_step is None:  # On resuming, TRL sets its count only while it prepares the first microbatch.
            self._first_step = step
        microbatches_left = self._first_step + self._microbatch_count - step
        if microbatches_left < 1 or not buffer:  # This is not the trainer's own loop, or not TRL's own preparation.
            return stock_inputs
        if step not in self._planned or buffer is not self._planned_buffer:
            planned = self._plan(self._upcoming(microbatches_left), policy, gives_advice)
            self._planned, self._planned_buffer = dict(enumerate(planned, step)), buffer
        return stock_inputs if self._has_own_preparation else self._planned[step]

    def _is_overridden(self, name: str) -> bool:
        function = getattr(getattr(self._trainer, name), "__func__", None)
        return function is not getattr(_scattering_class(self._trainer), name)

    def _upcoming(self, microbatches_left: int) -> list[Inputs]:
        """Return the next microbatches, up to the end of the optimizer step or of the buffer's use, and none twice."""
        trainer = self._trainer
        buffer = trainer._buffered_inputs
        generate_every = len(buffer) * getattr(trainer, "num_iterations", 1)
        count = min(microbatches_left, generate_every - trainer._step % generate_every, len(buffer))
        return [buffer[(trainer._step + ahead) % len(buffer)] for ahead in range(count)]

    def _plan(self, microbatches: list[Inputs], policy: ModelPatch, gives_advice: bool) -> list[Inputs]:
        if any(key in microbatches[0] for key in _IMAGE_KEYS):
            return microbatches
        rows = _rows_of(microbatches)
        arrangement = rows.by_prefix()
        saving = rows.saving(arrangement, rows.as_given)
        obstacle = self._why_rows_must_stay(microbatches, policy)
        if obstacle and saving > LEAST_SAVING:
            warn_once(
                f"A prompt's completions stay in the microbatches that TRL scatters them over, since {obstacle}. "
                f"Bringing them together would save {saving:.0%} of the tokens that this step computes.",
                "scattered completions",
            )
        if gives_advice:
            advise(self._trainer.args, policy, rows, rows.as_given if obstacle else arrangement)
            self._advise_on_steps_per_generation()
        if obstacle or saving <= LEAST_SAVING or not policy.layout_options().shares_prefixes:
            return microbatches
        return _rearranged(microbatches, arrangement, self._trainer._tokenizer.pad_token_id)

    def _why_rows_must_stay(self, microbatches: list[Inputs], policy: ModelPatch) -> str | None:
        """Return what makes the step's gradient depend on which rows are in one microbatch, if anything does."""
        trainer = self._trainer
        if self._has_own_preparation:
            return f"{type(trainer).__name__} has a `_prepare_inputs` of its own"
        if self._is_overridden("compute_loss") or self._is_overridden("_compute_loss"):
            return f"{type(trainer).__name__} has a loss of its own, which may be normalised within each microbatch"
        loss_type = getattr(trainer, "loss_type", None)
        if loss_type is not None and loss_type not in _LOSSES_BY_ROW:
            return f'`loss_type="{loss_type}"` is normalised within each microbatch, unlike "dapo" or "dr_grpo"'
        if getattr(trainer, "top_entropy_quantile", 1.0) < 1.0:
            return "`top_entropy_quantile` is taken within each microbatch"
        if getattr(trainer, "_entropy_bonus_enabled", False):
            return "the entropy bonus (`entropy_coef`) is a mean over each microbatch's tokens"
        if getattr(trainer, "aux_loss_enabled", False):
            return "the router's loss (`router_aux_loss_coef`) is computed for each microbatch"
        longest_sharing = policy.layout_options().longest_sharing
        width = max(inputs["prompt_ids"].shape[1] + inputs["completion_ids"].shape[1] for inputs in microbatches)
        if longest_sharing is not None and width > longest_sharing:
            return f"beyond {longest_sharing:,} tokens the model's rotary frequencies go by a microbatch's width"
        return None

    def _advise_on_steps_per_generation(self) -> None:
        buffer, steps = self._trainer._buffered_inputs, self._trainer.args.gradient_accumulation_steps
        if len(buffer) <= steps:
            return
        rows = _rows_of(buffer)
        within_steps = [_rows_of(buffer[first : first + steps]) for first in range(0, len(buffer), steps)]
        computed = sum(step.computed(step.by_prefix()) for step in within_steps)
        saving = 1 - rows.computed(rows.by_prefix()) / max(computed, 1)
        as_one_microbatch = 1 - rows.computed(0 * rows.as_given) / max(computed, 1)
        cause = (
            "TRL scatters a prompt's completions over several optimizer steps, and moving them would change the "
            "result. To train on them in one step, set"
        )
        if saving >= WORTH_A_CHANGE:
            remedy = f"`gradient_accumulation_steps={len(buffer)}`, as `steps_per_generation` is"
        elif as_one_microbatch >= WORTH_A_CHANGE:
            saving = as_one_microbatch
            remedy = f"`per_device_train_batch_size={len(rows.as_given)}` and `steps_per_generation=1`"
        else:
            return
        warn_once(f"{cause} {remedy}. That would save {saving:.0%} of the tokens.", "steps per generation")


def _rows_of(microbatches: list[Inputs]) -> StepRows:
    pairs = []
    for inputs in microbatches:
        token_ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        pairs.append((token_ids, torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)))
    return StepRows(pairs)


def _rearranged(microbatches: list[Inputs], arrangement: np.ndarray, pad_token: int) -> list[Inputs]:
    """Return new microbatches, in which each row is in the one that `arrangement` names."""
    width = max(inputs["completion_ids"].shape[1] for inputs in microbatches)
    all_rows: dict[str, Tensor | list[object]] = {}
    for key, first_value in microbatches[0].items():
        values = [inputs[key] for inputs in microbatches]
        if key in _COMPLETION_COLUMNS:
            padding = pad_token if key == "completion_ids" else _COMPLETION_COLUMNS[key]
            values = [_widened(value, width, padding) for value in values]
        if isinstance(first_value, list):
            all_rows[key] = [item for value in values for item in value]
        elif isinstance(first_value, Tensor) and first_value.ndim:
            all_rows[key] = torch.cat(values)
    rearranged: list[Inputs] = []
    for index, inputs in enumerate(microbatches):
        rows = np.flatnonzero(arrangement == index).tolist()
        # What has no value for each row, such as `num_items_in_batch`, is the same in all microbatches.
        rearranged.append({**inputs, **{key: _select(values, rows) for key, values in all_rows.items()}})
    return rearranged


def _widened(values: Tensor, width: int, padding: float | None) -> Tensor:
    return functional.pad(values, (0, 0) * (values.ndim - 2) + (0, width - values.shape[1]), value=padding)


def _select(values: Tensor | list[object], rows: list[int]) -> Tensor | list[object]:
    return values[rows] if isinstance(values, Tensor) else [values[row] for row in rows]
