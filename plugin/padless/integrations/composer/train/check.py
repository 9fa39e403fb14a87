"""Checking a training YAML's keys as `padless train` does, without building anything that has an effect."""

import dataclasses

from composer.utils import FSDPConfig

from padless.cli.model import lora_config_of
from padless.cli.registry import HostRegistry
from padless.config.evaluation import CALLBACK_NAME
from padless.config.model import parse_model
from padless.config.values import YamlMapping
from padless.integrations.composer.configured import ConfiguredGenerationEval, ConfiguredMonitor
from padless.integrations.composer.train.keys import RunKeys, parse_run
from padless.integrations.composer.train.parts import OptimizerPlan, build_part, find_part
from padless.util.errors import PadlessError, suggest

FSDP_KEYS = {field.name for field in dataclasses.fields(FSDPConfig) if field.init}
# A YAML that is only planned may lack these.
_STAND_INS: YamlMapping = {"model": {}, "optimizer": {}, "scheduler": {}, "train_loader": {}, "max_duration": "1ep"}


def check_keys(config: YamlMapping, host: HostRegistry) -> None:
    """Refuse what `padless train` would, of the keys that are there. The loaders' are checked elsewhere."""
    keys = parse_run({**_STAND_INS, "global_train_batch_size": 1, **config})
    check_fsdp_keys(keys)
    if keys.model:
        lora_config_of(parse_model(keys.model))
    if keys.optimizer:
        OptimizerPlan(keys.optimizer)
    if keys.scheduler:
        arguments = dict(keys.scheduler)
        build_part("scheduler", arguments.pop("name", None), arguments)
    for group, parts in (("algorithms", keys.algorithms), ("callbacks", keys.callbacks), ("loggers", keys.loggers)):
        for name, values in parts.items():
            if name == "padless_monitor":
                ConfiguredMonitor(config, **(values or {}))
            elif name == CALLBACK_NAME:
                ConfiguredGenerationEval(config, host, **(values or {}))
            elif name == "hf_checkpointer":
                build_part(group, name, values)
            else:
                find_part(group, name, values or {})


def check_fsdp_keys(keys: RunKeys) -> None:
    """Refuse a key of `fsdp_config` that Composer does not take."""
    for key in keys.fsdp_config or ():
        if key in ("load_planner", "save_planner"):
            raise PadlessError(f"`fsdp_config.{key}` names a part of LLM Foundry's registry. Remove it.")
        if key not in FSDP_KEYS:
            raise PadlessError(f"`fsdp_config.{key}` is not a known key. {suggest(key, FSDP_KEYS)}")
