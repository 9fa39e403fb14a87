"""CUDA's variable-length flash kernels.

They align causality to the bottom right, so a branch attends to the keys of its whole path. Those are gathered for a
few branches at a time and never saved, and their gradients are added up in fp32.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless.batching.tree import Tree
from padless.model.attention.options import AttentionOptions, Gradients, KernelCall
from padless.model.device import to_device
from padless.util.ranges import bounds_of

# One launch gathers as many keys as the tree has tokens, or this many if that is more.
_LEAST_KEYS_AT_ONCE = 1 << 15

aten = torch.ops.aten

_RngState = list[Tensor] | Tensor  # torch's kernel describes its generator with two tensors, and flash-attn with one.


class _Run(NamedTuple):
    """Consecutive queries of one branch, which the kernel takes for a sequence."""

    query_count: int
    key_index: np.ndarray  # Where the keys that they see are in the tree.


class _Bounds(NamedTuple):
    """Where the runs of a launch begin and end. The fields are in the order of the kernels' arguments."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class _Launch(NamedTuple):
    """Consecutive runs that go to the kernel in one call."""

    queries: slice
    key_index: Tensor | None  # This is None where the keys are the queries' own tokens.
    bounds: _Bounds

    def select(self, call: KernelCall) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values of this launch."""
        query = call.query[self.queries]
        if self.key_index is None:
            return query, call.key[self.queries], call.value[self.queries]
        return query, call.key.index_select(0, self.key_index), call.value.index_select(0, self.key_index)


def _runs(tree: Tree, options: AttentionOptions) -> Iterator[_Run]:
    """Yield a run for each branch, or under chunked attention for each chunk of each branch."""
    for common, path in zip(tree.common.tolist(), tree.paths, strict=True):
        start = common
        while start < len(path):
            first_key, end = 0, len(path)
            if options.chunk:
                first_key = start - start % options.chunk
                end = min(end, first_key + options.chunk)
            if options.window:
                first_key = max(first_key, start + 1 - options.window)
            yield _Run(end - start, path[first_key:end])
            start = end


def _group_runs(tree: Tree, options: AttentionOptions) -> list[list[_Run]]:
    """Return the runs of each launch, so that none gathers too many keys."""
    most_keys = max(tree.size, _LEAST_KEYS_AT_ONCE)
    groups: list[list[_Run]] = [[]]
    key_count = 0
    for run in _runs(tree, options):
        if key_count + len(run.key_index) > most_keys:
            groups.append([])
            key_count = 0
        groups[-1].append(run)
        key_count += len(run.key_index)
    return groups


def _plan_launches(tree: Tree, options: AttentionOptions, device: torch.device) -> list[_Launch]:
    launches = []
    start = 0
    for runs in _group_runs(tree, options):
        query_counts = [run.query_count for run in runs]
        key_counts = [len(run.key_index) for run in runs]
        key_index = None
        if query_counts != key_counts:
            key_index = to_device(np.concatenate([run.key_index for run in runs]), device)
        bounds = _Bounds(
            to_device(bounds_of(query_counts).astype(np.int32), device),
            to_device(bounds_of(key_counts).astype(np.int32), device),
            # Told of single queries, the kernel would take its path for decoding, whose outputs have another layout.
            max(2, *query_counts),
            max(2, *key_counts),
        )
        end = start + sum(query_counts)
        launches.append(_Launch(slice(start, end), key_index, bounds))
        start = end
    return launches


def _launches(call: KernelCall) -> list[_Launch]:
    tree, options, device = call.tree, call.options, call.query.device
    cache_key = "launches", options.window, options.chunk, device
    return tree.cached(cache_key, lambda: _plan_launches(tree, options, device))


@contextlib.contextmanager
def _seeded(call: KernelCall) -> Iterator[None]:
    """Let dropout draw from the call's seed, and afterwards put the device's generator back as it was."""
    if not (call.options.dropout and call.query.is_cuda):
        yield
        return
    with torch.random.fork_rng([call.query.device]):
        torch.cuda.default_generators[call.query.device.index].manual_seed(call.seed)
        yield


def _can_run_flash(query: Tensor) -> bool:
    """Tell whether FlashAttention runs on the query's device, dtype and head size."""
    if not (query.is_cuda and torch.version.cuda and query.dtype in (torch.float16, torch.bfloat16)):
        return False
    capability = torch.cuda.get_device_capability(query.device)
    # Only the A100 and H100 have the shared memory for the backward pass of the largest heads.
    largest_head = 256 if capability in ((8, 0), (9, 0)) else 192
    return capability >= (8, 0) and query.shape[-1] <= largest_head


