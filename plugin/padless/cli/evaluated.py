"""What `padless evaluate` takes from a YAML, with or without Composer: the loaders, the model's keys, and a label."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from padless.cli.run_config import LOADERS, key_of, loaders_of
from padless.cli.runs import loader_config
from padless.cli.training_yaml import TrainingYaml
from padless.config.evaluation import CALLBACK_NAME
from padless.config.loader import LoaderConfig
from padless.config.model import DPOKeys
from padless.config.values import YamlMapping, YamlValue
from padless.data.leaks import ReadFiles, check_holdout
from padless.evaluation.questions import inputs_of
from padless.objectives.losses import choose_loss
from padless.util.disk import digest
from padless.util.errors import PadlessError, warn_once


def has_generation(config: TrainingYaml) -> bool:
    """Tell whether the YAML has the callback that generates answers."""
    return CALLBACK_NAME in (config.get("callbacks") or {})


def eval_loaders(config: TrainingYaml) -> dict[str, LoaderConfig]:
    """Return the keys of padless's eval loaders, by role. Refuse a YAML that has nothing to evaluate."""
    loaders = {}
    for role, keys in loaders_of(config).items():
        if role != "train" and keys.get("name") in LOADERS:
            loaders[role] = loader_config(config, role)
        elif role != "train":
            warn_once(f"`{key_of(role)}` is left out, since `{keys.get('name')}` is not one of padless's loaders.")
    if loaders and (config.get("train_loader") or {}).get("name") in LOADERS:
        _check_holdouts(loader_config(config, "train"), loaders)
    if not (loaders or has_generation(config)):
        raise PadlessError(f"{config.path} has no `eval_loader` of padless's, and no `callbacks.{CALLBACK_NAME}`.")
    return loaders


def _check_holdouts(training: LoaderConfig, loaders: Mapping[str, LoaderConfig]) -> None:
    """Refuse what training would: a `holdout` that leaves trained rows in an eval loader."""

    def files_of(loader: LoaderConfig) -> list[ReadFiles]:
        return [ReadFiles(source.dataset, inputs_of(source.dataset)) for source in loader.sources]

    for role, loader in loaders.items():
        if any(source.dataset.holdout for source in (*training.sources, *loader.sources)):
            check_holdout(files_of(training), files_of(loader), f"The loader `{role}`")


def eval_batch_size(config: TrainingYaml) -> int:
    """Return the size of each rank's batch, which is that of training's microbatches unless the YAML gives one."""
    sizes = map(config.get, ("device_eval_batch_size", "device_train_microbatch_size"))
    return next((size for size in sizes if isinstance(size, int) and size > 0), 1)


def with_reference_of_run(model: Mapping[str, YamlValue], checkpoint: str | None) -> YamlMapping:
    """Return the `model` keys with DPO's reference named. It would otherwise be the very weights that are evaluated."""
    keys = dict(model)
    if keys.get("name") != "padless_dpo" or keys.get("reference_model_name_or_path") or not checkpoint:
        return keys
    _, needs_reference = choose_loss(DPOKeys.take_from(dict(keys), "model").loss_type)
    if needs_reference:
        keys["reference_model_name_or_path"] = keys.get("pretrained_lora_id_or_path") or keys.get(
            "pretrained_model_name_or_path"
        )
    return keys


def check_reference_is_known(config: TrainingYaml, checkpoint: str | None) -> None:
    """Refuse to evaluate pairs where the run did not begin from the weights that its model's keys name."""
    model = config.get("model") or {}
    is_guessed = with_reference_of_run(model, checkpoint) != model
    began_elsewhere = config.get("load_path") and config.get("load_weights_only")
    if is_guessed and (began_elsewhere or model.get("pretrained") is False):
        raise PadlessError(
            "The run's reference was not the model that its YAML names. Export the weights that it began from, and "
            "name them with `model.reference_model_name_or_path=FOLDER`."
        )


def label_of(checkpoint: str | None) -> str | None:
    """Return what stands for the step in the names of an exported folder's predictions. It has no step of its own."""
    if not checkpoint or not any(Path(checkpoint, name).exists() for name in ("config.json", "adapter_config.json")):
        return None
    path = os.path.realpath(checkpoint)
    name = re.sub(r"[^\w.-]", "_", os.path.basename(path))
    return f"{name}-{digest(path)[:6]}"  # Two runs may both have a `ba100`.
