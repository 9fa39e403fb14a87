"""The start-up check: on this model and device, a flat row must give what its sequences give alone."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from padless.batching.flat import Batch, flat_bounds
from padless.batching.layout import HostCopy, Layout, LayoutOptions
from padless.model.adapters import adds_regulariser, refuse_unsuited_adapters, with_zeros_replaced
from padless.model.attention.announcement import announce_kernels
from padless.model.attention.attend import CallSignature, TreeHandle
from padless.model.attention.by_node import ByNode
from padless.model.attention.kernel_check import find_faulty_kernels
from padless.model.attention.options import AttentionOptions
from padless.model.backbone import Backbone
from padless.model.device import is_dtensor, is_out_of_memory, is_sharded, to_device, whole_tensor
from padless.model.flat_pass import run_pass
from padless.model.heads import ChunkedLossHead, LogitsHead, LossOptions
from padless.model.inputs import FlatInputs, targets_of
from padless.model.patching import Patch, patched_attributes
from padless.model.precision import rounding_step, without_fp8
from padless.model.recurrent.scan_check import find_scans_with_bounds
from padless.util.errors import PadlessError, warn_once

_LENGTHS = [12, 7, 11]
_COMMON_PREFIX = 8  # The tokens that the first and the last sequence have in common.
_LEAST_TOLERANCE = 1e-3
_NOISE_FACTOR = 3
_CHANGES_ITS_LOGITS = "the model does something of its own to its logits"


class Abilities(NamedTuple):
    """The shortcuts that the check has found to be exact for a model."""

    shares_prefixes: bool
    why_not_chunk: str | None  # None if the loss can be computed a chunk of logits at a time.
    faulty_kernels: frozenset[str] = frozenset()  # The names of the attention kernels that must not be used.
    noise: float = 0.0  # How far one step of rounding in the embeddings moves the logits.
    scans_with_bounds: frozenset[str] = frozenset()  # The names of the scans that take the bounds of sequences.

    def choose_kernels(self, inputs: FlatInputs) -> None:
        """Have a pass use only the kernels that have passed."""
        inputs.handle.faulty_kernels, inputs.scans_with_bounds = self.faulty_kernels, self.scans_with_bounds


class _Result(NamedTuple):
    logits: list[Tensor]  # One tensor for each sequence.
    gradient: Tensor | None  # The loss's gradient for the embedding of each computed token.


class _Distances(NamedTuple):
    logits: float
    gradients: float

    def are_within(self, tolerances: "_Distances") -> bool:
        return self.logits <= tolerances.logits and self.gradients <= tolerances.gradients


def check(
    backbone: Backbone, model: nn.Module, device: torch.device, token_multiple: int, *, checks_gradients: bool = True
) -> Abilities:
    """Refuse a model that leaks, and say which shortcuts are exact. The check draws no random number."""
    refuse_unsuited_adapters(backbone, model)
    with in_check_mode(model):
        backbone.has_regulariser = adds_regulariser(backbone, model, device)
        return _find_abilities(backbone, _Comparison(backbone, model, device, token_multiple, checks_gradients))


@contextlib.contextmanager
def in_check_mode(model: nn.Module) -> Iterator[None]:
    """For a `with` block, have the model run without dropout, checkpointing and FP8, and with adapters that count."""
    modules = list(model.modules())
    patches: list[Patch] = [(module, "training", False) for module in modules]
    patches += [(module, "checkpoint_fn", _call) for module in modules if "checkpoint_fn" in vars(module)]
    try:
        with torch.inference_mode(False), patched_attributes(*patches), without_fp8(model), with_zeros_replaced(model):
            yield
    finally:
        torch.clear_autocast_cache()  # It holds copies of the weights that lead no gradient back.


def _call(function: Callable[..., object], *arguments: object, **keywords: object) -> object:
    return function(*arguments, **keywords)


def _find_abilities(backbone: Backbone, comparison: "_Comparison") -> Abilities:
    """Try the backbone's ways of keeping sequences apart, from the fastest, until one passes."""
    first_cause = None
    while True:
        try:
            abilities = comparison.run()
        except Exception as error:
            if isinstance(error, PadlessError) or is_out_of_memory(error):
                raise
            cause = str(error) if isinstance(error, NotImplementedError) else f"a flat row fails with {error!r}"
            first_cause = first_cause or cause
            if not backbone.fall_back():
                raise backbone.refusal(first_cause) from error
        else:
            if first_cause:
                warn_once(f"Some of the model's layers are run on each sequence, which is slower, since {first_cause}.")
            return abilities


