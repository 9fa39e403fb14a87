"""Which rows `holdout` sets aside. Stores and checkpoints depend on this rule, so it never changes."""

import json
from typing import Any

import numpy as np
import xxhash

from padless.data.sources.rows import Fields


def is_held_out(fields: Fields, share: float) -> bool:
    """By the row's content alone, so that its place, its file and the order of its fields do not matter."""
    present = {str(name): value for name, value in fields.items() if value is not None}
    return xxhash.xxh3_64_intdigest(json.dumps(present, sort_keys=True, default=_plain).encode()) < share * 2**64


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value.hex() if isinstance(value, bytes) else str(value)
