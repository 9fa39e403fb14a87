"""CUDA's variable-length flash kernels.

They align causality to the bottom right, so a branch attends to the keys of its whole path. Those are gathered for a
few branches at a time and never saved, and their gradients are added up in fp32.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless.batching.tree import Tree
from padless.model.attention.options import AttentionOptions, Call
from padless.model.device import to_device
from padless.util.ranges import bounds_of

_LEAST_KEYS_AT_ONCE = 1 << 15

aten = torch.ops.aten


class _Launch(NamedTuple):
    """Consecutive queries, for one call of the kernel."""

    queries: slice
    key_index: Tensor | None  # None where the keys are the queries' own tokens.
    bounds: tuple[Tensor, Tensor, int, int]  # Of queries and of keys, and the longest run of each.

    def select(self, call: Call) -> tuple[Tensor, Tensor, Tensor]:
        if self.key_index is None:
            return call.query[self.queries], call.key[self.queries], call.value[self.queries]
        return call.query[self.queries], *(each.index_select(0, self.key_index) for each in (call.key, call.value))


def _runs(tree: Tree, rules: AttentionOptions) -> Iterator[tuple[int, np.ndarray]]:
    """How many queries each run has, and the tokens that they see. A branch is one run in each chunk."""
    for common, path in zip(tree.common.tolist(), tree.paths, strict=True):
        first = common
        while first < len(path):
            chunk_start = first - first % rules.chunk if rules.chunk else 0
            end = min(len(path), chunk_start + rules.chunk) if rules.chunk else len(path)
            yield end - first, path[max(chunk_start, first + 1 - rules.window if rules.window else 0) : end]
            first = end


def _plan_launches(tree: Tree, rules: AttentionOptions, device: torch.device) -> list[_Launch]:
    groups: list[list[tuple[int, np.ndarray]]] = [[]]
    gathered = 0
    for run in _runs(tree, rules):
        if gathered + len(run[1]) > max(tree.size, _LEAST_KEYS_AT_ONCE):
            groups.append([])
            gathered = 0
        groups[-1].append(run)
        gathered += len(run[1])
    launches, start = [], 0
    for runs in groups:
        queries, keys = [count for count, _ in runs], [len(seen) for _, seen in runs]
        index = None if queries == keys else to_device(np.concatenate([seen for _, seen in runs]), device)
        query_bounds, key_bounds = (to_device(bounds_of(each).astype(np.int32), device) for each in (queries, keys))
        # Told of single queries, the kernel would take its path for decoding, whose outputs have another layout.
        bounds = query_bounds, key_bounds, max(2, *queries), max(2, *keys)
        launches.append(_Launch(slice(start, start + sum(queries)), index, bounds))
        start += sum(queries)
    return launches


@contextlib.contextmanager
def _seeded(call: Call) -> Iterator[None]:
    if not (call.rules.dropout and call.query.is_cuda):
        yield
        return
    with torch.random.fork_rng([call.query.device]):
        torch.cuda.default_generators[call.query.device.index].manual_seed(call.seed)
        yield


class TorchFlash:
    """torch's own copy of FlashAttention. Its public `varlen_attn` has no dropout, and takes no log-sum-exp back."""

    name = "torch's flash"

    def suits(self, query: Tensor, rules: AttentionOptions) -> bool:
        return self._suits_device(query) and rules.softcap is None and rules.slopes is None

    @staticmethod
    def _suits_device(query: Tensor) -> bool:
        if not (query.is_cuda and torch.version.cuda and query.dtype in (torch.float16, torch.bfloat16)):
            return False
        capability = torch.cuda.get_device_capability(query.device)
        # Only the A100 and H100 have the shared memory for the backward pass of the largest heads.
        return capability >= (8, 0) and query.shape[-1] <= (256 if capability in ((8, 0), (9, 0)) else 192)

    @staticmethod
    def _options(rules: AttentionOptions) -> dict[str, Any]:
        window = {"window_size_left": rules.window - 1, "window_size_right": 0} if rules.window else {}
        return {"scale": rules.scale, **window}

    def launch_forward(
        self, tensors: tuple[Tensor, ...], bounds: Any, rules: AttentionOptions
    ) -> tuple[Tensor, Tensor, Any]:
        """The output, the log-sum-exp, and the state of the generator."""
        output, total, *state, _ = aten._flash_attention_forward(
            *tensors, *bounds, rules.dropout, True, False, **self._options(rules)
        )
        return output, total, state

    def launch_backward(self, tensors: tuple[Tensor, ...], bounds: Any, rules: AttentionOptions, state: Any) -> Any:
        """`tensors` are the gradient, query, key, value, output and log-sum-exp."""
        if state is None:
            state = [torch.empty(shape, dtype=torch.uint64, device=tensors[0].device) for shape in ((2,), ())]
        return aten._flash_attention_backward(*tensors, *bounds, rules.dropout, True, *state, **self._options(rules))

    @staticmethod
    def _launches(call: Call) -> list[_Launch]:
        name = "launches", call.rules.window, call.rules.chunk, call.query.device
        if name not in call.tree.cache:
            call.tree.cache[name] = _plan_launches(call.tree, call.rules, call.query.device)
        return call.tree.cache[name]

    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        with _seeded(call):
            parts = [self.launch_forward(each.select(call), each.bounds, call.rules) for each in self._launches(call)]
        outputs, totals, _ = zip(*parts, strict=True)
        return (outputs[0], totals[0]) if len(parts) == 1 else (torch.cat(outputs), torch.cat(totals, -1))

    def backward(self, call: Call, output: Tensor, log_sum_exp: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        def gradients(launch: _Launch) -> Any:
            inputs, own = launch.select(call), launch.queries
            # Only a forward call tells the generator's state, so with dropout it is made again.
            state = self.launch_forward(inputs, launch.bounds, call.rules)[2] if call.rules.dropout else None
            tensors = grad[own], *inputs, output[own], log_sum_exp[..., own].contiguous()
            return self.launch_backward(tensors, launch.bounds, call.rules, state)

        launches = self._launches(call)
        with _seeded(call):
            if len(launches) == 1 and launches[0].key_index is None:
                return gradients(launches[0])
            query_grad = torch.empty_like(call.query)
            key_grad, value_grad = (torch.zeros_like(each, dtype=torch.float32) for each in (call.key, call.value))
            for launch in launches:
                query_grad[launch.queries], *parts = gradients(launch)
                for total, part in zip((key_grad, value_grad), parts, strict=True):
                    if launch.key_index is None:
                        total[launch.queries] += part
                    else:
                        total.index_add_(0, launch.key_index, part.float())
        return query_grad, key_grad, value_grad


@functools.cache
def flash_attn_interface() -> Any:
    """The interface of flash-attn 2, from 2.7 on. Other releases differ in their calls, and not all state a version."""
    try:
        from flash_attn import flash_attn_interface as interface
    except ImportError:
        return None
    backward = getattr(interface, "_flash_attn_varlen_backward", None)
    is_operator = hasattr(torch.ops.flash_attn, "_flash_attn_varlen_backward")
    return interface if backward and (is_operator or "window_size_left" in str(inspect.signature(backward))) else None


class FlashAttn(TorchFlash):
    """The flash-attn package, which adds softcap and ALiBi."""

    name = "flash-attn"

    def suits(self, query: Tensor, rules: AttentionOptions) -> bool:
        return self._suits_device(query) and bool(flash_attn_interface()) and not (rules.softcap and rules.dropout)

    @staticmethod
    def _options(rules: AttentionOptions) -> dict[str, Any]:
        return {
            "dropout_p": rules.dropout,
            "softmax_scale": rules.scale,
            "causal": True,
            "window_size_left": rules.window - 1 if rules.window else -1,
            "window_size_right": 0 if rules.window else -1,
            "softcap": rules.softcap or 0.0,
            "alibi_slopes": None if rules.slopes is None else rules.slopes.float(),
        }

    def launch_forward(
        self, tensors: tuple[Tensor, ...], bounds: Any, rules: AttentionOptions
    ) -> tuple[Tensor, Tensor, Any]:
        forward = flash_attn_interface()._flash_attn_varlen_forward
        output, total, _, state = forward(*tensors, *bounds, **self._options(rules))
        return output, total, state

    def launch_backward(self, tensors: tuple[Tensor, ...], bounds: Any, rules: AttentionOptions, state: Any) -> Any:
        gradients = [torch.empty_like(each) for each in tensors[1:4]]
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        flash_attn_interface()._flash_attn_varlen_backward(
            *tensors, *gradients, *bounds, **self._options(rules), deterministic=is_deterministic, rng_state=state
        )
        return gradients