class _Comparison:
    """Runs three short sequences alone and together. It raises `NotImplementedError` for what does not match."""

    def __init__(
        self, backbone: Backbone, model: nn.Module, device: torch.device, token_multiple: int, checks_gradients: bool
    ) -> None:
        self._backbone, self._model, self._device, self._token_multiple = backbone, model, device, token_multiple
        self._vocabulary = backbone.config.vocab_size
        self._lengths = [length + -length % token_multiple for length in _LENGTHS]
        tokens = (np.arange(sum(self._lengths)) * 37 + 11) % self._vocabulary
        self._sequences = np.split(tokens, np.cumsum(self._lengths[:-1]))
        self._sequences[2][:_COMMON_PREFIX] = self._sequences[0][:_COMMON_PREFIX]
        # A backward pass of its own would upset FSDP. There, only that of the attention kernel is checked.
        self._checks_gradients = checks_gradients and not is_sharded(model)
        self._kernel_faults: dict[str, str] = {}  # By the kernel's name.
        self._scans_with_bounds: frozenset[str] = frozenset()
        self._calls: dict[CallSignature, AttentionOptions] = {}  # Those that the model makes with the chosen kernels.
        self._is_head_parallel = False

    def run(self) -> Abilities:
        with patched_attributes(*self._backbone.shrunk_limits()):
            return self._compare()

    def _compare(self) -> Abilities:
        # The plain kernel runs anywhere, so it shows which calls the model makes before any other kernel is trusted.
        self._scans_with_bounds = frozenset()
        plain, inputs = self._run_together(self._sequences, uses_plain_kernel=True)
        self._check_logits_are_whole(plain)
        # FSDP may compute in another type than that of its weights, which the logits show.
        self._rounding_step = rounding_step(self._model, self._device, plain.logits[0].dtype)
        self._kernel_faults = find_faulty_kernels(inputs.handle.calls, self._rounding_step)
        self._scans_with_bounds = find_scans_with_bounds((inputs.scans or {}).values(), self._rounding_step)
        alone = self._run_alone()
        noise = self._measure_noise(alone, inputs.layout)
        tolerances = _Distances(*np.maximum(_LEAST_TOLERANCE, _NOISE_FACTOR * np.array(noise)))
        is_plain_exact = self._distances(alone, plain, inputs.layout).are_within(tolerances)
        together = self._run_with_sound_kernels(alone, tolerances) if is_plain_exact else self._run_unshared()
        self._check_for_leak(together, noise.logits)
        distances = self._distances(alone, together, inputs.layout)
        for name, error, tolerance in zip(_Distances._fields, distances, tolerances, strict=True):
            if not error <= tolerance:  # NaN fails too.
                raise NotImplementedError(
                    f"the {name} of a flat row are {error:.1%} away from those of its examples alone"
                )
        shares_prefixes = not self._backbone.why_never_share() and self._is_sharing_exact(alone, tolerances)
        why_not_chunk = self._why_not_chunk(together.logits) if self._backbone.predicts_tokens else None
        announce_kernels(self._calls, self._kernel_faults)
        for fault in self._kernel_faults.values():
            warn_once(f"The next attention kernel is used, which may be slower, since {fault}.")
        return Abilities(
            shares_prefixes, why_not_chunk, frozenset(self._kernel_faults), noise.logits, self._scans_with_bounds
        )

    def _check_logits_are_whole(self, result: _Result) -> None:
        if not (self._is_head_parallel and self._backbone.predicts_tokens):
            return
        width = result.logits[0].shape[-1]
        if width < getattr(self._backbone.head(), "out_features", width):
            raise PadlessError(
                f"The tensor-parallel head gives this rank the logits of only {width} tokens, and the loss needs all. "
                "Shard it with `ColwiseParallel(output_layouts=Replicate())`, or with `use_local_output=False`."
            )

    def _run_unshared(self) -> _Result:
        return self._run_together(self._sequences)[0]

    def _run_with_sound_kernels(self, alone: _Result, tolerances: _Distances) -> _Result:
        """Run a model that is exact with the plain kernel, and give up each kernel with which it is not."""
        while True:
            together, inputs = self._run_together(self._sequences)
            self._calls = inputs.handle.calls
            suspects = {call.kernel.name for call in inputs.handle.calls} - {ByNode.name}
            if not suspects or self._distances(alone, together, inputs.layout).are_within(tolerances):
                return together
            for name in suspects:
                self._kernel_faults[name] = f"the attention kernel `{name}` changes this model's results"

    def _measure_noise(self, alone: _Result, layout: Layout) -> _Distances:
        """Move the embeddings by one step of rounding. What that does to the results is the model's own noise."""
        step = self._rounding_step

        def nudge(embedded: Tensor) -> Tensor:
            signs = torch.arange(embedded.numel(), device=embedded.device).view(embedded.shape) % 3 - 1
            return (embedded.float() * (1 + step * signs)).to(embedded.dtype)

        with self._changing_embeddings(nudge):
            # In half precision, eager attention rounds its scores and a fused one does not: pythia moves by 10%.
            nudged = self._run_alone(is_fused=step > _LEAST_TOLERANCE / 10)
        return self._distances(alone, nudged, layout)

    def _check_for_leak(self, together: _Result, noise: float) -> None:
        other_first = (self._sequences[0] + 1) % self._vocabulary
        changed, _ = self._run_together([other_first, *self._sequences[1:]])
        # A neighbour changes the shapes of the experts' matrix products, and so their rounding. Otherwise nothing.
        has_experts = any("expert" in name or "moe" in name for name, _ in self._model.named_modules())
        tolerance = max(_LEAST_TOLERANCE / 5, noise * (2 if has_experts else 0.05))
        if not distance(together.logits[1:], changed.logits[1:]) <= tolerance:
            raise NotImplementedError(
                "changing one example of a flat row changes the logits of the next, so attention leaks"
            )

    def _is_sharing_exact(self, alone: _Result, tolerances: _Distances) -> bool:
        try:
            shared, inputs = self._run_together(self._sequences, shares_prefixes=True)
        except NotImplementedError:
            return False
        distances = self._distances(alone, shared, inputs.layout)
        # Most of the last sequence is prefix, so a median over all of it would hide a fault in its branch.
        branch_distance = distance([alone.logits[2][_COMMON_PREFIX:]], [shared.logits[2][_COMMON_PREFIX:]])
        return bool(distances.are_within(tolerances) and branch_distance <= tolerances.logits)

    @torch.no_grad()
    def _why_not_chunk(self, logits: list[Tensor]) -> str | None:
        if self._is_head_parallel:
            return "the model's head is tensor-parallel"
        if not self._backbone.has_plain_head():
            return "the model's head is not a plain linear layer"
        batch = self._batch(self._sequences)
        batch["labels"] = batch["input_ids"]
        inputs = self._inputs(batch, shares_prefixes=False)
        targets = targets_of(batch, inputs.layout, self._device)
        assert targets is not None
        head = ChunkedLossHead(self._backbone, targets, LossOptions())
        try:
            chunked = head.read(run_pass(self._backbone, self._model, inputs, head, head.patches).from_head)
        except (RuntimeError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            return _CHANGES_ITS_LOGITS
        assert chunked.losses is not None
        assert chunked.loss_sum is not None
        before_targets = torch.cat([sequence_logits[:-1] for sequence_logits in logits]).float()
        expected = functional.cross_entropy(before_targets, targets.tokens, reduction="none")
        # Only the sum has left the model as its logits, so only the sum shows what the model does to those.
        mean_error = (chunked.loss_sum / len(expected) - expected.mean()).abs()
        largest_error = torch.maximum((chunked.losses - expected).abs().max(), mean_error)
        # A loss is a difference of logits, so it is as rough as the largest of them.
        tolerance = max(_LEAST_TOLERANCE / 10, 2 * self._rounding_step) * before_targets.abs().max().clamp(min=1)
        return None if largest_error <= tolerance else _CHANGES_ITS_LOGITS

    def _distances(self, alone: _Result, other: _Result, layout: Layout) -> _Distances:
        gradient_distance = 0.0
        if alone.gradient is not None and other.gradient is not None:
            # A shared token's gradient is the sum of those that it has in each of its sequences.
            index = to_device(layout.computed_index, self._device)
            expected = torch.zeros_like(other.gradient).index_add_(0, index, alone.gradient)
            gradient_distance = distance(
                list(expected[index].split(self._lengths)), list(other.gradient[index].split(self._lengths))
            )
        return _Distances(distance(alone.logits, other.logits), gradient_distance)

    def _run_alone(self, *, is_fused: bool = False) -> _Result:
        logits, gradients = [], []
        for sequence in self._sequences:
            row = to_device(sequence[None], self._device)
            forward = partial(self._backbone.call_unchanged, self._model, row, is_fused=is_fused)
            result = self._differentiate(forward, [sequence])
            logits += result.logits
            if result.gradient is not None:
                gradients.append(result.gradient)
        return _Result(logits, torch.cat(gradients) if gradients else None)

    def _run_together(
        self, sequences: list[np.ndarray], *, shares_prefixes: bool = False, uses_plain_kernel: bool = False
    ) -> tuple[_Result, FlatInputs]:
        with torch.set_grad_enabled(self._checks_gradients):
            inputs = self._inputs(self._batch(sequences), shares_prefixes=shares_prefixes)
        if uses_plain_kernel:
            inputs.handle, inputs.scans = TreeHandle(inputs.layout.tree, ByNode()), {}
        head = LogitsHead(self._backbone, to_device(inputs.layout.computed_index, self._device))

        def call_head(hidden: Tensor) -> Tensor:
            # FSDP2's weights are plain tensors by now, so only tensor parallelism leaves a `DTensor`.
            self._is_head_parallel = is_dtensor(getattr(self._backbone.head(), "weight", None))
            return head(hidden)

        def forward() -> Tensor:
            return head.logits_in(run_pass(self._backbone, self._model, inputs, call_head).from_head)

        return self._differentiate(forward, sequences), inputs

    def _batch(self, sequences: list[np.ndarray]) -> Batch:
        return {"input_ids": torch.from_numpy(np.concatenate(sequences))[None], **flat_bounds(self._lengths)}

    def _inputs(self, batch: Batch, *, shares_prefixes: bool) -> FlatInputs:
        options = LayoutOptions(shares_prefixes, self._token_multiple, self._backbone.longest_sharing)
        inputs = FlatInputs(batch["input_ids"], HostCopy(batch).layout(options), self._device)
        inputs.handle.faulty_kernels = frozenset(self._kernel_faults)
        inputs.scans_with_bounds = self._scans_with_bounds
        return inputs

    def _differentiate(self, forward: Callable[[], Tensor], sequences: list[np.ndarray]) -> _Result:
        """Call `forward`, and take a loss's gradient for the embedded tokens. No weight gets a gradient."""
        leaves: list[Tensor] = []

        def make_leaf(embedded: Tensor) -> Tensor:
            leaves.append(embedded.detach().requires_grad_())
            return leaves[-1].clone()

        with self._changing_embeddings(make_leaf), torch.set_grad_enabled(self._checks_gradients):
            logits, gradient = whole_tensor(forward())[0].to(self._device), None
            if self._checks_gradients:
                next_tokens = np.concatenate([np.roll(sequence, -1) for sequence in sequences]) % logits.shape[-1]
                loss = functional.cross_entropy(logits.float(), to_device(next_tokens, logits.device), reduction="sum")
                gradient = torch.autograd.grad(loss, leaves[0])[0].flatten(0, 1).to(self._device, torch.float32)
        return _Result(list(logits.detach().split([len(sequence) for sequence in sequences])), gradient)

    @contextlib.contextmanager
    def _changing_embeddings(self, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        def hook(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            is_head = inputs and inputs[0].is_floating_point()  # MPT's embedding is its head too.
            return output if is_head else change(output)

        with self._backbone.inner.get_input_embeddings().register_forward_hook(hook):
            yield


def distance(expected: list[Tensor], actual: list[Tensor]) -> float:
    """Return the worst sequence's median relative error. Rounding can send the odd token to another expert."""
    medians = []
    for expected_rows, actual_rows in zip(expected, actual, strict=True):
        reference, other = _centred(expected_rows), _centred(actual_rows)
        errors = (reference - other).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-20)
        medians.append(errors.median())
    return torch.stack(medians).max().item()


def _centred(rows: Tensor) -> Tensor:
    return rows.float() - rows.float().mean(-1, keepdim=True)
