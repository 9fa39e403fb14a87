"""Finding what concerns padless in a training YAML.

A loader's role is `train`, `eval` or, for one of a list of eval loaders, `eval/LABEL`.
"""

import json
import os
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path

from padless.cli.registry import HostRegistry
from padless.config.evaluation import CALLBACK_NAME
from padless.config.loader import KINDS, LoaderConfig, parse_loader, with_listed_sources
from padless.config.values import YamlMapping, YamlValue
from padless.data.sources.locate import FILE_BUILDERS
from padless.util.errors import PadlessError, warn_once

# The class of the `dataset` keys, for each `name` that a padless loader can have.
LOADERS = {f"padless_{name}": kind for name, kind in KINDS.items()}


def loaders_of(config: Mapping[str, YamlValue]) -> dict[str, YamlMapping]:
    """Return the keys of every loader in a YAML, stock or not, by role."""
    loaders = {"train": config.get("train_loader")}
    eval_loaders = config.get("eval_loader") or config.get("eval_loaders")
    if isinstance(eval_loaders, list):
        for index, loader in enumerate(eval_loaders):
            label = loader.get("label", index) if isinstance(loader, dict) else None
            loaders["eval" if label is None else f"eval/{label}"] = loader
    else:
        loaders["eval"] = eval_loaders
    return {role: loader for role, loader in loaders.items() if isinstance(loader, dict)}


def key_of(role: str) -> str:
    """Return the YAML key by which messages name the loader of this role."""
    if role == "train":
        return "train_loader"
    if "/" in role:
        return role.replace("eval/", "eval_loader.")
    return "eval_loader"


def run_keys(config: Mapping[str, YamlValue], role: str) -> YamlMapping:
    """Return the loader keys that follow from the rest of the YAML."""
    model = config.get("model") or {}
    keys: YamlMapping = {"evaluation": role != "train", "share_prefixes": model.get("share_prefixes") is not False}
    if config.get("seed") is not None:
        keys["seed"] = config["seed"]
    return keys


def ignores_data_state(config: Mapping[str, YamlValue]) -> bool:
    """Tell whether `load_ignore_keys` keeps a checkpoint's place in the data from being loaded."""
    return any(fnmatch("state/dataset_state", pattern) for pattern in config.get("load_ignore_keys") or ())


def parse(loader: Mapping[str, YamlValue], where: str, host: HostRegistry) -> LoaderConfig:
    """Check the keys of a padless loader, `name` among them, which stand under the key `where`."""
    values = {key: value for key, value in loader.items() if key != "name"}
    if isinstance(values.get("dataset"), Mapping):
        values["dataset"] = with_registered_preprocessing(values["dataset"], host)
    return parse_loader(LOADERS[loader["name"]], values, where)


def with_registered_preprocessing(dataset: Mapping[str, YamlValue], host: HostRegistry) -> YamlMapping:
    """Return a copy of the `dataset` keys in which a registered `preprocessing_fn` is the function itself."""
    resolved = with_listed_sources(dataset)
    if isinstance(resolved.get("sources"), list):
        inherited = {"preprocessing_fn": resolved["preprocessing_fn"]} if "preprocessing_fn" in resolved else {}
        resolved["sources"] = [_resolve(source, host, inherited) for source in resolved["sources"]]
    name = _preprocessing_name(resolved)
    if isinstance(name, str) and ":" not in name:  # `module:function` needs no registry.
        function = host.registered_preprocessing(name)
        if function:
            resolved["preprocessing_fn"] = function
    return resolved


def _preprocessing_name(dataset: YamlMapping) -> object:
    """Foundry registers preprocessing functions by name, and applies one unasked to the data set of that name."""
    if dataset.get("preprocessing_fn") is not None:
        return dataset["preprocessing_fn"]
    if dataset.get("prompt_template") or dataset.get("response_template"):
        return None
    name = dataset.get("hf_name")
    names_files = name in FILE_BUILDERS or os.path.exists(str(name))
    return None if names_files else name


def _resolve(dataset: object, host: HostRegistry, defaults: YamlMapping | None = None) -> object:
    """Apply `with_registered_preprocessing` to a mapping. Anything else is left for the check of the keys to refuse."""
    if not isinstance(dataset, Mapping):
        return dataset
    return with_registered_preprocessing({**(defaults or {}), **dataset}, host)


