"""Which rows `holdout` sets aside. Stores and checkpoints depend on this rule, so it never changes."""

import json

import numpy as np
import xxhash

from padless.data.sources.rows import Fields


def is_held_out(fields: Fields, share: float) -> bool:
    """Whether a row is among the `share` of rows that are set aside.

    Its content alone decides, so that its position, its file and the order of its fields do not matter.
    """
    present = {str(name): value for name, value in fields.items() if value is not None}
    text = json.dumps(present, sort_keys=True, default=_as_json)
    return xxhash.xxh3_64_intdigest(text.encode()) < share * 2**64


def _as_json(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value.hex() if isinstance(value, bytes) else str(value)
