"""Checking the loaders of a training YAML against the rest of it, before anything loads."""

import os
from pathlib import Path

from padless.batching.collators import collator_factory
from padless.batching.counters import token_counter
from padless.batching.state import stock_checkpoint_error
from padless.cli.registry import HostRegistry
from padless.cli.run_config import LOADERS, ignores_data_state, key_of, loaders_of, parse, run_keys
from padless.config.evaluation import CALLBACK_NAME
from padless.config.loader import LoaderConfig
from padless.config.model import PAIR_MODELS
from padless.config.values import YamlMapping
from padless.model.objective import whole_groups_error
from padless.objectives.pairs import not_pairs_error
from padless.util.errors import PadlessError, warn_once

_STOCK_MODELS = ("hf_causal_lm", "mpt_causal_lm", "hf_t5", "contrastive_lm", "finetune_embedding_model")
HOW_TO_START_AFRESH = (
    "To start the data afresh, name the checkpoint in `load_path`, with a new `save_folder`, and set "
    "`load_weights_only: true`."
)


def check_and_complete_loaders(config: YamlMapping, host: HostRegistry, world_size: int | None = None) -> None:
    """Check every loader of a YAML, and add to padless's loaders, in place, what they must know of the run.

    Without a `world_size`, it is that of the launcher.
    """
    model = str((config.get("model") or {}).get("name"))
    has_own_objective = (config.get("model") or {}).get("objective") is not None
    for role, loader in loaders_of(config).items():
        where = key_of(role)
        loads_pairs = loader.get("name") in ("padless_preference", "padless_groups")
        if loads_pairs != (model in PAIR_MODELS) and _is_known(model) and not has_own_objective:
            remedy = whole_groups_error() if loads_pairs else not_pairs_error()
            raise PadlessError(f"`{where}` does not suit `{model}`. {remedy}")
        if loader.get("name") not in LOADERS:
            _check_stock_loader(loader, model, where)
            continue
        for key, value in run_keys(config, role).items():
            loader.setdefault(key, value)
        parsed = parse(loader, where, host)
        collator_factory(parsed.keys.collator)  # These two refuse a name that they do not know.
        token_counter(parsed.keys.token_counter)
        if (world_size or int(os.environ.get("WORLD_SIZE", 1))) > 1:  # On one rank, Foundry drops `tp_config`.
            degree = (config.get("tp_config") or {}).get("tensor_parallel_degree", 1)
            check_replication(parsed.dataset.replication, degree, f"{where}.dataset")
        _check_collator(parsed, model, where)
        if role == "train":
            _check_sharded_checkpoint(config)
        elif parsed.keys.drop_last:
            warn_once(f"`{where}.drop_last` has no effect: evaluation scores every row.")


def leaking_model_error(model: str) -> PadlessError:
    """Return the error for a stock model that is given flat rows."""
    return PadlessError(
        f"A padding-free loader cannot feed {model}: the examples of a flat row would attend to each other. Set the "
        "model's `name` to `padless_causal_lm` or `padless_mpt` (in Python, wrap it in `padless.CausalLM`), or give "
        "the loader `collator: padded`."
    )


def check_replication(replication: int, tensor_parallel_degree: int, where: str) -> None:
    """Refuse a loader that would give the ranks of a tensor-parallel group different batches."""
    if tensor_parallel_degree > 1 and replication != tensor_parallel_degree:
        raise PadlessError(
            f"The {tensor_parallel_degree} ranks of a tensor-parallel group must get the same batch, and "
            f"`{where}.replication` is {replication}. Set it to {tensor_parallel_degree}."
        )


def move_eval_first_to_generation(config: YamlMapping) -> None:
    """Leave `eval_first` to the generation callback in a run without evaluators, where Composer's `eval` would fail."""
    callbacks = config.get("callbacks") or {}
    has_evaluators = any(config.get(key) for key in ("eval_loader", "eval_loaders", "icl_tasks", "icl_tasks_str"))
    if config.get("eval_first") and CALLBACK_NAME in callbacks and not has_evaluators:
        callbacks[CALLBACK_NAME] = {"eval_first": True, **(callbacks[CALLBACK_NAME] or {})}
        config["eval_first"] = False


def _is_known(model: str) -> bool:
    """Say whether the model is Foundry's or padless's. A user's own model may take any kind of batch."""
    return model in _STOCK_MODELS or model.startswith("padless_")


def _check_stock_loader(loader: YamlMapping, model: str, where: str) -> None:
    if model != "padless_causal_lm":
        return
    packing_ratio = (loader.get("dataset") or {}).get("packing_ratio")
    if packing_ratio not in (None, 1):
        raise PadlessError(
            f"`{where}` packs with a stock loader, whose examples attend to each other. Set its `name` to "
            "`padless_finetuning`."
        )


def _check_collator(loader: LoaderConfig, model: str, where: str) -> None:
    is_encoder_decoder = model == "hf_t5"
    if _is_known(model) and is_encoder_decoder != loader.collator.is_encoder_decoder:
        raise PadlessError(
            f"`{where}` does not suit `{model}`. `hf_t5`, and no causal model, takes `padless_finetuning` with "
            "`collator: padded` and `decoder_only_format: false`."
        )
    if loader.keys.collator == "padding_free" and model in _STOCK_MODELS:
        raise leaking_model_error(f"`{model}`")


def _check_sharded_checkpoint(config: YamlMapping) -> None:
    """Another loader's sharded checkpoint fails on a missing key, before our loader can say why."""
    folders = []
    if config.get("load_path") and not (config.get("load_weights_only") or ignores_data_state(config)):
        folders.append(str(config["load_path"]))
    if config.get("autoresume") and config.get("save_folder"):
        folders.append(f"{config['save_folder']}/latest-sharded-rank0")
    for folder in folders:
        index = Path(folder.replace("{run_name}", config.get("run_name") or ""), ".metadata")
        if index.is_file() and b"padless_state_version" not in index.read_bytes():
            raise stock_checkpoint_error(HOW_TO_START_AFRESH)
