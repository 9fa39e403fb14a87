"""Running a mixer with each sequence as a row of its own. That is exact for any causal one, whatever its state."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padless.model.device import to_device
from padless.model.hugging_face.attention import MaskPlan
from padless.model.inputs import FlatInputs
from padless.model.patching import Patch, check_gradients_can_flow, patched_attributes


class PerSequence:
    """Sequences go in groups, padded at their ends to one length. Each fills at least `least_fill` of its row."""

    def __init__(self, inputs: FlatInputs, own_attention: Sequence[Patch], least_fill: float) -> None:
        self._tree, self._device, self._wants_gradients = (
            inputs.layout.tree,
            inputs.input_ids.device,
            inputs.wants_gradients,
        )
        self._own_attention, self._least_fill = own_attention, least_fill
        self._masks: dict[tuple[MaskPlan, torch.Size], Any] = {}

    @cached_property
    def _indices(self) -> tuple[list[Tensor], Tensor]:
        """For each group, the token in each place of its rows; and for each token, its place among all of those."""
        lengths, starts = self._tree.lengths, self._tree.branch_bounds[:-1]
        waiting, groups = np.argsort(-lengths, kind="stable"), []
        places, used = np.empty(self._tree.size, np.int64), 0
        while len(waiting):
            width = lengths[waiting[0]]
            own, waiting = np.split(waiting, [np.count_nonzero(lengths[waiting] >= self._least_fill * width)])
            tokens = starts[own, None] + np.minimum(np.arange(width), lengths[own, None] - 1)
            is_real = np.arange(width) < lengths[own, None]
            places[tokens[is_real]] = used + np.flatnonzero(is_real)
            groups.append(to_device(tokens, self._device))
            used += tokens.size
        return groups, to_device(places, self._device)

    @torch.compiler.disable
    def run(self, own_forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        check_gradients_can_flow(self._wants_gradients)
        groups, places = self._indices
        outputs = []
        with patched_attributes(*self._own_attention):
            for index in groups:
                named = {name: self._as_rows(each, index) for name, each in keywords.items()}
                outputs.append(own_forward(*self._as_rows(arguments, index), **named))
        is_tuple = isinstance(outputs[0], tuple)
        joined = torch.cat([(each[0] if is_tuple else each).flatten(0, 1) for each in outputs])[places][None]
        # Beside the hidden states come weights, caches and the like, of which only a bias is needed.
        return (
            (joined, *(each if getattr(each, "ndim", 0) == 1 else None for each in outputs[0][1:]))
            if is_tuple
            else joined
        )

    def _as_rows(self, value: Any, index: Tensor) -> Any:
        if type(value) in (tuple, list):
            return type(value)(self._as_rows(each, index) for each in value)
        if isinstance(value, MaskPlan) and value.build:
            if (value, index.shape) not in self._masks:
                self._masks[value, index.shape] = value.build(*index.shape)
            return self._masks[value, index.shape]
        if not isinstance(value, Tensor):
            return value
        if value.shape[:2] == (1, self._tree.size):
            return value[0, index]
        if value.shape[1:3] == (1, self._tree.size) and not value.is_floating_point():  # Positions along several axes.
            return value[:, 0, index]
        if value.shape == (self._tree.size,) and not value.is_floating_point():  # `cache_position`.
            return value[: index.shape[1]]
        return value
