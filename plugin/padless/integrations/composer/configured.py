"""The callbacks, with what the rest of a training YAML tells them."""

from collections.abc import Mapping

from composer.core import State

from padless.cli.registry import HostRegistry
from padless.cli.run_config import evaluation_keys, training_keys
from padless.config.evaluation import parse_sets
from padless.config.keys import Keys
from padless.config.values import YamlMapping, YamlValue
from padless.integrations.composer.generation_eval import GenerationEval
from padless.integrations.composer.monitor import Monitor

# The top-level keys that an order file needs, for the command line to answer from it.
_ORDER_KEYS = (
    "tokenizer",
    "seed",
    "train_loader",
    "code_paths",
    "max_duration",
    "global_train_batch_size",
    "device_train_microbatch_size",
    "train_subset_num_batches",
)


class _MonitorKeys(Keys):
    save_folder: str | None = None
    keep_losses: bool = False
    overwrite: bool | None = None


class ConfiguredMonitor(Monitor):
    """This monitor takes its default folder, and what it writes of the run, from the training YAML."""

    def __init__(self, train_config: YamlMapping, **keys: YamlValue) -> None:
        monitor = _MonitorKeys.parse(keys, "padless_monitor")
        super().__init__(monitor.save_folder or train_config.get("save_folder"), monitor.keep_losses, monitor.overwrite)
        self._config = {key: train_config[key] for key in _ORDER_KEYS if key in train_config}

    def _run_config(self, state: State) -> YamlMapping:
        return self._config


class ConfiguredGenerationEval(GenerationEval):
    """This callback takes its default interval, and the keys of the training data, from the training YAML."""

    def __init__(self, train_config: Mapping[str, YamlValue], host: HostRegistry, /, **keys: YamlValue) -> None:
        defaults = {"interval": train_config.get("eval_interval"), "eval_first": train_config.get("eval_first")}
        super().__init__(**{**defaults, **evaluation_keys(keys, host)})
        self._training = training_keys(train_config, host)
        parse_sets(self._keys, self._training)  # A wrong key fails before the model loads.

    def _training_keys(self, state: State) -> Mapping[str, YamlValue]:
        return self._training
