"""Building Composer's `Trainer` from a training YAML. Every key is checked before the model loads."""

import copy
import dataclasses
import os
from typing import Any

from composer import Evaluator, Trainer
from composer.utils import FSDPConfig, dist, get_device, reproducibility

from padless.batching.distributed import all_finish_together
from padless.cli.run_config import LOADERS, key_of, loaders_of, parse
from padless.cli.training_yaml import TrainingYaml
from padless.config.evaluation import WHERE
from padless.config.model import parse_model
from padless.integrations.composer.configured import ConfiguredGenerationEval, ConfiguredMonitor
from padless.integrations.composer.data_spec import build_loader
from padless.integrations.composer.preflight import check_and_complete_loaders
from padless.integrations.composer.train.hf_checkpointer import HuggingFaceCheckpointer
from padless.integrations.composer.train.keys import RunKeys, TrainerKeys, parse_run
from padless.integrations.composer.train.model import build_model
from padless.integrations.composer.train.parts import OptimizerPlan, build_part, build_profiler
from padless.util.errors import PadlessError, suggest, warn_once
from padless.util.extensions import require


def train(training_yaml: TrainingYaml) -> Trainer:
    config = dict(training_yaml)
    keys = parse_run(config)
    trainer = _build_trainer(training_yaml, config, keys)
    if keys.only_hf_checkpoint:
        next(each for each in trainer.state.callbacks if isinstance(each, HuggingFaceCheckpointer)).save(trainer.state)
    elif keys.only_composer_checkpoint:
        trainer.save_checkpoint_to_save_folder()
    else:
        metadata = keys.metadata if keys.flatten_metadata else {"metadata": keys.metadata}
        logged = {key: value for key, value in config.items() if keys.log_config and key != "metadata"}
        trainer.logger.log_hyperparameters({**logged, **(metadata if keys.metadata else {})})
        if keys.eval_first and trainer.state.evaluators and trainer.state.timestamp.batch == 0:
            trainer.eval()
        trainer.fit()
    return trainer


def _build_trainer(training_yaml: TrainingYaml, config: dict[str, Any], keys: RunKeys) -> Trainer:
    parse_model(keys.model)
    _check_loaders(training_yaml, config)
    device_batch_size, microbatch_size = _batch_sizes(keys)
    fsdp, optimizer = _fsdp_config(keys), OptimizerPlan(keys.optimizer)
    schedule = dict(keys.scheduler)
    parts = {
        "schedulers": build_part("scheduler", schedule.pop("name", None), schedule),
        "algorithms": [build_part("algorithms", *each) for each in keys.algorithms.items()],
        "callbacks": [_callback(training_yaml, config, *each) for each in keys.callbacks.items()],
        "loggers": [build_part("loggers", *each) for each in keys.loggers.items()],
        "profiler": build_profiler(keys.profiler) if keys.profiler else None,
    }
    _start_process(keys)
    with all_finish_together():
        tokenizer = training_yaml.tokenizer
    eval_batch_size = keys.device_eval_batch_size or (1 if microbatch_size == "auto" else max(1, int(microbatch_size)))
    loaders = {
        role: build_loader(
            parse(loader, key_of(role), training_yaml.host),
            tokenizer,
            device_batch_size if role == "train" else eval_batch_size,
        )
        for role, loader in loaders_of(config).items()
    }
    model = build_model(keys.model, tokenizer, fsdp)
    names = list(model.get_metrics(is_train=False))
    is_sharded = fsdp and fsdp.get("state_dict_type") == "sharded"
    return Trainer(
        model=model,
        train_dataloader=loaders.pop("train"),
        eval_dataloader=[
            Evaluator(label=role, dataloader=loader, metric_names=names, device_eval_microbatch_size=eval_batch_size)
            for role, loader in loaders.items()
        ],
        optimizers=optimizer.build(model),
        device_train_microbatch_size=microbatch_size,
        parallelism_config=None if fsdp is None else {"fsdp": fsdp},
        run_name=keys.run_name or os.environ.get("RUN_NAME"),
        save_latest_filename=keys.save_latest_filename
        or ("latest-sharded-rank{rank}" if is_sharded else "latest-rank{rank}.pt"),
        **parts,
        **keys.model_dump(include=set(TrainerKeys.model_fields)),
    )


def _check_loaders(training_yaml: TrainingYaml, config: dict[str, Any]) -> None:
    loaders, listed = loaders_of(config), config.get("eval_loader") or config.get("eval_loaders")
    if isinstance(listed, list) and len({each.get("label") for each in listed} - {None}) < len(listed):
        raise PadlessError("Give each eval loader of the list a `label` of its own.")
    for role, loader in loaders.items():
        if loader.get("name") not in LOADERS:
            raise PadlessError(
                f"`{key_of(role)}.name: {loader.get('name')}` needs LLM Foundry. Set it to {' or '.join(LOADERS)}."
            )
    check_and_complete_loaders(config, training_yaml.host)
    for role, loader in loaders.items():
        for key in (each for each in ("remote", "local", "streams") if loader["dataset"].get(each)):
            require("streaming", f"`{key_of(role)}.dataset.{key}`")


def _batch_sizes(keys: RunKeys) -> tuple[int, Any]:
    """Of a device's batch, and of a microbatch."""
    size, left_over = divmod(keys.global_train_batch_size, dist.get_world_size())
    if left_over:
        raise PadlessError(
            f"`global_train_batch_size: {keys.global_train_batch_size}` cannot be divided among "
            f"{dist.get_world_size()} ranks."
        )
    microbatch = keys.device_train_microbatch_size
    return size, microbatch if microbatch == "auto" else min(microbatch, size)


def _fsdp_config(keys: RunKeys) -> dict[str, Any] | None:
    known = [field.name for field in dataclasses.fields(FSDPConfig) if field.init]
    for key in keys.fsdp_config or ():
        if key in ("load_planner", "save_planner"):
            raise PadlessError(f"`fsdp_config.{key}` names a part of LLM Foundry's registry. Remove it.")
        if key not in known:
            raise PadlessError(f"`fsdp_config.{key}` is not a known key. {suggest(key, known)}")
    if keys.fsdp_config is not None and dist.get_world_size() == 1:
        warn_once("On one rank, `fsdp_config` has no effect, its activation checkpointing included.")
        return None
    return copy.deepcopy(keys.fsdp_config)


def _callback(training_yaml: TrainingYaml, config: dict[str, Any], name: str, keys: dict[str, Any] | None) -> Any:
    if name == "padless_monitor":
        return ConfiguredMonitor(copy.deepcopy(config), **(keys or {}))
    if name == WHERE:
        return ConfiguredGenerationEval(config, training_yaml.host, **(keys or {}))
    return build_part("callbacks", name, keys)


def _start_process(keys: RunKeys) -> None:
    allocator = [f"max_split_size_mb:{keys.max_split_size_mb}"] if keys.max_split_size_mb else []
    if allocator := allocator + ["expandable_segments:True"] * keys.expandable_segments:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = ",".join(allocator)
    if keys.cuda_load_lazy:
        os.environ["CUDA_MODULE_LOADING"] = "LAZY"
    dist.initialize_dist(get_device(None), timeout=keys.dist_timeout)
    reproducibility.seed_all(keys.seed)
