"""The loss of each sequence, from any model's output."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from padless.batching.flat import is_flat


def sequence_losses(outputs: Any, batch: Mapping[str, Any], *, shifts_labels: bool) -> torch.Tensor | None:
    """The sum over each sequence's targets, or None if the output does not show it."""
    if not isinstance(outputs, Mapping):
        return None
    if "sequence_losses" in outputs or is_flat(batch) or "logits" not in outputs:
        return outputs.get("sequence_losses")
    logits, labels = outputs["logits"].detach(), batch["labels"]
    if shifts_labels:
        logits, labels = logits[:, :-1], labels[:, 1:]
    rows = zip(logits, labels, strict=True)
    return torch.stack([functional.cross_entropy(row.float(), own, reduction="sum") for row, own in rows])
