"""The start-up check: on this model and device, a flat row must give what its sequences give alone."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from padless.batches.flat import flat_bounds
from padless.batches.layout import LayoutOptions
from padless.model.backbone import Backbone
from padless.model.device import autocast_dtype, is_out_of_memory
from padless.model.flat_pass import FlatPass
from padless.model.inputs import FlatInputs
from padless.model.patching import patched_attributes
from padless.util.errors import PadlessError

_LENGTHS = [12, 7, 11]
_COMMON_PREFIX = 8  # Of the first and the last.
_LEAST_TOLERANCE = 1e-3
_NOISE_FACTOR = 3


class Abilities(NamedTuple):
    shares_prefixes: bool
    why_not_chunk: str | None


def check(backbone: Backbone, model: nn.Module, device: torch.device, token_multiple: int) -> Abilities:
    """Refuses a model that leaks, and says which shortcuts are exact. It draws no random number."""
    try:
        with torch.no_grad(), patched_attributes(*((module, "training", False) for module in model.modules())):
            return _Check(backbone, model, device, token_multiple).run()
    except Exception as error:
        if isinstance(error, PadlessError) or is_out_of_memory(error):
            raise
        raise backbone.refusal(f"a flat row fails with {error!r}") from error
    finally:
        torch.clear_autocast_cache()  # It holds copies of the weights that lead no gradient back.


class _Check:
    def __init__(self, backbone: Backbone, model: nn.Module, device: torch.device, token_multiple: int) -> None:
        self._backbone, self._model, self._device, self._token_multiple = backbone, model, device, token_multiple
        self._vocabulary = backbone.config.vocab_size
        self._lengths = [-(-each // token_multiple) * token_multiple for each in _LENGTHS]
        tokens = (np.arange(sum(self._lengths)) * 37 + 11) % self._vocabulary
        self._sequences = np.split(tokens, np.cumsum(self._lengths[:-1]))
        self._sequences[2][:_COMMON_PREFIX] = self._sequences[0][:_COMMON_PREFIX]

    def run(self) -> Abilities:
        together = self._logits(self._sequences)
        alone = self._alone()
        with self._rounded_otherwise():
            # In half precision, eager attention rounds its scores and a fused one does not: pythia moves by 10%.
            noise = _distance(alone, self._alone(is_fused=self._precision() > _LEAST_TOLERANCE / 10))
        tolerance = max(_LEAST_TOLERANCE, _NOISE_FACTOR * noise)
        others = self._logits([(self._sequences[0] + 1) % self._vocabulary, *self._sequences[1:]])
        # A neighbour changes the shapes of the experts' matrix products, and so their rounding. Otherwise nothing.
        has_experts = any("expert" in name or "moe" in name for name, _ in self._model.named_modules())
        if not _distance(together[1:], others[1:]) <= max(_LEAST_TOLERANCE / 5, noise * (2 if has_experts else 0.05)):
            raise self._backbone.refusal(
                "changing one example of a flat row changes the logits of the next, so attention leaks"
            )
        if not (distance := _distance(alone, together)) <= tolerance:
            raise self._backbone.refusal(
                f"the logits of a flat row are {distance:.1%} away from those of its examples alone"
            )

        def with_branches(logits: list[Tensor]) -> list[Tensor]:
            return [*logits, logits[0][_COMMON_PREFIX:], logits[2][_COMMON_PREFIX:]]

        shared = self._logits(self._sequences, shares=True)
        shares = _distance(with_branches(alone), with_branches(shared)) <= tolerance
        return Abilities(shares, self._why_not_chunk(together))

    def _alone(self, *, is_fused: bool = False) -> list[Tensor]:
        rows = (torch.from_numpy(each)[None].to(self._device) for each in self._sequences)
        return [self._backbone.call_unchanged(self._model, row, is_fused=is_fused)[0] for row in rows]

    def _flat(self, sequences: list[np.ndarray], *, shares: bool = False, is_chunked: bool = False) -> Any:
        ids = torch.from_numpy(np.concatenate(sequences))[None]
        batch = {"input_ids": ids, "labels": ids if is_chunked else None, **flat_bounds(self._lengths)}
        inputs = FlatInputs(batch, LayoutOptions(shares, self._token_multiple), self._device)
        return FlatPass(self._backbone, inputs, is_chunked=is_chunked).run(self._model)

    def _logits(self, sequences: list[np.ndarray], *, shares: bool = False) -> list[Tensor]:
        return list(self._flat(sequences, shares=shares).logits[0].split(self._lengths))

    def _precision(self) -> float:
        """The relative step between neighbouring numbers, in the roughest type that the model computes in."""
        types = {each.dtype for each in self._model.parameters() if each.is_floating_point()}
        types.add(autocast_dtype(self._device) or torch.float32)
        if self._device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32:
            types.add(torch.float16)  # TF32 has as many digits.
        return min(max(torch.finfo(each).eps for each in types), torch.finfo(torch.bfloat16).eps)

    @contextlib.contextmanager
    def _rounded_otherwise(self) -> Iterator[None]:
        """Move the embeddings by one step of rounding. What that does to the logits is the model's own noise."""
        step = self._precision()

        def nudge(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            if inputs and inputs[0].is_floating_point():  # MPT's embedding is also its head.
                return output
            signs = torch.arange(output.numel(), device=output.device).view(output.shape) % 3 - 1
            return (output.float() * (1 + step * signs)).to(output.dtype)

        with self._backbone.inner.get_input_embeddings().register_forward_hook(nudge):
            yield

    def _why_not_chunk(self, logits: list[Tensor]) -> str | None:
        if not self._backbone.has_plain_head():
            return "the model's head is not a plain linear layer"
        chunked = self._flat(self._sequences, is_chunked=True)
        before_targets = torch.cat([each[:-1] for each in logits]).float()
        expected = nn.functional.cross_entropy(before_targets, chunked.targets[0], reduction="none")
        found = torch.cat([chunked.target_losses, chunked.loss[None]]).float()
        error = (found - torch.cat([expected, expected.mean()[None]])).abs()
        # A loss is a difference of logits, so it is as rough as the largest of them.
        tolerance = max(_LEAST_TOLERANCE / 10, 2 * self._precision()) * before_targets.abs().max().clamp(min=1)
        return None if error.max() <= tolerance else "the model does something of its own to its logits"


def _distance(expected: list[Tensor], found: list[Tensor]) -> float:
    """The worst sequence's median relative error. Rounding can send the odd token to another expert."""

    def error(a: Tensor, b: Tensor) -> Tensor:
        a, b = (each.float() - each.float().mean(-1, keepdim=True) for each in (a, b))
        return ((a - b).norm(dim=-1) / a.norm(dim=-1).clamp(min=1e-20)).median()

    return torch.stack([error(a, b) for a, b in zip(expected, found, strict=True)]).max().item()
