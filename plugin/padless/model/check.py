"""The start-up check: on this model and device, a flat row must give what its sequences give alone."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from padless.batching.flat import flat_bounds
from padless.batching.layout import LayoutOptions
from padless.batching.tree import Tree
from padless.model.attention.reference import TOLERANCES, kernel_error
from padless.model.backbone import Backbone
from padless.model.device import autocast_dtype, is_out_of_memory, is_sharded
from padless.model.flat_pass import FlatPass
from padless.model.inputs import FlatInputs
from padless.model.patching import Patch, patched_attributes
from padless.util.errors import PadlessError, warn_once

_LENGTHS = [12, 7, 11]
_COMMON_PREFIX = 8  # Of the first and the last.
_LEAST_TOLERANCE = 1e-3
_NOISE_FACTOR = 3


class Abilities(NamedTuple):
    shares_prefixes: bool
    why_not_chunk: str | None


class _Result(NamedTuple):
    logits: list[Tensor]  # For each sequence.
    gradient: Tensor | None  # Of the loss, for the embedding of each token computed.


def check(backbone: Backbone, model: nn.Module, device: torch.device, token_multiple: int) -> Abilities:
    """Refuses a model that leaks, and says which shortcuts are exact. It draws no random number."""
    modules = list(model.modules())
    patches: list[Patch] = [(each, "training", False) for each in modules]
    patches += [(each, "checkpoint_fn", _call) for each in modules if "checkpoint_fn" in vars(each)]
    backbone.start_afresh()
    try:
        with torch.inference_mode(False), patched_attributes(*patches):
            return _find_abilities(backbone, _Check(backbone, model, device, token_multiple))
    finally:
        torch.clear_autocast_cache()  # It holds copies of the weights that lead no gradient back.


def _call(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return function(*arguments, **keywords)


def _find_abilities(backbone: Backbone, trial: "_Check") -> Abilities:
    causes = []
    while True:
        try:
            abilities = trial.run()
        except Exception as error:
            if isinstance(error, PadlessError) or is_out_of_memory(error):
                raise
            causes.append(str(error) if isinstance(error, NotImplementedError) else f"a flat row fails with {error!r}")
            if not backbone.fall_back():
                raise backbone.refusal(causes[0]) from error
        else:
            if causes:
                warn_once(f"The model's own attention is run on each sequence, which is slower, since {causes[0]}.")
            return abilities


class _Check:
    """Raises `NotImplementedError` for what does not match."""

    def __init__(self, backbone: Backbone, model: nn.Module, device: torch.device, token_multiple: int) -> None:
        self._backbone, self._model, self._device, self._token_multiple = backbone, model, device, token_multiple
        self._vocabulary = backbone.config.vocab_size
        self._lengths = [-(-each // token_multiple) * token_multiple for each in _LENGTHS]
        tokens = (np.arange(sum(self._lengths)) * 37 + 11) % self._vocabulary
        self._sequences = np.split(tokens, np.cumsum(self._lengths[:-1]))
        self._sequences[2][:_COMMON_PREFIX] = self._sequences[0][:_COMMON_PREFIX]
        # A backward pass of its own would upset FSDP. There, only that of the attention kernel is checked.
        self._differentiates = not is_sharded(model)

    def run(self) -> Abilities:
        with patched_attributes(*self._backbone.shrunk_limits()):
            return self._compare()

    def _compare(self) -> Abilities:
        together, inputs = self._flat(self._sequences)
        self._logit_type = together.logits[0].dtype  # FSDP may compute in another type than that of its weights.
        alone = self._alone()
        with self._rounded_otherwise():
            # In half precision, eager attention rounds its scores and a fused one does not: pythia moves by 10%.
            noises = self._distances(alone, self._alone(is_fused=self._precision() > _LEAST_TOLERANCE / 10), inputs)
        tolerances = np.maximum(_LEAST_TOLERANCE, _NOISE_FACTOR * noises)
        others, _ = self._flat([(self._sequences[0] + 1) % self._vocabulary, *self._sequences[1:]])
        # A neighbour changes the shapes of the experts' matrix products, and so their rounding. Otherwise nothing.
        has_experts = any("expert" in name or "moe" in name for name, _ in self._model.named_modules())
        leak = _distance(together.logits[1:], others.logits[1:])
        if not leak <= max(_LEAST_TOLERANCE / 5, noises[0] * (2 if has_experts else 0.05)):
            raise NotImplementedError(
                "changing one example of a flat row changes the logits of the next, so attention leaks"
            )
        for what, distance, tolerance in zip(
            ("logits", "gradients"), self._distances(alone, together, inputs), tolerances, strict=True
        ):
            if not distance <= tolerance:
                raise NotImplementedError(
                    f"the {what} of a flat row are {distance:.1%} away from those of its examples alone"
                )
        self._check_kernels(inputs)
        shares = False
        if not self._backbone.why_not_share(is_training=False):
            shared, inputs = self._flat(self._sequences, shares=True)
            branches = [each.logits[2][_COMMON_PREFIX:] for each in (alone, shared)]
            is_close = (self._distances(alone, shared, inputs) <= tolerances).all()
            shares = is_close and _distance(branches[:1], branches[1:]) <= tolerances[0]
        return Abilities(bool(shares), self._why_not_chunk(together.logits) if self._backbone.predicts_tokens else None)

    def _distances(self, alone: _Result, found: _Result, inputs: FlatInputs) -> np.ndarray:
        """Of the logits, and of the gradients."""
        distance = 0.0
        if alone.gradient is not None and found.gradient is not None:
            index = torch.from_numpy(inputs.layout.computed_index).to(self._device)
            expected = torch.zeros_like(found.gradient).index_add_(0, index, alone.gradient)
            distance = _distance(*(list(each[index].split(self._lengths)) for each in (expected, found.gradient)))
        return np.array([_distance(alone.logits, found.logits), distance])

    def _alone(self, *, is_fused: bool = False) -> _Result:
        def run(sequence: np.ndarray) -> _Result:
            row = torch.from_numpy(sequence)[None].to(self._device)
            return self._result(lambda: self._backbone.call_unchanged(self._model, row, is_fused=is_fused), [sequence])

        results = list(map(run, self._sequences))
        gradient = torch.cat([each.gradient for each in results]) if self._differentiates else None
        return _Result([each.logits[0] for each in results], gradient)

    def _inputs(self, sequences: list[np.ndarray], *, shares: bool = False, has_labels: bool = False) -> FlatInputs:
        ids = torch.from_numpy(np.concatenate(sequences))[None]
        batch = {"input_ids": ids, "labels": ids if has_labels else None, **flat_bounds(self._lengths)}
        with torch.set_grad_enabled(self._differentiates and not has_labels):
            return FlatInputs(
                batch, LayoutOptions(shares, self._token_multiple, self._backbone.longest_sharing), self._device
            )

    def _flat(self, sequences: list[np.ndarray], *, shares: bool = False) -> tuple[_Result, FlatInputs]:
        inputs = self._inputs(sequences, shares=shares)
        flat_pass = FlatPass(self._backbone, inputs, is_chunked=False)
        return self._result(lambda: flat_pass.run(self._model).logits, sequences), inputs

    def _result(self, forward: Callable[[], Tensor], sequences: list[np.ndarray]) -> _Result:
        """No weight gets a gradient."""
        leaves: list[Tensor] = []

        def make_leaf(embedded: Tensor) -> Tensor:
            leaves.append(embedded.detach().requires_grad_())
            return leaves[-1].clone()

        with self._changing_embeddings(make_leaf), torch.set_grad_enabled(self._differentiates):
            logits, gradient = forward()[0], None
            if self._differentiates:
                following = (
                    torch.from_numpy(np.concatenate([np.roll(each, -1) for each in sequences])) % logits.shape[-1]
                )
                loss = nn.functional.cross_entropy(logits.float(), following.to(logits.device), reduction="sum")
                gradient = torch.autograd.grad(loss, leaves[0])[0].flatten(0, 1).float()
        return _Result(list(logits.detach().split([len(each) for each in sequences])), gradient)

    @contextlib.contextmanager
    def _changing_embeddings(self, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        def hook(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            is_head = inputs and inputs[0].is_floating_point()  # MPT's embedding is its head too.
            return output if is_head else change(output)

        with self._backbone.inner.get_input_embeddings().register_forward_hook(hook):
            yield

    def _precision(self) -> float:
        """The relative step between neighbouring numbers, in the roughest type that the model computes in."""
        types = {each.dtype for each in self._model.parameters() if each.is_floating_point()}
        types |= {autocast_dtype(self._device) or torch.float32, self._logit_type}
        if self._device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32:
            types.add(torch.float16)  # TF32 has as many digits.
        return min(max(torch.finfo(each).eps for each in types), torch.finfo(torch.bfloat16).eps)

    def _rounded_otherwise(self) -> contextlib.AbstractContextManager[None]:
        """Move the embeddings by one step of rounding. What that does to the results is the model's own noise."""
        step = self._precision()

        def nudge(embedded: Tensor) -> Tensor:
            signs = torch.arange(embedded.numel(), device=embedded.device).view(embedded.shape) % 3 - 1
            return (embedded.float() * (1 + step * signs)).to(embedded.dtype)

        return self._changing_embeddings(nudge)

    def _check_kernels(self, inputs: FlatInputs) -> None:
        """Both passes of each kernel that the model called, in its shapes, on a tree that spans several tiles."""
        tree = Tree([150, 290, 40], [0, 130, 0])
        for (kernel, heads, key_heads, size, dtype, *_), rules in inputs.handle.calls.items():
            shape = {"heads": heads, "key_heads": key_heads, "size": size}
            error = kernel_error(
                tree, rules._replace(scale=size**-0.5), **shape, dtype=dtype, device=self._device, kernel=kernel
            )
            if not error <= max(TOLERANCES[dtype], 4 * self._precision()):
                raise NotImplementedError(f"the attention kernel `{kernel.name}` is {error:.1%} off on this device")

    @torch.no_grad()
    def _why_not_chunk(self, logits: list[Tensor]) -> str | None:
        is_plain = self._backbone.has_plain_head()
        found = FlatPass(self._backbone, self._inputs(self._sequences, has_labels=True), is_chunked=is_plain)
        try:
            output = found.run(self._model)
        except (RuntimeError, IndexError) as fault:
            if not is_plain or is_out_of_memory(fault):
                raise
            return "the model does something of its own to its logits"
        if not is_plain:
            return "the model's head is not a plain linear layer"
        before_targets = torch.cat([each[:-1] for each in logits]).float()
        expected = nn.functional.cross_entropy(before_targets, output.targets[0], reduction="none")
        mean = output.loss - (output.router_loss or 0)
        error = (
            torch.cat([output.target_losses, mean[None]]).float() - torch.cat([expected, expected.mean()[None]])
        ).abs()
        # A loss is a difference of logits, so it is as rough as the largest of them.
        tolerance = max(_LEAST_TOLERANCE / 10, 2 * self._precision()) * before_targets.abs().max().clamp(min=1)
        return None if error.max() <= tolerance else "the model does something of its own to its logits"


def _distance(expected: list[Tensor], found: list[Tensor]) -> float:
    """The worst sequence's median relative error. Rounding can send the odd token to another expert."""

    def error(a: Tensor, b: Tensor) -> Tensor:
        a, b = (each.float() - each.float().mean(-1, keepdim=True) for each in (a, b))
        return ((a - b).norm(dim=-1) / a.norm(dim=-1).clamp(min=1e-20)).median()

    return torch.stack([error(a, b) for a, b in zip(expected, found, strict=True)]).max().item()
