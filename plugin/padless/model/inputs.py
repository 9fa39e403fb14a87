"""The tensors that one pass computes on, and those that say what it is to predict."""

from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless.batching.flat import BOUNDS, LOSS_WEIGHTS, Batch
from padless.batching.layout import HostCopy, Layout, LayoutOptions
from padless.batching.metadata import METADATA, BatchMetadata
from padless.model.attention.attend import TreeHandle
from padless.model.device import to_device
from padless.model.recurrent.scans import Scan
from padless.util.labels import IGNORED

_EDITED = "padless: a flat batch was edited on the device. Edit it on the host, or remove its `padless` key afterwards."


class FlatInputs:
    """The tokens of a tree, as the model takes them. Each tensor has the shape `[1, computed tokens]`."""

    def __init__(
        self, fed_ids: Tensor, layout: Layout, device: torch.device, fed_positions: np.ndarray | None = None
    ) -> None:
        """`fed_ids` holds the sequences end to end in one row, and `layout` says which of its tokens are computed.

        Without `fed_positions`, each sequence counts from 0.
        """
        self.layout = layout
        self.handle = TreeHandle(layout.tree)
        self.scans_with_bounds: Collection[str] = ()  # The names of the scans that take the bounds of sequences.
        self.scans: dict[Hashable, Scan] | None = None  # The start-up check collects one call of each shape here.
        self.wants_gradients = torch.is_grad_enabled()
        self.input_ids = to_device(fed_ids, device)
        if not np.array_equal(layout.fed_index, np.arange(fed_ids.shape[1])):
            self.input_ids = self.input_ids[:, to_device(layout.fed_index, device)]
        positions = layout.tree.positions if fed_positions is None else fed_positions[layout.fed_index]
        self.position_ids = to_device(positions[None], device)
        is_real = np.arange(layout.tree.size) < layout.real_tokens
        self.is_real = to_device(is_real[None].astype(np.int64), device)


class Targets(NamedTuple):
    """The labels of a flat row that are not -100. Each tensor has an entry for each of them.

    A row without any has one placeholder, which is ignored, so that every weight still gets a gradient, of zero.
    """

    tokens: Tensor
    weights: Tensor | None  # None stands for 1.
    sequence: Tensor  # The index of the target's sequence.
    predicted_at: Tensor  # The computed token whose hidden state predicts the target.
    is_placeholder: bool


def targets_of(batch: Batch, layout: Layout, device: torch.device) -> Targets | None:
    """Return the targets of a flat batch, or None if it has no `labels`."""
    if layout.target_index is None or layout.sequence_of_target is None:
        return None
    index = to_device(layout.target_index, device)
    tokens = to_device(batch["labels"], device)[0, index]
    is_placeholder = bool(layout.target_index[0] == 0)  # Nothing predicts a row's first token.
    if is_placeholder:
        tokens = torch.full_like(tokens, IGNORED)
    weights = None
    if LOSS_WEIGHTS in batch:
        weights = to_device(batch[LOSS_WEIGHTS], device)[0, index].float()
    sequence = to_device(layout.sequence_of_target, device)
    predicted_at = to_device(layout.computed_index[np.maximum(layout.target_index - 1, 0)], device)
    return Targets(tokens, weights, sequence, predicted_at, is_placeholder)


def host_copy_of(batch: Batch, options: LayoutOptions) -> HostCopy:
    """Return the loader's copy, if it still describes the batch. A batch made by hand is copied to the host."""
    metadata: BatchMetadata | None = batch.get(METADATA)
    host_copy = metadata.host_copy if metadata else None
    if host_copy is None or not _has_same_shape(batch, host_copy):
        return HostCopy(batch)
    still_fits = _still_fits(batch, host_copy, host_copy.layout(options))
    try:
        torch._assert_async(still_fits, _EDITED)  # On a GPU this fails later, and nothing waits for it.
    except RuntimeError:
        return HostCopy(batch)
    return host_copy


def metadata_of(batch: Batch, host_copy: HostCopy) -> BatchMetadata:
    """Return the loader's metadata. A batch made by hand is a step by itself, and each sequence is a group."""
    if batch.get(METADATA) is not None:
        return batch[METADATA]
    sequences = len(host_copy.lengths)
    targets = [0] * sequences
    if host_copy.is_target is not None:
        targets = np.add.reduceat(host_copy.is_target, host_copy.bounds[:-1], dtype=np.int64).tolist()
    return BatchMetadata(host_copy.lengths.tolist(), targets, [0] * sequences)


def _has_same_shape(batch: Mapping[str, Tensor], host_copy: HostCopy) -> bool:
    return (
        batch["input_ids"].shape == (1, len(host_copy.tokens))
        and batch[BOUNDS].shape == host_copy.bounds.shape
        and (batch.get("labels") is None) == (host_copy.is_target is None)
    )


def _still_fits(batch: Mapping[str, Tensor], host_copy: HostCopy, layout: Layout) -> Tensor:
    """Tell, on the device, whether the bounds are the same, what was shared is still equal, and no label is new."""
    tokens, device = batch["input_ids"][0], batch["input_ids"].device
    fits = (to_device(batch[BOUNDS], device) == to_device(host_copy.bounds, device)).all()
    if layout.tree.is_shared:
        # Each fed token must equal the one that is computed in its place.
        is_skipped = layout.computed_index < 0
        computed_instead = np.where(is_skipped, np.arange(len(tokens)), layout.fed_index[layout.computed_index])
        fits &= (tokens[to_device(computed_instead, device)] == tokens).all()
    if host_copy.is_target is not None:
        may_have_label = host_copy.is_target.copy()
        may_have_label[host_copy.bounds[:-1]] = True
        has_no_label = to_device(batch["labels"][0], device) == IGNORED
        fits &= (to_device(may_have_label, device) | has_no_label).all()
    return fits
