"""`padless_finetuning`, `padless_preference` and `padless_text`."""

from typing import Any

from llmfoundry.utils.builders import build_eval_loaders

from padless.cli.run_config import parse
from padless.integrations.composer.data_spec import build_loader
from padless.util.callers import caller_variables
from padless_foundry.host import FoundryHost


def build_finetuning(tokenizer: Any, device_batch_size: int, **keys: Any) -> Any:
    return _build("padless_finetuning", tokenizer, device_batch_size, keys)


def build_preference(tokenizer: Any, device_batch_size: int, **keys: Any) -> Any:
    return _build("padless_preference", tokenizer, device_batch_size, keys)


def build_text(tokenizer: Any, device_batch_size: int, **keys: Any) -> Any:
    return _build("padless_text", tokenizer, device_batch_size, keys)


def _build(name: str, tokenizer: Any, device_batch_size: int, keys: dict[str, Any]) -> Any:
    # `llmfoundry eval` applies no config transform, so nothing else says that this is an eval loader.
    is_evaluation = caller_variables(build_eval_loaders) is not None
    config = parse({"evaluation": is_evaluation, **keys, "name": name}, "loader", FoundryHost())
    return build_loader(config, tokenizer, device_batch_size)
