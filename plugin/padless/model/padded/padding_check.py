"""The start-up check's part for padded calls: which kinds of padding a tree answers as this model does.

Models differ in what they make of padding. Most count it among the positions, and some do not. A sliding window counts
a hole, and a recurrent layer may carry the padding on. So each kind is tried on the model itself.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from padless.batching.layout import LayoutOptions
from padless.model.check import Abilities, distance, in_check_mode
from padless.model.device import is_dtensor, is_out_of_memory, is_sharded, to_device
from padless.model.hugging_face.rotary import is_rotary_embedding
from padless.model.padded.calls import CannotShare, PaddedCall
from padless.model.padded.decoder import DecoderBackbone
from padless.model.padded.tree_call import TreeCall
from padless.model.patching import Patch, patched_attributes
from padless.util.ranges import expand

# How a model numbers tokens when the caller does not: by their column, or by the real tokens before them.
Numbering = Literal["column", "count"]

_WIDTH = 16
_CALL_ERRORS = (IndexError, RuntimeError, TypeError, ValueError)
_LEAST_TOLERANCE = 1e-4
_NOISE_FACTOR = 3
_NEAR_PADDING = 3  # A convolution or a state passes padding on to the first tokens after it, and a median hides those.


class Allowance(NamedTuple):
    """Says up to which width rows of one kind may run as a tree, and how the model numbers their tokens."""

    width: float = 0
    numbering: Numbering = "column"


class PaddingRules(NamedTuple):
    """What the check has found. Padding on the right, with positions from 0, is always allowed."""

    left_padding: Allowance
    holes: Allowance
    own_positions: Allowance
    is_shiftable: bool  # Whether only the distances between positions count, so that each sequence may start at 0.
    position_limit: float  # From here on, the rotary frequencies of all rows go by the batch's highest position.

    def positions_of(self, call: PaddedCall) -> np.ndarray:
        """Return the position to give each real token, or raise `CannotShare`."""
        width = call.tokens.shape[1]
        numbering: Numbering = "column"
        for is_present, allowance, kind in (
            (call.has_left_padding, self.left_padding, "padding on the left"),
            (call.has_holes, self.holes, "padding between its tokens"),
        ):
            if is_present:
                if width > allowance.width:
                    raise CannotShare(f"a row has {kind}, which changes this model's results")
                numbering = allowance.numbering
        if max(width, 0 if call.positions is None else call.positions.max() + 1) > self.position_limit:
            raise CannotShare("it is so long that the model picks its rotary frequencies by the batch's width")
        positions = _positions(call, numbering)
        sequences, counts = expand(np.diff(call.bounds))
        is_default = np.array_equal(positions, counts) and not (call.has_left_padding or call.has_holes)
        if call.positions is not None and not is_default and max(width, positions.max()) > self.own_positions.width:
            raise CannotShare("it has `position_ids`, which this model does not follow in every layer")
        if self.is_shiftable:
            return positions - np.minimum.reduceat(positions, call.bounds[:-1])[sequences]
        return positions


def _positions(call: PaddedCall, numbering: Numbering) -> np.ndarray:
    if call.positions is not None:
        return call.positions[call.is_real]
    return np.nonzero(call.is_real)[1] if numbering == "column" else expand(np.diff(call.bounds))[1]


def check_padding(
    backbone: DecoderBackbone, abilities: Abilities, token_multiple: int, device: torch.device
) -> PaddingRules:
    """Try each kind of padding. All ranks call this together, after the check of flat rows."""
    with in_check_mode(backbone.headless), torch.no_grad():
        return _Trials(backbone, abilities, token_multiple, device).run()


class _Trials:
    """Runs one short row of each kind through the stock decoder and as a tree."""

    def __init__(
        self, backbone: DecoderBackbone, abilities: Abilities, token_multiple: int, device: torch.device
    ) -> None:
        self._backbone, self._abilities, self._device = backbone, abilities, device
        self._options = LayoutOptions(token_multiple=token_multiple)
        self._tolerance = max(_LEAST_TOLERANCE, _NOISE_FACTOR * abilities.noise)
        self._tokens = (np.arange(_WIDTH)[None] * 37 + 11) % backbone.config.vocab_size
        self._shrunk_limits = backbone.shrunk_limits()
        limits = [vars(owner)[name] for owner, name, _ in self._shrunk_limits]
        self._shortest_limit = min((limit for limit in limits if type(limit) is int), default=0)

    def run(self) -> PaddingRules:
        backbone, columns = self._backbone, np.arange(_WIDTH)[None]
        try:
            right_distance = self._distances(self._call(columns < 11), ["column"], self._shrunk_limits)[0]
        except NotImplementedError as error:
            raise backbone.refusal(str(error)) from error
        if not right_distance <= self._tolerance:
            raise backbone.refusal(f"padding on the right moves its hidden states by {right_distance:.1%}")
        # Only attention on the tree is known to have no other reach than the limits that were shrunk.
        has_only_attention = backbone.has_only_tree_attention()
        return PaddingRules(
            left_padding=self._allowance(self._call(columns >= 5)),
            holes=self._allowance(self._call((columns < 3) | (columns >= 8))) if has_only_attention else Allowance(),
            own_positions=self._allowance(self._call(columns >= 0, columns + columns // 2 + 3)),
            is_shiftable=self._is_shiftable(),
            position_limit=backbone.longest_sharing or math.inf,
        )

    def _call(self, is_real: np.ndarray, positions: np.ndarray | None = None) -> PaddedCall:
        return PaddedCall.of_rows(self._tokens, is_real, positions)

    def _allowance(self, call: PaddedCall) -> Allowance:
        """Try a row that reaches beyond the model's windows and chunks and, if that fails, one that does not."""
        attempts: list[tuple[float, list[Patch]]] = [(math.inf, self._shrunk_limits)]
        if self._shortest_limit:
            attempts.append((self._shortest_limit - 1, self._backbone.ignored_softcap()))
        for width, patches in attempts:
            by_column, by_count = self._distances_or_infinity(call, ["column", "count"], patches)
            if min(by_column, by_count) <= self._tolerance:
                return Allowance(width, "count" if by_count < by_column / 4 else "column")
        return Allowance()

    def _is_shiftable(self) -> bool:
        """Tell whether positions only ever rotate the queries and keys that attention multiplies."""
        config = self._backbone.config
        if self._backbone.longest_sequence:  # Its positions are learned.
            return False
        far_shift = max(getattr(config, "max_position_embeddings", 0) - _WIDTH, 1)
        rotaries = [module for module in self._backbone.inner.modules() if is_rotary_embedding(module)]
        # Shifted for all but the rotary embeddings, the results must be the very same. So no precision hides a fault.
        unshifted: list[Patch] = [
            (rotary, "forward", partial(_shifted_back, rotary.forward, far_shift)) for rotary in rotaries
        ]
        uneven = _uneven_weights(self._backbone.inner)
        try:
            usual, repeated = self._run_shifted(0, []), self._run_shifted(0, [])
            if not distance(usual, self._run_shifted(far_shift, unshifted)) <= _NOISE_FACTOR * distance(
                usual, repeated
            ):
                return False
            return distance(self._run_shifted(0, uneven), self._run_shifted(5, uneven)) <= self._tolerance
        except _CALL_ERRORS as error:
            if is_out_of_memory(error):
                raise
            return False

    def _run_shifted(self, shift: int, patches: list[Patch]) -> list[Tensor]:
        call = self._call(np.ones((1, _WIDTH), bool))
        with patched_attributes(*patches):
            return self._run_tree(call, np.arange(_WIDTH) + shift)

    def _distances_or_infinity(
        self, call: PaddedCall, numberings: list[Numbering], patches: list[Patch]
    ) -> list[float]:
        try:
            return self._distances(call, numberings, patches)
        except _CALL_ERRORS as error:
            if is_out_of_memory(error):
                raise
            return [math.inf] * len(numberings)  # Such calls are left to the stock model, and to its own error.

    def _distances(self, call: PaddedCall, numberings: list[Numbering], patches: list[Patch]) -> list[float]:
        """Return how far a tree is from the stock decoder, for each way of numbering the tokens."""
        with patched_attributes(*patches):
            expected = self._parts(self._run_stock(call), call)
            distances = [distance(expected, self._run_tree(call, _positions(call, way))) for way in numberings]
        return [math.inf if math.isnan(value) else value for value in distances]

    def _run_tree(self, call: PaddedCall, positions: np.ndarray) -> list[Tensor]:
        tree_call = TreeCall(call, positions, self._options, self._device)
        return self._parts(tree_call.run(self._backbone, self._abilities, {}).last_hidden_state, call)

    def _run_stock(self, call: PaddedCall) -> Tensor:
        arrays = {"input_ids": call.tokens, "attention_mask": call.is_real.astype(np.int64)}
        if call.positions is not None:
            arrays["position_ids"] = call.positions
        tensors = {name: to_device(array, self._device) for name, array in arrays.items()}
        with patched_attributes(*self._backbone.stock_attention(is_fused=False)):
            return self._backbone.headless(**tensors, use_cache=False, return_dict=True).logits

    def _parts(self, hidden: Tensor, call: PaddedCall) -> list[Tensor]:
        """Return the hidden states of all real tokens, and those of the first tokens after the last padding."""
        real_columns = np.flatnonzero(call.is_real[0])
        last_start = real_columns[np.diff(real_columns, prepend=-2) > 1][-1]
        return [hidden[0, real_columns.tolist()], hidden[0, last_start : last_start + _NEAR_PADDING]]


def _shifted_back(
    embed: Callable[..., object], shift: int, hidden: Tensor, position_ids: Tensor, *args: object, **kwargs: object
) -> object:
    return embed(hidden, position_ids - shift, *args, **kwargs)


def _uneven_weights(model: nn.Module) -> list[Patch]:
    """Return patches that make the channels of each vector of weights differ.

    A scale after the rotation, as HunYuan has, shows only then, and those of a new model are all equal.
    """
    patches: list[Patch] = []
    for module in () if is_sharded(model) else model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim == 1 and weight.is_floating_point() and not is_dtensor(weight):
                channels = torch.arange(len(weight), device=weight.device)
                patches.append((module, name, weight * (0.75 + channels % 3 / 4).to(weight.dtype)))
    return patches
