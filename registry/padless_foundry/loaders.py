"""`padless_finetuning`, `padless_groups`, `padless_preference` and `padless_text`."""

from llmfoundry.utils.builders import build_eval_loaders
from transformers import PreTrainedTokenizerBase

from padless.cli.run_config import parse
from padless.config.values import YamlMapping, YamlValue
from padless.integrations.composer.data_spec import DataSpec, build_loader
from padless.util.callers import caller_variables
from padless_foundry.host import FoundryHost


def build_finetuning(tokenizer: PreTrainedTokenizerBase, device_batch_size: int, **keys: YamlValue) -> DataSpec:
    """Build `padless_finetuning` from the keys of its YAML."""
    return _build("padless_finetuning", tokenizer, device_batch_size, keys)


def build_groups(tokenizer: PreTrainedTokenizerBase, device_batch_size: int, **keys: YamlValue) -> DataSpec:
    """Build `padless_groups` from the keys of its YAML."""
    return _build("padless_groups", tokenizer, device_batch_size, keys)


def build_preference(tokenizer: PreTrainedTokenizerBase, device_batch_size: int, **keys: YamlValue) -> DataSpec:
    """Build `padless_preference` from the keys of its YAML."""
    return _build("padless_preference", tokenizer, device_batch_size, keys)


def build_text(tokenizer: PreTrainedTokenizerBase, device_batch_size: int, **keys: YamlValue) -> DataSpec:
    """Build `padless_text` from the keys of its YAML."""
    return _build("padless_text", tokenizer, device_batch_size, keys)


def _build(name: str, tokenizer: PreTrainedTokenizerBase, device_batch_size: int, keys: YamlMapping) -> DataSpec:
    # `llmfoundry eval` applies no config transform, so nothing else says that this is an eval loader.
    is_evaluation = caller_variables(build_eval_loaders) is not None
    config = parse({"evaluation": is_evaluation, **keys, "name": name}, "loader", FoundryHost())
    return build_loader(config, tokenizer, device_batch_size)
