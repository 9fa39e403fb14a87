"""Testing the recurrent layers' functions over a tree, each as the installed transformers calls it on this device."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from padless.batching.tree import Tree
from padless.model.attention.reference import TOLERANCES
from padless.model.device import to_device
from padless.model.precision import without_tf32
from padless.model.recurrent.convolution import convolve_tree
from padless.model.recurrent.scan_check import scan_error, scan_tolerance
from padless.model.recurrent.scans import SCANS, Scan
from padless.verify.table import Result, failure

_TOKENS, _HEADS, _SIZE = 50, 2, 64
# For each kind, a model that has it, and its function in that model's file.
_SCANS = {
    "gated delta rule": ("qwen3_5", "torch_chunk_gated_delta_rule"),
    "Kimi's delta rule": ("kimi_linear", "chunk_kimi_delta_attention"),
    "Mamba2": ("nemotron_h", "mamba2_chunk_scan"),
}


def check_mixers(device: torch.device) -> Iterator[Result]:
    """Test both passes of the convolution and of each scan. A transformers that lacks a function gives no row."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32  # Some kernels refuse fp32.
    with without_tf32(device):
        if convolve := _function_of("lfm2", "causal_conv1d_forward"):
            yield _judge("short convolution", partial(_convolution_error, convolve, dtype, device), TOLERANCES[dtype])
        for title, (model_type, name) in _SCANS.items():
            if function := _function_of(model_type, name):
                yield from _check_scan(title, _random_scan(name, function, dtype, device))


def _function_of(model_type: str, name: str) -> Callable[..., Tensor] | None:
    try:
        return getattr(importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}"), name, None)
    except ImportError:
        return None


def _judge(name: str, find_error: Callable[[], float], tolerance: float) -> Result:
    try:
        error = find_error()
    except Exception as exception:  # One broken kernel must not hide the results of the others.
        if "can't keep packed sequences apart" in str(exception):
            return Result(name, "no kernel", remark="its package is not installed, or not for this device")
        return failure(name, exception)
    return Result(name, "ok" if error <= tolerance else "MISMATCH", error)


def _check_scan(title: str, scan: Scan) -> Iterator[Result]:
    tolerance = scan_tolerance(scan, 0.0)
    yield _judge(f"{title}, a row for each node", partial(scan_error, scan, uses_bounds=False), tolerance)
    yield _judge(f"{title}, with bounds", partial(scan_error, scan, uses_bounds=True), tolerance)


def _random_scan(name: str, function: Callable[..., Tensor], dtype: torch.dtype, device: torch.device) -> Scan:
    def normal(*shape: int) -> Tensor:
        return torch.randn(1, _TOKENS, *shape, dtype=dtype, device=device)

    if name == "mamba2_chunk_scan":
        decay_rates = -torch.arange(1.0, _HEADS + 1, device=device)
        inputs = normal(_HEADS, _SIZE), normal(_HEADS), decay_rates, normal(1, _SIZE), normal(1, _SIZE)
        return SCANS[name](function, *inputs, chunk_size=128, dt_softplus=True)
    decay = -(normal(_HEADS, _SIZE) if "kimi" in name else normal(_HEADS)).float().abs()
    query, key, value = (normal(_HEADS, _SIZE) for _ in range(3))
    return SCANS[name](function, query, key, value, decay, normal(_HEADS).sigmoid(), use_qk_l2norm_in_kernel=True)


def _convolution_error(function: Callable[..., Tensor], dtype: torch.dtype, device: torch.device) -> float:
    tree = Tree([40, 41, 24, 2], [0, 20, 21, 0])
    layer = nn.Conv1d(_SIZE, _SIZE, 4, groups=_SIZE, padding=3, dtype=dtype, device=device)
    inputs = torch.randn(1, _SIZE, tree.size, dtype=dtype, device=device, requires_grad=True)
    on_tree = convolve_tree(lambda row: function(layer, row, None, 0), inputs, tree, 3)
    branches = [
        layer(inputs[:, :, to_device(path, device)])[:, :, common : len(path)]
        for path, common in zip(tree.paths, tree.common.tolist(), strict=True)
    ]
    output_gradient = torch.randn_like(on_tree)
    found, expected = (
        [output, *torch.autograd.grad(output, [inputs, *layer.parameters()], output_gradient)]
        for output in (on_tree, torch.cat(branches, 2))
    )
    pairs = zip(found, expected, strict=True)
    return torch.stack([(ours - theirs).float().norm() / theirs.float().norm() for ours, theirs in pairs]).max().item()
