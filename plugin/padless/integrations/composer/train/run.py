"""Building Composer's `Trainer` from a training YAML. Every key is checked before the model loads."""

import contextlib
import copy
import os
from typing import Literal

from composer import Callback, Evaluator, Time, Timestamp, TimeUnit, Trainer
from composer.utils import dist, get_device, reproducibility

from padless.batching.distributed import all_finish_together
from padless.cli.preflight import check_and_complete_loaders
from padless.cli.run_config import LOADERS, key_of, loaders_of, parse
from padless.cli.training_yaml import TrainingYaml
from padless.config.evaluation import CALLBACK_NAME
from padless.config.model import parse_model
from padless.config.values import YamlMapping
from padless.integrations.composer.configured import ConfiguredGenerationEval, ConfiguredMonitor
from padless.integrations.composer.data_spec import build_loader
from padless.integrations.composer.train.check import check_fsdp_keys
from padless.integrations.composer.train.hf_checkpointer import HuggingFaceCheckpointer
from padless.integrations.composer.train.keys import RunKeys, TrainerKeys, parse_run
from padless.integrations.composer.train.model import build_model
from padless.integrations.composer.train.parts import OptimizerPlan, build_part, build_profiler
from padless.model.unpickling import without_pickled_code
from padless.util.errors import PadlessError, warn_once
from padless.util.extensions import require
from padless.util.secrets import config_without_secrets

MicrobatchSize = float | Literal["auto"]


def train(training_yaml: TrainingYaml) -> Trainer:
    """Do what the YAML asks, which is to train or only to save a checkpoint. The caller closes the trainer."""
    config = dict(training_yaml)
    keys = parse_run(config)
    trainer = _build_trainer(training_yaml, config, keys)
    state = trainer.state
    if keys.only_hf_checkpoint:
        checkpointer = next(callback for callback in state.callbacks if isinstance(callback, HuggingFaceCheckpointer))
        checkpointer.save(state)
    elif keys.only_composer_checkpoint:
        trainer.save_checkpoint_to_save_folder()
    else:
        trainer.logger.log_hyperparameters(config_without_secrets(_hyperparameters(config, keys)))
        if keys.eval_first and state.evaluators and state.timestamp.batch == 0:
            trainer.eval()
        trainer.fit()
    return trainer


def _hyperparameters(config: YamlMapping, keys: RunKeys) -> YamlMapping:
    """Return what is logged of the YAML: its keys unless `log_config` is off, and its `metadata`."""
    logged = dict(config) if keys.log_config else {}
    logged.pop("metadata", None)
    if keys.flatten_metadata:
        logged.update(keys.metadata)
    elif keys.metadata:
        logged["metadata"] = keys.metadata
    return logged


def _build_trainer(training_yaml: TrainingYaml, config: YamlMapping, keys: RunKeys) -> Trainer:
    parse_model(keys.model)
    _check_loaders(training_yaml, config)
    device_batch_size, microbatch_size = _batch_sizes(keys)
    eval_batch_size = _eval_batch_size(keys, microbatch_size)
    fsdp = _fsdp_config(keys)
    optimizer = OptimizerPlan(keys.optimizer)
    scheduler_keys = dict(keys.scheduler)
    scheduler_name = scheduler_keys.pop("name", None)
    parts = {
        "schedulers": build_part("scheduler", scheduler_name, scheduler_keys),
        "algorithms": [build_part("algorithms", name, values) for name, values in keys.algorithms.items()],
        "callbacks": [_callback(training_yaml, config, name, values) for name, values in keys.callbacks.items()],
        "loggers": [build_part("loggers", name, values) for name, values in keys.loggers.items()],
        "profiler": build_profiler(keys.profiler) if keys.profiler else None,
    }

    _start_process(keys)
    with all_finish_together():
        tokenizer = training_yaml.tokenizer
    loaders = {}
    for role, loader_keys in loaders_of(config).items():
        loader_config = parse(loader_keys, key_of(role), training_yaml.host)
        batch_size = device_batch_size if role == "train" else eval_batch_size
        loaders[role] = build_loader(loader_config, tokenizer, batch_size)
    train_loader = loaders.pop("train")
    model = build_model(keys.model, tokenizer, fsdp)
    metrics = list(model.get_metrics(is_train=False))
    evaluators = [
        Evaluator(label=role, dataloader=loader, metric_names=metrics, device_eval_microbatch_size=eval_batch_size)
        for role, loader in loaders.items()
    ]
    is_sharded = fsdp and fsdp.get("state_dict_type") == "sharded"
    default_latest_filename = "latest-sharded-rank{rank}" if is_sharded else "latest-rank{rank}.pt"
    with _loading_safely(keys):
        return Trainer(
            model=model,
            train_dataloader=train_loader,
            eval_dataloader=evaluators,
            optimizers=optimizer.build(model),
            device_train_microbatch_size=microbatch_size,
            parallelism_config=None if fsdp is None else {"fsdp": fsdp},
            run_name=keys.run_name or os.environ.get("RUN_NAME"),
            save_latest_filename=keys.save_latest_filename or default_latest_filename,
            **parts,
            **keys.model_dump(include=set(TrainerKeys.model_fields)),
        )


