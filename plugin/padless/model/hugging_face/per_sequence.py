"""Running a mixer with each sequence as a row of its own. That is exact for any causal mixer, whatever its state.

The tree's paths are unfolded around the mixer, so the rest of the model still computes each shared token once.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless.model.device import to_device
from padless.model.hugging_face.attention import MaskPlan
from padless.model.inputs import FlatInputs
from padless.model.patching import Patch, check_gradients_can_flow, check_is_own_pass, patched_attributes
from padless.util.ranges import similar_sizes

# A mixer returns its hidden states, alone or at the head of a tuple.
_MixerOutput = Tensor | tuple[Tensor | None, ...]


class _Buckets(NamedTuple):
    """How the tokens of the flat row go into padded batches, and come back."""

    token_indices: list[Tensor]  # For each bucket, the flat row's token at each `[row, position]`.
    output_index: Tensor  # For each token of the flat row, its index among all buckets' outputs laid end to end.


class PerSequence:
    """Runs mixers on the sequences of one flat row, in buckets that are padded on the right to one length.

    Args:
        inputs: The tree's tokens.
        own_attention: The patches that give the model its own attention back while a mixer runs.
        least_fill: The least share of its padded row that a sequence fills. 0 makes one bucket, and 1 no padding.
    """

    def __init__(self, inputs: FlatInputs, own_attention: Sequence[Patch], least_fill: float) -> None:
        self._tree = inputs.layout.tree
        self._device = inputs.input_ids.device
        self._wants_gradients = inputs.wants_gradients
        self._own_attention = own_attention
        self._least_fill = least_fill
        self._masks: dict[tuple[MaskPlan, torch.Size, torch.device], object] = {}

    @cached_property
    def _buckets(self) -> _Buckets:
        tree = self._tree
        leaf_ends = {node.end for node in tree.nodes if node.end == node.subtree_end}
        # A sequence that lies within another needs no row of its own.
        paths = list({path[-1]: path for path in tree.paths if path[-1] + 1 in leaf_ends}.values())
        lengths = np.array([len(path) for path in paths])
        token_indices = []
        output_index = np.empty(tree.size, np.int64)
        output_count = 0
        for bucket in similar_sizes(lengths, self._least_fill):
            width = lengths[bucket[0]]
            # A row is padded with copies of its last token.
            token_index = np.stack([np.pad(paths[row], (0, width - lengths[row]), "edge") for row in bucket])
            is_real = np.arange(width) < lengths[bucket, None]
            output_index[token_index[is_real]] = output_count + np.flatnonzero(is_real)  # Any of its rows will do.
            token_indices.append(to_device(token_index, self._device))
            output_count += token_index.size
        return _Buckets(token_indices, to_device(output_index, self._device))

    @torch.compiler.disable
    def run(self, original_forward: Callable[..., _MixerOutput], *args: object, **kwargs: object) -> _MixerOutput:
        """Stand in for a mixer's `forward`: call it on each bucket, and return its output as one flat row."""
        check_is_own_pass()
        check_gradients_can_flow(self._wants_gradients)
        buckets = self._buckets
        # Under a `device_map`, a layer is not on the device of the tokens.
        device = next((value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), self._device)
        token_indices = [index.to(device) for index in buckets.token_indices]
        outputs = []
        with patched_attributes(*self._own_attention):
            for token_index in token_indices:
                bucket_kwargs = {name: self._as_rows(value, token_index) for name, value in kwargs.items()}
                bucket_args = [self._as_rows(value, token_index) for value in args]
                outputs.append(original_forward(*bucket_args, **bucket_kwargs))
        padded = torch.cat([_hidden_states(output).flatten(0, 1) for output in outputs])
        hidden_states = padded[buckets.output_index.to(padded.device)][None]
        if not isinstance(outputs[0], tuple):
            return hidden_states
        # Beside the hidden states come weights, caches and the like, of which only a bias is needed.
        extras = [extra if getattr(extra, "ndim", 0) == 1 else None for extra in outputs[0][1:]]
        return hidden_states, *extras

    def _as_rows(self, value: object, token_index: Tensor) -> object:
        """Turn one argument of a mixer from the flat row's into a bucket's."""
        if type(value) is tuple or type(value) is list:
            return type(value)(self._as_rows(item, token_index) for item in value)
        if isinstance(value, MaskPlan) and value.build:
            key = value, token_index.shape, token_index.device
            if key not in self._masks:
                mask = value.build(*token_index.shape)
                self._masks[key] = mask.to(token_index.device) if isinstance(mask, Tensor) else mask
            return self._masks[key]
        if not isinstance(value, Tensor):
            return value
        token_count = self._tree.size
        if value.shape[:2] == (1, token_count):
            return value[0, token_index.to(value.device)]
        if value.is_floating_point():
            return value
        if value.shape[1:3] == (1, token_count):  # These are positions along several axes.
            return value[:, 0, token_index.to(value.device)]
        if value.shape == (token_count,):  # This is `cache_position`.
            return value[: token_index.shape[1]]
        return value


def _hidden_states(output: _MixerOutput) -> Tensor:
    hidden_states = output[0] if isinstance(output, tuple) else output
    assert hidden_states is not None
    return hidden_states