def evaluation_keys(keys: Mapping[str, YamlValue], host: HostRegistry) -> YamlMapping:
    """Return the keys of `padless_generation_eval`, with each set's registered preprocessing."""
    datasets = keys.get("datasets")
    if isinstance(datasets, Mapping):
        datasets = {name: _resolve(dataset, host) for name, dataset in datasets.items()}
    elif isinstance(datasets, list):
        datasets = [_resolve(dataset, host) for dataset in datasets]
    return {**keys, "dataset": _resolve(keys.get("dataset"), host), "datasets": datasets}


def training_keys(config: Mapping[str, YamlValue], host: HostRegistry) -> YamlMapping:
    """Return the keys of the training data, from which an evaluation set takes what shapes a prompt."""
    dataset = (config.get("train_loader") or {}).get("dataset") or {}
    return {"max_seq_len": config.get("max_seq_len"), **with_registered_preprocessing(dataset, host)}


def evaluation_overwrites(config: Mapping[str, YamlValue]) -> bool:
    """Say whether `padless evaluate` may replace another model's predictions."""
    overwrite = (config["callbacks"][CALLBACK_NAME] or {}).get("overwrite")
    return bool(config.get("save_overwrite") if overwrite is None else overwrite)


def model_keys_for(model: Mapping[str, YamlValue], checkpoint: str | None) -> tuple[YamlMapping, str | None]:
    """Return the `model` keys with which to evaluate a checkpoint, and the checkpoint if it is still to be loaded.

    A folder of transformers or PEFT is loaded through the keys.
    """
    if not checkpoint:
        return dict(model), checkpoint
    is_plain_path = "://" not in checkpoint and "{" not in checkpoint
    if is_plain_path and not os.path.exists(checkpoint):
        raise PadlessError(f"There is no checkpoint at {checkpoint}.")
    if adapter := _settings_in(checkpoint, "adapter_config.json"):
        _check_head(model, checkpoint, is_classifier=adapter.get("task_type") == "SEQ_CLS")
        base = _base_of(adapter, checkpoint, model.get("pretrained_model_name_or_path"))
        on_its_base = {"pretrained_model_name_or_path": base, "pretrained_lora_id_or_path": checkpoint}
        return {**model, **on_its_base, "peft_config": None}, None
    if config := _settings_in(checkpoint, "config.json"):
        _check_head(model, checkpoint, is_classifier="SequenceClassification" in str(config.get("architectures")))
        from_folder = {
            "pretrained_model_name_or_path": checkpoint,
            "pretrained": True,
            "peft_config": None,
            "pretrained_lora_id_or_path": None,
            "init_device": "cpu",
        }
        return {**model, **from_folder}, None
    if os.path.isdir(checkpoint) and not os.path.exists(os.path.join(checkpoint, ".metadata")):
        raise PadlessError(f"{checkpoint} holds no export and no checkpoint. Name one step's folder or file in it.")
    return dict(model), checkpoint


def _settings_in(folder: str, name: str) -> YamlMapping | None:
    path = Path(folder, name)
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else None
    except (ValueError, TypeError) as error:
        raise PadlessError(f"{path} is damaged: {error}. Export the model again.") from None


def _check_head(model: Mapping[str, YamlValue], folder: str, *, is_classifier: bool) -> None:
    """transformers would give an export of the other kind a new, random head."""
    if is_classifier and model.get("name") != "padless_reward":
        raise PadlessError(f"{folder} is a reward model, and predicts no tokens. Set `model.name=padless_reward`.")
    if not is_classifier and model.get("name") == "padless_reward":
        raise PadlessError(f"{folder} has no trained score, so its rewards would be random. Name a reward model.")


def _base_of(adapter: YamlMapping, folder: str, in_yaml: str | None) -> str | None:
    """An adapter means something only on the model that it was trained on."""
    base = adapter.get("base_model_name_or_path")
    if not base or base == in_yaml:
        return in_yaml
    if is_local_name(base) and not os.path.exists(base):
        warn_once(f"{folder} was trained on {base}, which is gone. {in_yaml} is taken to be the same model.")
        return in_yaml
    return base


def is_local_name(name: str) -> bool:
    """Tell whether a model's name can only be a path, and not that of a repository on the hub."""
    return name.startswith((".", "/")) or name.count("/") > 1 or os.path.isdir(name.partition("/")[0])
