"""Checking a training YAML's names and keys against Foundry's registries, without building anything."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping

from catalogue import Registry
from llmfoundry import registry
from llmfoundry.utils.config_utils import TRAIN_CONFIG_KEYS

from padless.cli.run_config import key_of, loaders_of
from padless.config.evaluation import CALLBACK_NAME
from padless.config.values import YamlMapping, YamlValue
from padless.integrations.composer.train.check import FSDP_KEYS, check_values, try_optimizer
from padless.util.errors import PadlessError, suggest
from padless_foundry.causal_lm import PadlessCausalLM


def check_keys(config: YamlMapping) -> None:
    """Refuse what Foundry's `train` would, of the keys that are there. padless's loaders are checked elsewhere."""
    _check_known("", config, TRAIN_CONFIG_KEYS)
    _check_known("fsdp_config.", config.get("fsdp_config"), FSDP_KEYS)
    check_values(config)
    for role, loader in loaders_of(config).items():
        _registered(f"{key_of(role)}.name", loader.get("name"), registry.dataloaders)
    if model := dict(config.get("model") or {}):
        model_class = _registered("model.name", model.pop("name", None), registry.models)
        if isinstance(model_class, type) and issubclass(model_class, PadlessCausalLM):
            model_class.check_keys(model.keys() - {"master_weights_dtype"})  # Foundry takes that one itself.
        if adapter := model.get("peft_config"):
            from peft import LoraConfig

            _check_known("model.peft_config.", adapter, {field.name for field in dataclasses.fields(LoraConfig)})
    if optimizer := dict(config.get("optimizer") or {}):
        optimizer_class = _registered("optimizer.name", optimizer.pop("name", None), registry.optimizers)
        arguments = {key: value for key, value in optimizer.items() if key not in ("disable_grad", "param_groups")}
        _check_arguments("optimizer", optimizer_class, {**arguments, "params": []})
        try_optimizer(lambda stand_in: optimizer_class(params=stand_in.parameters(), **arguments))
    if scheduler := dict(config.get("scheduler") or {}):
        scheduler_class = _registered("scheduler.name", scheduler.pop("name", None), registry.schedulers)
        _check_arguments("scheduler", scheduler_class, scheduler)
    for group, names in (("algorithms", registry.algorithms), ("loggers", registry.loggers)):
        for name, values in (config.get(group) or {}).items():
            _check_arguments(f"{group}.{name}", _registered(group, name, names), values or {})
    for name, values in (config.get("callbacks") or {}).items():
        callback = _registered("callbacks", name, registry.callbacks, registry.callbacks_with_config)
        given = {"train_config": config} if name in registry.callbacks_with_config else {}
        _check_arguments(f"callbacks.{name}", callback, {**given, **(values or {})})
        if name in ("padless_monitor", CALLBACK_NAME):  # They check their own keys, and do nothing else yet.
            callback(config, **(values or {}))


def _check_known(where: str, values: Mapping[str, YamlValue] | None, known: set[str]) -> None:
    for key in values or ():
        if key not in known:
            raise PadlessError(f"`{where}{key}` is not a known key. {suggest(key, known)}")


def _registered(where: str, name: YamlValue, *registries: Registry) -> Callable[..., object]:
    for names in registries:
        if isinstance(name, str) and name in names:
            return names.get(name)
    known = [known_name for names in registries for known_name in names.get_all()]
    raise PadlessError(f"In `{where}`, Foundry knows no `{name}`. {suggest(name, known)}")


def _check_arguments(where: str, part: Callable[..., object], arguments: Mapping[str, YamlValue]) -> None:
    try:
        inspect.signature(part).bind(**arguments)
    except TypeError as error:
        raise PadlessError(f"In `{where}`: {error}. Correct or remove it.") from None
