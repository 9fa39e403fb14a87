"""CUDA's variable-length flash kernels. What `launches.py` has gathered is never saved, and is summed in fp32."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from padless.model.attention.launches import Launch, Selection, plan_launches
from padless.model.attention.options import AttentionOptions, Gradients, KernelCall

aten = torch.ops.aten

_RngState = list[Tensor] | Tensor  # torch's kernel describes its generator with two tensors, and flash-attn with one.


def _select(tensor: Tensor, selection: Selection, dimension: int = 0) -> Tensor:
    if isinstance(selection, slice):
        return tensor.narrow(dimension, selection.start, selection.stop - selection.start)
    return tensor.index_select(dimension, selection)


def _inputs_of(launch: Launch, call: KernelCall) -> tuple[Tensor, Tensor, Tensor]:
    return _select(call.query, launch.queries), _select(call.key, launch.keys), _select(call.value, launch.keys)


def _add_at(total: Tensor, selection: Selection, part: Tensor) -> None:
    if isinstance(selection, slice):
        total[selection] += part
    else:
        total.index_add_(0, selection, part.to(total.dtype))


def _launches(call: KernelCall) -> list[Launch]:
    tree, options, device = call.tree, call.options, call.query.device
    cache_key = "launches", options.window, options.chunk, options.slopes is None, device
    return tree.cached(cache_key, lambda: plan_launches(tree, options, device))


@contextlib.contextmanager
def _seeded(call: KernelCall) -> Iterator[None]:
    """Let dropout draw from the call's seed, and afterwards put the device's generator back as it was."""
    if not (call.options.dropout and call.query.is_cuda):
        yield
        return
    with torch.random.fork_rng([call.query.device]):
        torch.cuda.default_generators[call.query.device.index].manual_seed(call.seed)
        yield


def why_no_flash(query: Tensor, options: AttentionOptions) -> str | None:
    """Return why FlashAttention does not run on the query's device, dtype or head size, with the remedy."""
    if not (query.is_cuda and torch.version.cuda):
        return "padless calls flash kernels only on NVIDIA's GPUs. Few and long sequences suffer least"
    capability = torch.cuda.get_device_capability(query.device)
    if capability < (8, 0):
        return "flash kernels need a GPU from Ampere on. Few and long sequences suffer least"
    if query.dtype not in (torch.float16, torch.bfloat16):
        return "flash kernels do not take fp32. Train under bf16 autocast, as with `precision: amp_bf16` or `bf16=True`"
    size = query.shape[-1]
    if size > 256:
        return f"flash kernels take heads of up to 256 channels, and these have {size}"
    # Only the A100 and H100 have the shared memory for every backward pass of the largest heads.
    if size > 192 and capability not in ((8, 0), (9, 0)) and (size <= 224 or options.dropout):
        return f"on this GPU, flash kernels do not take this attention's heads of {size} channels. An A100 or H100 does"
    return None


