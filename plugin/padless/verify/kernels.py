"""Testing every kernel that the device offers, against fp32 attention on each sequence alone."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from padless.batching.tree import Tree
from padless.model.attention import attend
from padless.model.attention.options import AttentionOptions, Kernel
from padless.model.attention.reference import TOLERANCES, kernel_error
from padless.model.precision import without_tf32
from padless.verify.table import Result, failure


class Case(NamedTuple):
    """One tree, with the options and the heads to test a kernel on."""

    name: str
    tree: Tree
    options: AttentionOptions
    key_heads: int = 2
    size: int = 64
    has_sinks: bool = False


_HEADS = 4


def _cases(device: torch.device) -> list[Case]:
    scale = 0.125
    plain = Tree([300, 1, 77, 129, 2])
    # This has nested prefixes, a duplicate, a sequence that begins another, and a branch of one token.
    shared = Tree([90, 330, 330, 260, 201, 140, 40], [0, 90, 330, 200, 200, 17, 0])
    sharers = 400 if device.type == "cuda" else 60
    wide = Tree([131] * sharers, [0] + [128] * (sharers - 1))
    slopes = 2.0 ** -torch.arange(1.0, _HEADS + 1, device=device)
    return [
        Case("plain", plain, AttentionOptions(scale), key_heads=_HEADS),
        Case("grouped queries", plain, AttentionOptions(scale)),
        Case("one key head", shared, AttentionOptions(scale), key_heads=1, size=128),
        Case("odd head size", plain, AttentionOptions(scale), size=20),
        Case("window", plain, AttentionOptions(scale, window=33)),
        Case("chunks", plain, AttentionOptions(scale, chunk=64)),
        Case("softcap", plain, AttentionOptions(scale, softcap=1.5)),
        Case("ALiBi", plain, AttentionOptions(scale, slopes=slopes)),
        Case("sinks", plain, AttentionOptions(scale), has_sinks=True),
        Case("filler", Tree([2]), AttentionOptions(scale)),
        Case("shared prefixes", shared, AttentionOptions(scale)),
        Case("many sharers", wide, AttentionOptions(scale)),
        Case("shared, window and sinks", shared, AttentionOptions(scale, window=33), has_sinks=True),
        Case("shared, chunks", shared, AttentionOptions(scale, chunk=64)),
        Case("shared, softcap", shared, AttentionOptions(scale, softcap=1.5)),
        Case("shared, ALiBi", shared, AttentionOptions(scale, slopes=slopes)),
    ]


def check_kernels(device: torch.device) -> Iterator[Result]:
    """Test each kernel in each dtype, on the cases that it supports on this device."""
    for kernel in attend.KERNELS:
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            with without_tf32(device):  # TF32 would miss fp32's tolerance, and blur the reference.
                results = list(_check_kernel(kernel, dtype, device))
            yield from results


def _check_kernel(kernel: Kernel, dtype: torch.dtype, device: torch.device) -> Iterator[Result]:
    """Yield a result for each case that fails, and then one for all that pass."""
    name = f"{kernel.name}, {str(dtype).removeprefix('torch.')}"
    errors = {}
    for case in _cases(device):
        query = torch.empty(1, _HEADS, case.size, dtype=dtype, device=device)
        if not kernel.supports(query, case.options):
            continue
        try:
            errors[case.name] = kernel_error(
                case.tree,
                case.options,
                heads=_HEADS,
                key_heads=case.key_heads,
                size=case.size,
                dtype=dtype,
                device=device,
                has_sinks=case.has_sinks,
                kernel=kernel,
            )
        except Exception as exception:  # One broken kernel must not hide the results of the others.
            yield failure(f"{name}: {case.name}", exception)
    tolerated_errors = []
    for case_name, error in errors.items():
        if error <= TOLERANCES[dtype]:
            tolerated_errors.append(error)
        else:
            yield Result(f"{name}: {case_name}", "MISMATCH", error)
    if tolerated_errors:
        yield Result(f"{name}: {len(tolerated_errors)} cases", "ok", max(tolerated_errors))
