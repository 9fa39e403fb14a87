"""A flat microbatch and its layout, as the tensors that the model computes on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padless.batching.flat import BOUNDS, LOSS_WEIGHTS
from padless.batching.layout import HostCopy, Layout, LayoutOptions
from padless.batching.metadata import METADATA
from padless.model.attention.attend import TreeHandle
from padless.model.device import to_device
from padless.util.errors import warn_once
from padless.util.labels import IGNORED

_EDITED = "padless: a flat batch was edited on the device. Edit it on the host, or remove its `padless` key afterwards."


class FlatInputs:
    def __init__(self, batch: Mapping[str, Any], options: LayoutOptions, device: torch.device) -> None:
        self.row = row = _host_copy(batch, options)
        self.layout = layout = row.layout(options)
        if row.must_be_shared and not options.shares_prefixes:
            warn_once(
                "A microbatch was made for a model that shares prefixes, and this one does not, so it takes more "
                "memory than its budget. Give `Steps` this `model`, or `share_prefixes=False`."
            )
        self.handle = TreeHandle(layout.tree)
        self.sequences, self.wants_gradients = len(row.lengths), torch.is_grad_enabled()
        self.input_ids = to_device(batch["input_ids"], device)
        if not np.array_equal(layout.fed_index, np.arange(len(row.tokens))):
            self.input_ids = self.input_ids[:, to_device(layout.fed_index, device)]
        self.position_ids = to_device(layout.tree.positions[None], device)
        self.is_real = to_device((np.arange(layout.tree.size) < layout.real_tokens)[None].astype(np.int64), device)
        self.targets: Tensor | None = None
        self.weights: Tensor | None = None
        # For each target, the computed token that predicts it. Without labels, one for each token fed.
        read_at = layout.computed_index
        if layout.target_index is not None and layout.sequence_of_target is not None:
            index = to_device(layout.target_index, device)
            self.targets = to_device(batch["labels"], device)[0, index]
            if LOSS_WEIGHTS in batch and not getattr(batch.get(METADATA), "keeps_groups_whole", False):
                self.weights = to_device(batch[LOSS_WEIGHTS], device)[0, index].float()
            if layout.target_index[0] == 0:
                self.targets = torch.full_like(self.targets, IGNORED)
            self.sequence_of_target = to_device(layout.sequence_of_target, device)
            read_at = read_at[np.maximum(layout.target_index - 1, 0)]
        self.read_at = to_device(read_at, device)

    def read_only_at(self, fed: np.ndarray) -> None:
        """The head is wanted at these tokens, whatever the labels."""
        self.targets, self.read_at = None, to_device(self.layout.computed_index[fed], self.read_at.device)


def _host_copy(batch: Mapping[str, Any], options: LayoutOptions) -> HostCopy:
    """The loader's, if it still describes the batch. A batch made by hand is copied to the host."""
    row: HostCopy | None = getattr(batch.get(METADATA), "host_copy", None)
    if (
        row is None
        or (batch["input_ids"].shape, batch[BOUNDS].shape) != ((1, len(row.tokens)), row.bounds.shape)
        or (batch.get("labels") is None) != (row.is_target is None)
    ):
        return HostCopy(batch)
    still_fits = _still_fits(batch, row, row.layout(options))
    try:
        torch._assert_async(still_fits, _EDITED)  # On a GPU this fails later, and nothing waits for it.
    except RuntimeError:
        return HostCopy(batch)
    return row


def _still_fits(batch: Mapping[str, Any], row: HostCopy, layout: Layout) -> Tensor:
    """Whether the bounds are the same, what was shared is still equal, and no label is new."""
    tokens, device = batch["input_ids"][0], batch["input_ids"].device
    fits = (to_device(batch[BOUNDS], device) == to_device(row.bounds, device)).all()
    if layout.tree.is_shared:
        twins = np.where(layout.computed_index < 0, np.arange(len(row.tokens)), layout.fed_index[layout.computed_index])
        fits &= (tokens[to_device(twins, device)] == tokens).all()
    if row.is_target is not None:
        may_have_label = row.is_target.copy()
        may_have_label[row.bounds[:-1]] = True
        fits &= (to_device(may_have_label, device) | (to_device(batch["labels"][0], device) == IGNORED)).all()
    return fits
