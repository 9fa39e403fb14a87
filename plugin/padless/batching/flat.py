"""transformers' convention for a flat row: sequences end to end, with their bounds beside them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from padless.util.ranges import bounds_of

Batch = dict[str, Any]

BOUNDS = "cu_seq_lens_q"
LOSS_WEIGHTS = "loss_weights"  # Beside `labels`, where some are not 1.


def is_flat(batch: Any) -> bool:
    return isinstance(batch, Mapping) and BOUNDS in batch


def flat_bounds(lengths: list[int]) -> Batch:
    bounds = torch.from_numpy(bounds_of(lengths).astype(np.int32))
    return {
        BOUNDS: bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
    }
