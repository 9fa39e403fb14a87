"""The loss of each sequence, from any model's output."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from padless.batching.flat import is_flat
from padless.batching.metadata import BatchMetadata
from padless.model.device import to_device


def sequence_losses(outputs: object, batch: Mapping[str, Tensor], *, shifts_labels: bool) -> Tensor | None:
    """Return the cross-entropy summed over each sequence's targets, or None if the output does not show it."""
    if not isinstance(outputs, Mapping):
        return None
    if "sequence_losses" in outputs:
        return outputs["sequence_losses"]
    if is_flat(batch) or "logits" not in outputs:
        return None
    logits, labels = outputs["logits"].detach(), batch["labels"]
    if shifts_labels:
        logits, labels = logits[:, :-1], labels[:, 1:]
    losses = [
        functional.cross_entropy(row_logits.float(), row_labels, reduction="sum")
        for row_logits, row_labels in zip(logits, labels, strict=True)
    ]
    return torch.stack(losses)


def group_losses(outputs: Mapping[str, Tensor], metadata: BatchMetadata) -> Tensor | None:
    """Return each pair's loss. An objective of the user's has none for a group, so that is its mean cross-entropy."""
    if "pair_losses" in outputs or "sequence_losses" not in outputs:
        return outputs.get("pair_losses")
    sums, groups = outputs["sequence_losses"][: len(metadata.lengths)], metadata.groups
    targets = to_device(np.bincount(groups, metadata.targets).astype(np.float32), sums.device)
    return torch.zeros_like(targets).index_add(0, to_device(groups, sums.device), sums.float()) / targets
