"""The start-up check's test of the attention kernels by themselves, in the shapes that a model calls them with."""

from collections.abc import Mapping

import torch

from padless.batching.tree import Tree
from padless.model.attention import attend
from padless.model.attention.attend import CallSignature
from padless.model.attention.options import AttentionOptions, Kernel
from padless.model.attention.reference import TOLERANCES, kernel_error
from padless.model.device import is_out_of_memory


def find_faulty_kernels(calls: Mapping[CallSignature, AttentionOptions], rounding_step: float) -> dict[str, str]:
    """Test kernels from the fastest on, until each call has a sound one. Return each faulty one's fault, by its name.

    No model runs here, so ranks that come to different results still stay in step.

    Raises:
        NotImplementedError: If no kernel is left for one of the calls.
    """
    faults: dict[str, str] = {}
    unserved = dict(calls)
    for kernel in attend.KERNELS:
        supported = [call for call, options in unserved.items() if _supports(kernel, call, options)]
        for call in supported:
            if fault := _find_fault(kernel, call, unserved[call], rounding_step):
                faults[kernel.name] = f"the attention kernel `{kernel.name}` {fault}"
                break
        if kernel.name not in faults:
            unserved = {call: options for call, options in unserved.items() if call not in supported}
    if unserved:
        raise NotImplementedError(", and ".join(faults.values()) or "no attention kernel runs on this device")
    return faults


def _supports(kernel: Kernel, call: CallSignature, options: AttentionOptions) -> bool:
    return kernel.supports(torch.empty(1, call.heads, call.size, dtype=call.dtype, device=call.device), options)


def _find_fault(kernel: Kernel, call: CallSignature, options: AttentionOptions, rounding_step: float) -> str | None:
    """Run both passes on a tree that spans several tiles, and on one without branches, which may take other code."""
    # One prefix is shorter than its branches, and one is longer, which a flash kernel attends to apart.
    forked = Tree([150, 290, 40, 45, 44], [0, 130, 0, 36, 36])
    cases = [(forked, options), (Tree([21, 2, 9]), options)]
    if options.window or options.chunk:  # Sequences that are too short for these run without them.
        cases.append((forked, options._replace(window=None, chunk=None)))
    for tree, case_options in cases:
        try:
            error = kernel_error(
                tree,
                case_options._replace(scale=call.size**-0.5),
                heads=call.heads,
                key_heads=call.key_heads,
                size=call.size,
                dtype=call.dtype,
                device=call.device,
                kernel=kernel,
            )
        except Exception as exception:  # A kernel of another release, or for another GPU, may raise anything.
            if is_out_of_memory(exception):
                raise
            return f"fails with {exception!r}"
        if not error <= max(TOLERANCES[call.dtype], 4 * rounding_step):
            return f"is {error:.1%} off on this device"
    return None
