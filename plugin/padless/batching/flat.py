"""transformers' convention for a flat row: sequences end to end, with their bounds beside them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from padless.util.ranges import bounds_of

Batch = dict[str, Any]  # A batch holds tensors, numbers, padless's metadata, and whatever a user's collator adds.

BOUNDS = "cu_seq_lens_q"
LOSS_WEIGHTS = "loss_weights"  # A batch has this key beside `labels` where some weights are not 1.


def is_flat(batch: object) -> bool:
    """Tell whether the batch is one row of sequences laid end to end."""
    return isinstance(batch, Mapping) and BOUNDS in batch


def flat_bounds(lengths: list[int]) -> Batch:
    """Return the entries of a batch that say where sequences of these lengths begin and end."""
    bounds = torch.from_numpy(bounds_of(lengths).astype(np.int32))
    longest = max(lengths)
    return {BOUNDS: bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