class TorchFlash:
    """torch's own copy of FlashAttention. Its public `varlen_attn` has no dropout, and takes no log-sum-exp back.

    Once FlashAttention 3 or 4 is activated in torch, it stands behind the same operators.
    """

    name = "torch's flash"

    def supports(self, query: Tensor, options: AttentionOptions) -> bool:
        return not why_no_flash(query, options) and options.softcap is None and options.slopes is None

    @staticmethod
    def _keywords(options: AttentionOptions) -> dict[str, object]:
        window = {"window_size_left": options.window - 1, "window_size_right": 0} if options.window else {}
        return {"scale": options.scale, **window}

    def launch_forward(
        self, tensors: tuple[Tensor, ...], launch: Launch, options: AttentionOptions
    ) -> tuple[Tensor, Tensor, _RngState]:
        """Call the kernel on query, key and value. Return the output, the `lse` and the state of the generator."""
        output, lse, *rng_state, _ = aten._flash_attention_forward(
            *tensors, *launch.bounds, options.dropout, launch.is_causal, False, **self._keywords(options)
        )
        return output, lse, rng_state

    def launch_backward(
        self, tensors: tuple[Tensor, ...], launch: Launch, options: AttentionOptions, rng_state: _RngState | None
    ) -> Gradients:
        """Call the kernel's backward pass. `tensors` are the output's gradient, query, key, value, output and `lse`."""
        if rng_state is None:
            rng_state = [torch.empty(shape, dtype=torch.uint64, device=tensors[0].device) for shape in ((2,), ())]
        return aten._flash_attention_backward(
            *tensors, *launch.bounds, options.dropout, launch.is_causal, *rng_state, **self._keywords(options)
        )

    def forward(self, call: KernelCall) -> tuple[Tensor, Tensor]:
        launches = _launches(call)
        with _seeded(call):
            results = (self.launch_forward(_inputs_of(launch, call), launch, call.options)[:2] for launch in launches)
            causal_count = sum(launch.is_causal for launch in launches)
            outputs, lses = zip(*itertools.islice(results, causal_count), strict=True)
            if len(launches) == 1:
                return outputs[0], lses[0]
            output, lse = torch.cat(outputs), torch.cat(lses, -1)
            if causal_count < len(launches):
                output = output.float()
            for launch, (prefix_output, prefix_lse) in zip(launches[causal_count:], results, strict=True):
                merged_lse = torch.logaddexp(_select(lse, launch.queries, 1), prefix_lse)
                prefix_weight = (prefix_lse - merged_lse).exp().T[..., None]
                output[launch.queries] = _select(output, launch.queries).lerp(prefix_output.float(), prefix_weight)
                lse[:, launch.queries] = merged_lse
        return output.to(call.query.dtype), lse

    def backward(self, call: KernelCall, output: Tensor, lse: Tensor, grad: Tensor) -> Gradients:
        def gradients_of(launch: Launch) -> Gradients:
            inputs, queries = _inputs_of(launch, call), launch.queries
            rng_state = None
            if call.options.dropout:  # Only a forward call tells the generator's state, so that call is made again.
                rng_state = self.launch_forward(inputs, launch, call.options)[2]
            tensors = _select(grad, queries), *inputs, _select(output, queries), _select(lse, queries, 1).contiguous()
            return self.launch_backward(tensors, launch, call.options, rng_state)

        launches = _launches(call)
        with _seeded(call):
            if len(launches) == 1 and isinstance(launches[0].keys, slice):
                return gradients_of(launches[0])
            totals = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in (call.query, call.key, call.value)]
            for launch in launches:
                selections = launch.queries, launch.keys, launch.keys
                for total, selection, part in zip(totals, selections, gradients_of(launch), strict=True):
                    _add_at(total, selection, part)
        return totals[0], totals[1], totals[2]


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
        if why_no_flash(query, options) or flash_attn_interface() is None:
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
            "window_size_left": options.window - 1 if options.window else -1,
            "window_size_right": 0 if options.window else -1,
            "softcap": options.softcap or 0.0,
            "alibi_slopes": None if options.slopes is None else options.slopes.float(),
        }

    def launch_forward(
        self, tensors: tuple[Tensor, ...], launch: Launch, options: AttentionOptions
    ) -> tuple[Tensor, Tensor, _RngState]:
        forward = self._interface()._flash_attn_varlen_forward
        output, lse, _, rng_state = forward(
            *tensors, *launch.bounds, causal=launch.is_causal, **self._keywords(options)
        )
        return output, lse, rng_state

    def launch_backward(
        self, tensors: tuple[Tensor, ...], launch: Launch, options: AttentionOptions, rng_state: _RngState | None
    ) -> Gradients:
        _, query, key, value, *_ = tensors
        gradients = torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        self._interface()._flash_attn_varlen_backward(
            *tensors,
            *gradients,
            *launch.bounds,
            causal=launch.is_causal,
            **self._keywords(options),
            deterministic=is_deterministic,
            rng_state=rng_state,
        )
        return gradients
