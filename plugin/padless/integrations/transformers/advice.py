"""Telling the user which setting keeps a trainer from sharing prefixes, and what changing it would save."""

from typing import TYPE_CHECKING

import numpy as np
from torch import nn

from padless.batching.layout import SHARING_OFF
from padless.batching.prefixes import LEAST_SAVING
from padless.integrations.transformers.rows import StepRows
from padless.model.dropout import dropout_rates
from padless.model.padded.model_patch import ModelPatch
from padless.util.errors import warn_once

if TYPE_CHECKING:
    from transformers import PreTrainedModel, TrainingArguments

WORTH_A_CHANGE = 0.1  # A smaller saving is no reason to change the loss or the batches.
_ENOUGH_OF_THE_BEST = 0.75  # The microbatch that is advised is the smallest with this much of the largest's saving.


def advise(
    args: "TrainingArguments", policy: ModelPatch, rows: StepRows, arrangement: np.ndarray | None = None
) -> None:
    """Warn, once, of dropout or of small microbatches where they cost tokens.

    Args:
        args: The trainer's arguments.
        policy: The patch of the model that is trained, which is in training mode.
        rows: The rows of one optimizer step.
        arrangement: The microbatch that each row would be in if prefixes were shared, unless it stays where it is.
    """
    arrangement = rows.as_given if arrangement is None else arrangement
    if obstacle := policy.layout_options().obstacle:
        if "dropout" not in obstacle:
            return
        _advise_on_dropout(args, policy.model, rows.saving(arrangement))
    _advise_on_microbatches(args, rows, arrangement)


def _advise_on_dropout(args: "TrainingArguments", model: "PreTrainedModel", saving: float) -> None:
    settings = _settings_without_dropout(args, model)
    if settings and saving > LEAST_SAVING:
        warn_once(
            f"{SHARING_OFF}, since dropout gives each row its own noise. Set {' and '.join(settings)} to save "
            f'{saving:.0%} of this step\'s tokens. Or give `padless.patch` `share_prefixes="always"`, with which rows '
            "get the same noise in the prefix that they share.",
            SHARING_OFF,
        )


def _settings_without_dropout(args: "TrainingArguments", model: "PreTrainedModel") -> list[str]:
    names = {module: name for name, module in model.named_modules()}
    active = [rate for rate in dropout_rates(model) if rate.is_active]
    outside_lora = [rate for rate in active if "lora_dropout" not in names[rate.module]]
    settings = ["`lora_dropout=0` in the LoRA config"] if len(outside_lora) < len(active) else []
    if not outside_lora:
        return settings
    # TRL's switch reaches dropout modules, but not the rates that attention keeps as numbers.
    if hasattr(args, "disable_dropout") and all(isinstance(rate.owner, nn.Dropout) for rate in outside_lora):
        return [f"`disable_dropout=True` in {type(args).__name__}"]
    values = [getattr(rate.owner, rate.name) for rate in outside_lora]
    config = model.config.get_text_config().to_dict()
    keys = [key for key, value in config.items() if ("drop" in key or "jitter" in key) and value in values]
    if not keys:
        return []  # The model's own warning names the module.
    return [*settings, ", ".join(f"`{key}=0.0`" for key in keys) + " in the model's config"]


def _advise_on_microbatches(args: "TrainingArguments", rows: StepRows, arrangement: np.ndarray) -> None:
    steps = args.gradient_accumulation_steps
    factors = [factor for factor in range(2, rows.microbatch_count + 1) if steps % factor == 0]
    savings = {factor: rows.saving(arrangement // factor, arrangement) for factor in factors}
    best_saving = max(savings.values(), default=0.0)
    if best_saving < WORTH_A_CHANGE:
        return
    factor = min(factor for factor in factors if savings[factor] >= _ENOUGH_OF_THE_BEST * best_saving)
    warn_once(
        "Rows with a common prefix are in different microbatches, and so each microbatch computes it. If memory "
        f"allows, set `per_device_train_batch_size={args.per_device_train_batch_size * factor}` and "
        f"`gradient_accumulation_steps={steps // factor}` to save {savings[factor]:.0%} of the tokens that this step "
        "computes.",
        "small microbatches",
    )
