"""Checking a training YAML's keys as `padless train` does, without building anything that has an effect."""

import dataclasses
from collections.abc import Callable

from composer import Time, TimeUnit
from composer.utils import FSDPConfig
from torch import nn

from padless.cli.model import lora_config_of
from padless.cli.registry import HostRegistry
from padless.config.evaluation import CALLBACK_NAME
from padless.config.model import parse_model
from padless.config.values import YamlMapping
from padless.integrations.composer.configured import ConfiguredGenerationEval, ConfiguredMonitor
from padless.integrations.composer.train.keys import RunKeys, TrainerKeys, parse_run
from padless.integrations.composer.train.parts import OptimizerPlan, build_part, find_part
from padless.util.errors import PadlessError, briefly, suggest

FSDP_KEYS = {field.name for field in dataclasses.fields(FSDPConfig) if field.init}
_CHECKED_ALIKE = ("seed", "precision", "train_subset_num_batches", "eval_subset_num_batches", "autoresume")
# A YAML that is only planned may lack these.
_STAND_INS: YamlMapping = {"model": {}, "optimizer": {}, "scheduler": {}, "train_loader": {}, "max_duration": "1ep"}


def check_keys(config: YamlMapping, host: HostRegistry) -> None:
    """Refuse what `padless train` would, of the keys that are there. The loaders' are checked elsewhere."""
    keys = parse_run({**_STAND_INS, "global_train_batch_size": 1, **config})
    check_fsdp_keys(keys)
    if keys.model:
        lora_config_of(parse_model(keys.model))
    check_values(config)
    if keys.optimizer:
        optimizer = OptimizerPlan(keys.optimizer)
        try_optimizer(optimizer.build)
    if keys.scheduler:
        arguments = dict(keys.scheduler)
        build_part("scheduler", arguments.pop("name", None), arguments)
    for group, parts in (("algorithms", keys.algorithms), ("callbacks", keys.callbacks), ("loggers", keys.loggers)):
        for name, values in parts.items():
            if name == "padless_monitor":
                ConfiguredMonitor(config, **(values or {}))
            elif name == CALLBACK_NAME:
                ConfiguredGenerationEval(config, host, **(values or {}))
            elif name == "hf_checkpointer" or group == "algorithms":
                build_part(group, name, values)
            else:
                find_part(group, name, values or {})


def check_values(config: YamlMapping) -> None:
    """Refuse values that Composer's `Trainer` would, whichever host builds it."""
    given = {key: value for key, value in config.items() if key in _CHECKED_ALIKE}
    TrainerKeys.parse({**given, "max_duration": "1ep"}, "")
    for key in ("save_interval", "eval_interval", "console_log_interval"):
        try:
            Time.from_input(config.get(key) or 1, TimeUnit.EPOCH)
        except (ValueError, NotImplementedError):
            raise PadlessError(f"`{key}` cannot be {briefly(config[key])}. Use a time, such as 500ba.") from None
    size = config.get("device_train_microbatch_size", "auto")
    if size != "auto" and not (isinstance(size, int | float) and size > 0):
        raise PadlessError(f"`device_train_microbatch_size` is a number above 0 or `auto`, not {briefly(size)}.")
    clipping = (config.get("algorithms") or {}).get("gradient_clipping") or {}
    if clipping.get("clipping_type", "norm") not in ("norm", "value", "adaptive"):
        raise PadlessError("`algorithms.gradient_clipping.clipping_type` is `norm`, `value` or `adaptive`.")


def try_optimizer(build: Callable[[nn.Module], object]) -> None:
    """Build an optimizer for a stand-in of the model, which checks its values."""
    try:
        build(nn.Linear(1, 1))
    except (TypeError, ValueError, AssertionError) as error:
        raise PadlessError(f"In `optimizer`: {error}. Correct its values.") from None


def check_fsdp_keys(keys: RunKeys) -> None:
    """Refuse a key of `fsdp_config` that Composer does not take."""
    for key in keys.fsdp_config or ():
        if key in ("load_planner", "save_planner"):
            raise PadlessError(f"`fsdp_config.{key}` names a part of LLM Foundry's registry. Remove it.")
        if key not in FSDP_KEYS:
            raise PadlessError(f"`fsdp_config.{key}` is not a known key. {suggest(key, FSDP_KEYS)}")
