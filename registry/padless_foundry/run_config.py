"""Finding padless's loaders in a Foundry config. Imports Foundry only for a name that it alone knows."""

import os
from collections.abc import Mapping
from typing import Any

from padless.config.loader import KINDS, LoaderConfig, parse_loader
from padless.sources.locate import FILE_BUILDERS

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


def parse(loader: Mapping[str, Any], where: str) -> LoaderConfig:
    values = {key: value for key, value in loader.items() if key != "name"}
    if isinstance(values.get("dataset"), Mapping):
        values["dataset"] = with_registered_preprocessing(values["dataset"])
    return parse_loader(LOADERS[loader["name"]], values, where)


def with_registered_preprocessing(dataset: Mapping[str, Any]) -> dict[str, Any]:
    """Foundry registers preprocessing functions by name, and applies one unasked to the data set of that name."""
    dataset = dict(dataset)
    if isinstance(dataset.get("sources"), list):
        shared = {"preprocessing_fn": dataset["preprocessing_fn"]} if "preprocessing_fn" in dataset else {}
        dataset["sources"] = [
            with_registered_preprocessing({**shared, **each}) if isinstance(each, Mapping) else each
            for each in dataset["sources"]
        ]
    name = dataset.get("preprocessing_fn")
    if name is None and not (dataset.get("prompt_template") or dataset.get("response_template")):
        name = dataset.get("hf_name")
        if name in FILE_BUILDERS or os.path.exists(str(name)):
            return dataset
    if isinstance(name, str) and ":" not in name:
        from llmfoundry.data.finetuning.tasks import dataset_constructor

        if function := dataset_constructor._task_preprocessing_registry.get(name):
            dataset["preprocessing_fn"] = function
    return dataset
