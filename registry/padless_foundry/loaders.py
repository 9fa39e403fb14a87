"""`padless_finetuning` and `padless_text`."""

from typing import Any

from composer.core import DataSpec

from padless.composer.data_spec import build_loader
from padless_foundry.run_config import parse


def build_finetuning(tokenizer: Any, device_batch_size: int, **keys: Any) -> DataSpec:
    return build_loader(parse({**keys, "name": "padless_finetuning"}, "loader"), tokenizer, device_batch_size)


def build_text(tokenizer: Any, device_batch_size: int, **keys: Any) -> DataSpec:
    return build_loader(parse({**keys, "name": "padless_text"}, "loader"), tokenizer, device_batch_size)
