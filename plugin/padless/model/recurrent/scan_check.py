"""Testing both passes of a scan over a tree by themselves, against the same function on each sequence alone."""

import copy
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from padless.batching.tree import Tree
from padless.model.attention.reference import TOLERANCES
from padless.model.device import is_out_of_memory, to_device
from padless.model.recurrent.by_depth import scan_tree
from padless.model.recurrent.scans import Scan

_SLOWER_DECAY = 20.0


def detached(scan: Scan) -> Scan:
    """Return a copy with tensors of its own, since FSDP frees a layer's weights."""

    def own(value: object) -> object:
        return value.detach().clone() if isinstance(value, Tensor) else value

    result = copy.copy(scan)
    result.inputs = [values.detach().clone() for values in scan.inputs]
    result.options = {name: own(value) for name, value in scan.options.items()}
    return result


def find_scans_with_bounds(scans: Iterable[Scan], rounding_step: float) -> frozenset[str]:
    """Return the names of the scans that are right when given the bounds of sequences, as fused kernels are.

    Raises:
        NotImplementedError: If a scan is wrong over a tree even with a row for each node.
    """
    with_bounds, without_bounds = set(), set()
    for scan in scans:
        tolerance = scan_tolerance(scan, rounding_step)
        if not _find_fault(scan, tolerance, uses_bounds=True):
            with_bounds.add(scan.name)
            continue
        without_bounds.add(scan.name)
        if fault := _find_fault(scan, tolerance, uses_bounds=False):
            raise NotImplementedError(f"its scan `{scan.name}` {fault}")
    return frozenset(with_bounds - without_bounds)


def scan_tolerance(scan: Scan, rounding_step: float) -> float:
    """Return the error that rounding explains, on both sides of the comparison. Triton multiplies fp32 as TF32."""
    first = scan.inputs[0]
    dtype = torch.float16 if first.dtype == torch.float32 and not first.is_cpu else first.dtype
    return max(2 * TOLERANCES[dtype], 4 * rounding_step)


def _find_fault(scan: Scan, tolerance: float, *, uses_bounds: bool) -> str | None:
    try:
        error = scan_error(scan, uses_bounds=uses_bounds)
    except Exception as exception:  # The functions in plain torch refuse bounds, and a kernel may raise anything.
        if is_out_of_memory(exception):
            raise
        return f"fails with {exception!r}"
    return None if error <= tolerance else f"is {error:.1%} off on this device"


def scan_error(scan: Scan, *, uses_bounds: bool) -> float:
    """Return the largest relative error of the output and the gradients, with tokens drawn from the scan's own.

    One tree forks just past a chunk's end, and has a node of one token. The other shares nothing.
    """
    chunk, errors = scan.chunk, []
    forked = Tree([chunk + 14, chunk + 21, chunk + 9, 5], [0, chunk + 6, chunk + 7, 0])
    for tree in (Tree([9, 1, 5]), forked):
        trial = detached(scan)
        trial.slow_down_decay(_SLOWER_DECAY)
        drawn = to_device(np.arange(tree.size) * 7 % scan.inputs[0].shape[1], scan.inputs[0].device)
        trial.inputs = [values[:, drawn].requires_grad_() for values in trial.inputs]
        found = _both_passes(trial, lambda: scan_tree(trial, tree, uses_bounds=uses_bounds))  # noqa: B023
        expected = _both_passes(trial, lambda: _scan_each_sequence(trial, tree))  # noqa: B023
        errors += [
            (ours - theirs).norm() / theirs.norm().clamp(min=1e-20)
            for ours, theirs in zip(found, expected, strict=True)
        ]
    return torch.stack(errors).max().item()


def _both_passes(scan: Scan, forward: Callable[[], Tensor]) -> list[Tensor]:
    with torch.enable_grad():
        output = forward()
    output_gradient = torch.arange(output.numel(), device=output.device).view(output.shape).cos().to(output.dtype)
    return [tensor.detach().float() for tensor in (output, *torch.autograd.grad(output, scan.inputs, output_gradient))]


def _scan_each_sequence(scan: Scan, tree: Tree) -> Tensor:
    branches = []
    for path, common in zip(tree.paths, tree.common.tolist(), strict=True):
        index = to_device(path, scan.inputs[0].device)
        output, _ = scan.run([values[:, index] for values in scan.inputs], None, None, wants_states=False)
        branches.append(output[:, common:])
    return torch.cat(branches, 1)
