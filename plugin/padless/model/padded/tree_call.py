"""One padded call on its tree: take the real tokens, run the flat pass, and put the results back in their rows."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from padless.batching.flat import BOUNDS
from padless.batching.layout import HostCopy, LayoutOptions
from padless.model.check import Abilities
from padless.model.device import select_with_zeros, to_device
from padless.model.flat_pass import run_pass
from padless.model.inputs import FlatInputs
from padless.model.padded.calls import CACHES, NoCache, PaddedCall
from padless.model.padded.decoder import DecoderBackbone
from padless.model.padded.interception import Keywords
from padless.util.ranges import expand

_TOKEN_BITS = 32
_GENERATION_ONLY = ("rope_deltas",)


class TreeCall:
    """A padded call, laid out as a tree.

    Args:
        call: The rows.
        positions: The position of each real token. Tokens are shared only where their positions are equal too.
        options: What the model can do with a flat row.
        device: Where the model computes.
    """

    def __init__(self, call: PaddedCall, positions: np.ndarray, options: LayoutOptions, device: torch.device) -> None:
        self._tokens, self._positions, self._device = call.tokens[call.is_real], positions, device
        _, indices_in_sequence = expand(np.diff(call.bounds))
        keys = self._tokens.astype(np.int64) + ((positions - indices_in_sequence) << _TOKEN_BITS)
        flat_row = {"input_ids": torch.from_numpy(keys)[None], BOUNDS: torch.from_numpy(call.bounds)}
        self.layout = HostCopy(flat_row).layout(options)
        # For each row and column, the token of the tree. Padding points past the tree's end, to zeros.
        self._computed_index = np.full(call.tokens.shape, self.layout.tree.size)
        self._computed_index[call.is_real] = self.layout.computed_index
        self._hidden_states: Tensor | None = None

    @torch.compiler.disable(recursive=False)
    def run(self, backbone: DecoderBackbone, abilities: Abilities, switches: Keywords) -> ModelOutput:
        """Return the decoder's output for the padded rows, with zeros at the padding."""
        inputs = self._inputs(abilities)
        output = run_pass(backbone, partial(backbone.headless, **switches), inputs, _unchanged)
        return self._pad_output(output.from_model["of_decoder"])

    @torch.compiler.disable
    def _inputs(self, abilities: Abilities) -> FlatInputs:
        inputs = FlatInputs(torch.from_numpy(self._tokens)[None], self.layout, self._device, self._positions)
        abilities.choose_kernels(inputs)
        return inputs

    @torch.compiler.disable
    def _pad_output(self, output: ModelOutput) -> ModelOutput:
        index = to_device(self._computed_index.ravel(), self._device)
        for name, value in list(output.items()):
            if name not in (*CACHES, *_GENERATION_ONLY):
                output[name] = self._pad(name, value, index)
        self._hidden_states = output.last_hidden_state
        return output

    def _pad(self, name: str, value: object, index: Tensor) -> object:
        if isinstance(value, tuple | list):
            return type(value)(self._pad(name, item, index) for item in value)
        if value is None:
            return None
        size = self.layout.tree.size
        if isinstance(value, Tensor) and value.ndim == 2 and len(value) == size and "router" in name:
            return select_with_zeros(value, 0, index)  # Routers see all rows' tokens in one dimension.
        if isinstance(value, Tensor) and value.ndim > 2:
            for dimension in (0, 1):  # Gemma 3n stacks several hidden states before the rows.
                if value.shape[dimension : dimension + 2] == (1, size):
                    padded = select_with_zeros(value.squeeze(dimension), dimension, index)
                    return padded.unflatten(dimension, self._computed_index.shape)
        raise NotImplementedError(f"its output `{name}` does not have a value for each token")

    @torch.compiler.disable
    def run_head(self, head_forward: Callable[..., Tensor], hidden: Tensor, *args: object, **kwargs: object) -> Tensor:
        """Stand in for the `forward` of the model's head, and run it once for each token of the tree."""
        columns = self._columns_of(hidden)
        if columns is None or args or kwargs:
            return head_forward(hidden, *args, **kwargs)
        computed_index = self._computed_index[:, columns]
        _, first_places, inverse = np.unique(computed_index.ravel(), return_index=True, return_inverse=True)
        if len(first_places) == computed_index.size:
            return head_forward(hidden)
        rows, kept_columns = (to_device(index, hidden.device) for index in divmod(first_places, hidden.shape[1]))
        logits = head_forward(hidden[rows, kept_columns][None])[0]
        return logits.index_select(0, to_device(inverse, logits.device)).unflatten(0, computed_index.shape)

    def _columns_of(self, hidden: Tensor) -> slice | None:
        """Return which columns of the last hidden states a tensor is a view of, or None if it is anything else."""
        whole = self._hidden_states
        if whole is None or type(hidden) is not Tensor or hidden.ndim != 3 or whole.ndim != 3:
            return None
        is_view = hidden.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
        has_same_rows = hidden.stride() == whole.stride() and hidden.shape[::2] == whole.shape[::2]
        if not (is_view and has_same_rows):
            return None
        start = (hidden.storage_offset() - whole.storage_offset()) // whole.stride(1)
        return slice(start, start + hidden.shape[1])


def mark_missing_cache(output: ModelOutput) -> ModelOutput:
    """Return the decoder's output with a `NoCache` where it would have had a cache."""
    names = [field.name for field in dataclasses.fields(output) if field.name in CACHES]
    return type(output)(**{**output, names[0]: NoCache()}) if names else output


def _unchanged(hidden: Tensor) -> Tensor:
    return hidden
