"""The callbacks, with what Foundry's config tells them."""

from collections.abc import Mapping
from typing import Any

from padless.composer.generation_eval import GenerationEval
from padless.composer.monitor import Monitor
from padless.config.evaluation import parse_sets
from padless.util.errors import PadlessError
from padless_foundry.run_config import with_registered_preprocessing

_ORDER_KEYS = (
    *("tokenizer", "seed", "train_loader", "code_paths", "max_duration"),
    *("global_train_batch_size", "device_train_microbatch_size", "train_subset_num_batches"),
)


class FoundryMonitor(Monitor):
    def __init__(self, train_config: dict[str, Any], save_folder: str | None = None, **unknown: Any) -> None:
        for key in unknown:
            raise PadlessError(f"`padless_monitor.{key}` is not a known key. The only one is `save_folder`.")
        super().__init__(save_folder or train_config.get("save_folder"))
        self._config = {key: train_config[key] for key in _ORDER_KEYS if key in train_config}

    def _run_config(self, state: Any) -> dict[str, Any]:
        return self._config


class FoundryGenerationEval(GenerationEval):
    def __init__(self, train_config: dict[str, Any], **keys: Any) -> None:
        defaults = {"interval": train_config.get("eval_interval"), "eval_first": train_config.get("eval_first")}
        keys["dataset"] = _resolved(keys.get("dataset"))
        if isinstance(sets := keys.get("datasets"), list):
            keys["datasets"] = [_resolved(each) for each in sets]
        elif isinstance(sets, Mapping):
            keys["datasets"] = {name: _resolved(each) for name, each in sets.items()}
        super().__init__(**{**defaults, **keys})
        dataset = (train_config.get("train_loader") or {}).get("dataset") or {}
        self._training = {"max_seq_len": train_config.get("max_seq_len"), **with_registered_preprocessing(dataset)}
        parse_sets(self._keys, self._training)  # A wrong key fails before the model loads.

    def _training_keys(self, state: Any) -> Mapping[str, Any]:
        return self._training


def _resolved(dataset: Any) -> Any:
    return with_registered_preprocessing(dataset) if isinstance(dataset, Mapping) else dataset
