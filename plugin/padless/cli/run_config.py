"""Finding what concerns padless in a training YAML."""

import os
from collections.abc import Mapping
from typing import Any

from padless.cli.host import Host
from padless.config.loader import KINDS, LoaderConfig, parse_loader, with_listed_sources
from padless.data.sources.locate import FILE_BUILDERS
from padless.util.errors import PadlessError

LOADERS = {f"padless_{name}": kind for name, kind in KINDS.items()}


def loaders_of(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Every loader, stock or not, under `train`, `eval` or its label."""
    found = {"train": config.get("train_loader")}
    given = config.get("eval_loader") or config.get("eval_loaders")
    for index, loader in enumerate(given if isinstance(given, list) else [given]):
        label = loader.get("label", index) if isinstance(given, list) and isinstance(loader, dict) else None
        found["eval" if label is None else f"eval/{label}"] = loader
    return {role: loader for role, loader in found.items() if isinstance(loader, dict)}


def key_of(role: str) -> str:
    return (
        "train_loader" if role == "train" else role.replace("eval/", "eval_loader.") if "/" in role else "eval_loader"
    )


def run_keys(config: Mapping[str, Any], role: str) -> dict[str, Any]:
    """What a loader needs to know of the run."""
    model = config.get("model") or {}
    keys = {"evaluation": role != "train", "share_prefixes": model.get("share_prefixes") is not False}
    return keys if config.get("seed") is None else {**keys, "seed": config["seed"]}


def parse(loader: Mapping[str, Any], where: str, host: Host) -> LoaderConfig:
    values = {key: value for key, value in loader.items() if key != "name"}
    if isinstance(values.get("dataset"), Mapping):
        values["dataset"] = with_registered_preprocessing(values["dataset"], host)
    return parse_loader(LOADERS[loader["name"]], values, where)


def with_registered_preprocessing(dataset: Mapping[str, Any], host: Host) -> dict[str, Any]:
    """Foundry registers preprocessing functions by name, and applies one unasked to the data set of that name."""
    dataset = with_listed_sources(dataset)
    if isinstance(dataset.get("sources"), list):
        shared = {"preprocessing_fn": dataset["preprocessing_fn"]} if "preprocessing_fn" in dataset else {}
        dataset["sources"] = [
            with_registered_preprocessing({**shared, **each}, host) if isinstance(each, Mapping) else each
            for each in dataset["sources"]
        ]
    name = dataset.get("preprocessing_fn")
    if name is None and not (dataset.get("prompt_template") or dataset.get("response_template")):
        name = dataset.get("hf_name")
        if name in FILE_BUILDERS or os.path.exists(str(name)):
            return dataset
    if isinstance(name, str) and ":" not in name and (function := host.registered_preprocessing(name)):
        dataset["preprocessing_fn"] = function
    return dataset


def evaluation_keys(keys: Mapping[str, Any], host: Host) -> dict[str, Any]:
    """Those of `padless_generation_eval`, with each set's registered preprocessing."""

    def resolved(dataset: Any) -> Any:
        return with_registered_preprocessing(dataset, host) if isinstance(dataset, Mapping) else dataset

    sets = keys.get("datasets")
    if isinstance(sets, Mapping):
        sets = {name: resolved(each) for name, each in sets.items()}
    elif isinstance(sets, list):
        sets = list(map(resolved, sets))
    return {**keys, "dataset": resolved(keys.get("dataset")), "datasets": sets}


def training_keys(config: Mapping[str, Any], host: Host) -> dict[str, Any]:
    """Those of the training data, from which a set takes what shapes a prompt."""
    dataset = (config.get("train_loader") or {}).get("dataset") or {}
    return {"max_seq_len": config.get("max_seq_len"), **with_registered_preprocessing(dataset, host)}


def model_keys_for(model: Mapping[str, Any], checkpoint: str | None) -> tuple[dict[str, Any], str | None]:
    """A folder of transformers is loaded through the model's keys. Any other checkpoint is returned with them."""
    if checkpoint and "://" not in checkpoint and "{" not in checkpoint and not os.path.exists(checkpoint):
        raise PadlessError(f"There is no checkpoint at {checkpoint}.")
    if checkpoint and os.path.exists(os.path.join(checkpoint, "adapter_config.json")):
        return {**model, "pretrained_lora_id_or_path": checkpoint, "peft_config": None}, None
    if checkpoint and os.path.exists(os.path.join(checkpoint, "config.json")):
        own = {
            "pretrained_model_name_or_path": checkpoint,
            "pretrained": True,
            "peft_config": None,
            "init_device": "cpu",
        }
        return {**model, **own}, None
    return dict(model), checkpoint