def _loading_safely(keys: RunKeys) -> contextlib.AbstractContextManager[None]:
    """Keep the trainer from running a checkpoint's pickled code. A resume needs all of the state, so it skips none."""
    takes_only_weights = keys.load_weights_only and not keys.autoresume
    return without_pickled_code([Time, Timestamp, TimeUnit], skips_unknown=takes_only_weights)


def _check_loaders(training_yaml: TrainingYaml, config: YamlMapping) -> None:
    """Refuse stock loaders and wrong keys, and tell each loader in `config` what it must know of the run."""
    eval_loaders = config.get("eval_loader") or config.get("eval_loaders")
    if isinstance(eval_loaders, list):
        labels = {loader.get("label") for loader in eval_loaders} - {None}
        if len(labels) < len(eval_loaders):
            raise PadlessError("Give each eval loader of the list a `label` of its own.")
    loaders = loaders_of(config)
    for role, loader in loaders.items():
        if loader.get("name") not in LOADERS:
            raise PadlessError(
                f"`{key_of(role)}.name: {loader.get('name')}` needs LLM Foundry. Set it to {' or '.join(LOADERS)}."
            )
    check_and_complete_loaders(config, training_yaml.host)
    for role, loader in loaders.items():
        for key in ("remote", "local", "streams"):
            if loader["dataset"].get(key):
                require("streaming", f"`{key_of(role)}.dataset.{key}`")


def _batch_sizes(keys: RunKeys) -> tuple[int, MicrobatchSize]:
    """Return the size of a device's batch, and that of a microbatch."""
    size, left_over = divmod(keys.global_train_batch_size, dist.get_world_size())
    if left_over:
        raise PadlessError(
            f"`global_train_batch_size: {keys.global_train_batch_size}` cannot be divided among "
            f"{dist.get_world_size()} ranks."
        )
    microbatch = keys.device_train_microbatch_size
    if microbatch == "auto":
        return size, microbatch
    return size, min(microbatch, size)


def _eval_batch_size(keys: RunKeys, microbatch_size: MicrobatchSize) -> int:
    if keys.device_eval_batch_size:
        return keys.device_eval_batch_size
    return 1 if microbatch_size == "auto" else max(1, int(microbatch_size))


def _fsdp_config(keys: RunKeys) -> YamlMapping | None:
    """Return a checked copy of `fsdp_config`, or None if FSDP is not used."""
    check_fsdp_keys(keys)
    if keys.fsdp_config is not None and dist.get_world_size() == 1:
        warn_once("On one rank, `fsdp_config` has no effect, its activation checkpointing included.")
        return None
    return copy.deepcopy(keys.fsdp_config)


def _callback(training_yaml: TrainingYaml, config: YamlMapping, name: str, keys: YamlMapping | None) -> Callback:
    if name == "padless_monitor":
        return ConfiguredMonitor(copy.deepcopy(config), **(keys or {}))
    if name == CALLBACK_NAME:
        return ConfiguredGenerationEval(config, training_yaml.host, **(keys or {}))
    return build_part("callbacks", name, keys)


def _start_process(keys: RunKeys) -> None:
    """Set CUDA's options before it starts, join the process group, and seed the random generators."""
    allocator = []
    if keys.max_split_size_mb:
        allocator.append(f"max_split_size_mb:{keys.max_split_size_mb}")
    if keys.expandable_segments:
        allocator.append("expandable_segments:True")
    if allocator:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = ",".join(allocator)
    if keys.cuda_load_lazy:
        os.environ["CUDA_MODULE_LOADING"] = "LAZY"
    dist.initialize_dist(get_device(None), timeout=keys.dist_timeout)
    reproducibility.seed_all(keys.seed)