class TorchFlash:
    """torch's own copy of FlashAttention. Its public `varlen_attn` has no dropout, and takes no log-sum-exp back."""

    name = "torch's flash"

    def supports(self, query: Tensor, options: AttentionOptions) -> bool:
        return _can_run_flash(query) and options.softcap is None and options.slopes is None

    @staticmethod
    def _keywords(options: AttentionOptions) -> dict[str, object]:
        window = {"window_size_left": options.window - 1, "window_size_right": 0} if options.window else {}
        return {"scale": options.scale, **window}

    def launch_forward(
        self, tensors: tuple[Tensor, ...], bounds: _Bounds, options: AttentionOptions
    ) -> tuple[Tensor, Tensor, _RngState]:
        """Call the kernel on query, key and value. Return the output, the `lse` and the state of the generator."""
        output, lse, *rng_state, _ = aten._flash_attention_forward(
            *tensors, *bounds, options.dropout, True, False, **self._keywords(options)
        )
        return output, lse, rng_state

    def launch_backward(
        self, tensors: tuple[Tensor, ...], bounds: _Bounds, options: AttentionOptions, rng_state: _RngState | None
    ) -> Gradients:
        """Call the kernel's backward pass. `tensors` are the output's gradient, query, key, value, output and `lse`."""
        if rng_state is None:
            rng_state = [torch.empty(shape, dtype=torch.uint64, device=tensors[0].device) for shape in ((2,), ())]
        return aten._flash_attention_backward(
            *tensors, *bounds, options.dropout, True, *rng_state, **self._keywords(options)
        )

    def forward(self, call: KernelCall) -> tuple[Tensor, Tensor]:
        outputs, lses = [], []
        with _seeded(call):
            for launch in _launches(call):
                output, lse, _ = self.launch_forward(launch.select(call), launch.bounds, call.options)
                outputs.append(output)
                lses.append(lse)
        if len(outputs) == 1:
            return outputs[0], lses[0]
        return torch.cat(outputs), torch.cat(lses, -1)

    def backward(self, call: KernelCall, output: Tensor, lse: Tensor, grad: Tensor) -> Gradients:
        def gradients_of(launch: _Launch) -> Gradients:
            inputs, queries = launch.select(call), launch.queries
            rng_state = None
            if call.options.dropout:  # Only a forward call tells the generator's state, so that call is made again.
                rng_state = self.launch_forward(inputs, launch.bounds, call.options)[2]
            tensors = grad[queries], *inputs, output[queries], lse[..., queries].contiguous()
            return self.launch_backward(tensors, launch.bounds, call.options, rng_state)

        launches = _launches(call)
        with _seeded(call):
            if len(launches) == 1 and launches[0].key_index is None:
                return gradients_of(launches[0])
            query_grad = torch.empty_like(call.query)
            key_grad = torch.zeros_like(call.key, dtype=torch.float32)
            value_grad = torch.zeros_like(call.value, dtype=torch.float32)
            for launch in launches:
                query_grad[launch.queries], key_part, value_part = gradients_of(launch)
                if launch.key_index is None:
                    key_grad[launch.queries] += key_part
                    value_grad[launch.queries] += value_part
                else:
                    key_grad.index_add_(0, launch.key_index, key_part.float())
                    value_grad.index_add_(0, launch.key_index, value_part.float())
        return query_grad, key_grad, value_grad


@functools.cache
def flash_attn_interface() -> ModuleType | None:
    """Return the interface of flash-attn 2, from 2.7 on, or None.

    Other releases differ in their calls, and not all state a version, so the calls themselves are inspected.
    """
    try:
        from flash_attn import flash_attn_interface as interface
    except ImportError:
        return None
    backward = getattr(interface, "_flash_attn_varlen_backward", None)
    is_operator = hasattr(torch.ops.flash_attn, "_flash_attn_varlen_backward")
    if not backward:
        return None
    if is_operator or "window_size_left" in str(inspect.signature(backward)):
        return interface
    return None


class FlashAttn(TorchFlash):
    """The kernel of the flash-attn package, which adds softcap and ALiBi."""

    name = "flash-attn"

    def supports(self, query: Tensor, options: AttentionOptions) -> bool:
        if not _can_run_flash(query) or flash_attn_interface() is None:
            return False
        return not (options.softcap and options.dropout)

    @staticmethod
    def _interface() -> ModuleType:
        interface = flash_attn_interface()
        assert interface is not None, "`supports` is false without flash-attn."
        return interface

    @staticmethod
    def _keywords(options: AttentionOptions) -> dict[str, object]:
        return {
            "dropout_p": options.dropout,
            "softmax_scale": options.scale,
            "causal": True,
            "window_size_left": options.window - 1 if options.window else -1,
            "window_size_right": 0 if options.window else -1,
            "softcap": options.softcap or 0.0,
            "alibi_slopes": None if options.slopes is None else options.slopes.float(),
        }

    def launch_forward(
        self, tensors: tuple[Tensor, ...], bounds: _Bounds, options: AttentionOptions
    ) -> tuple[Tensor, Tensor, _RngState]:
        forward = self._interface()._flash_attn_varlen_forward
        output, lse, _, rng_state = forward(*tensors, *bounds, **self._keywords(options))
        return output, lse, rng_state

    def launch_backward(
        self, tensors: tuple[Tensor, ...], bounds: _Bounds, options: AttentionOptions, rng_state: _RngState | None
    ) -> Gradients:
        _, query, key, value, *_ = tensors
        gradients = torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        self._interface()._flash_attn_varlen_backward(
            *tensors,
            *gradients,
            *bounds,
            **self._keywords(options),
            deterministic=is_deterministic,
            rng_state=rng_state,
        )
        return gradients
