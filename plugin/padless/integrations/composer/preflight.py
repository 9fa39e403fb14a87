"""Checking the loaders of a training YAML against the rest of it, before anything loads."""

import os
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from padless.batching.collators import collator_factory
from padless.batching.counters import token_counter
from padless.batching.state import stock_checkpoint_error
from padless.cli.registry import HostRegistry
from padless.cli.run_config import LOADERS, key_of, loaders_of, parse, run_keys
from padless.config.model import PAIR_MODELS
from padless.integrations.composer.data_spec import HOW_TO_START_AFRESH
from padless.integrations.composer.guards import check_replication, leaking_pair_error
from padless.model.runner import wrong_kind_of_batch
from padless.util.errors import PadlessError, warn_once

_STOCK_MODELS = ("hf_causal_lm", "mpt_causal_lm", "hf_t5", "contrastive_lm", "finetune_embedding_model")


def check_and_complete_loaders(config: dict[str, Any], host: HostRegistry) -> None:
    """Each loader also gets the keys that say what it must know of the run."""
    model = str((config.get("model") or {}).get("name"))
    for role, loader in loaders_of(config).items():
        where = key_of(role)
        has_pairs = loader.get("name") == "padless_preference"
        if has_pairs != (model in PAIR_MODELS) and (model in _STOCK_MODELS or model.startswith("padless_")):
            raise PadlessError(f"`{where}` does not suit `{model}`. {wrong_kind_of_batch(has_pairs=has_pairs)}")
        if loader.get("name") not in LOADERS:
            if model == "padless_causal_lm" and (loader.get("dataset") or {}).get("packing_ratio") not in (None, 1):
                raise PadlessError(
                    f"`{where}` packs with a stock loader, whose examples attend to each other. Set its `name` to "
                    "`padless_finetuning`."
                )
            continue
        loader.update({**run_keys(config, role), **loader})
        parsed = parse(loader, where, host)
        collator_factory(parsed.keys.collator)
        token_counter(parsed.keys.token_counter)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:  # On one rank, Foundry drops `tp_config`.
            degree = (config.get("tp_config") or {}).get("tensor_parallel_degree", 1)
            check_replication(parsed.dataset.replication, degree, f"{where}.dataset")
        if (model == "hf_t5") != parsed.collator.is_encoder_decoder and (
            model in _STOCK_MODELS or model.startswith("padless_")
        ):
            raise PadlessError(
                f"`{where}` does not suit `{model}`. `hf_t5`, and no causal model, takes `padless_finetuning` with "
                "`collator: padded` and `decoder_only_format: false`."
            )
        if parsed.keys.collator == "padding_free" and model in _STOCK_MODELS:
            raise leaking_pair_error(f"`{model}`")
        if parsed.keys.drop_last and role != "train":
            warn_once(f"`{where}.drop_last` has no effect: evaluation scores every row.")
        if role == "train":
            _check_sharded_checkpoint(config)


def _check_sharded_checkpoint(config: dict[str, Any]) -> None:
    """Another loader's sharded checkpoint fails on a missing key, before our loader can say why."""
    ignored = config.get("load_ignore_keys") or ()
    is_fresh = config.get("load_weights_only") or any(fnmatch("state/dataset_state", each) for each in ignored)
    folders = [] if is_fresh else [config.get("load_path")]
    if config.get("autoresume") and config.get("save_folder"):
        folders.append(f"{config['save_folder']}/latest-sharded-rank0")
    for folder in filter(None, folders):
        index = Path(str(folder).replace("{run_name}", config.get("run_name") or ""), ".metadata")
        if index.is_file() and b"padless_state_version" not in index.read_bytes():
            raise stock_checkpoint_error(HOW_TO_START_AFRESH)
