"""Telling the user which attention kernel a run has got and, for a slow one, what would give a fast one."""

from collections.abc import Mapping

import torch

from padless.model.attention.attend import CallSignature
from padless.model.attention.by_node import ByNode
from padless.model.attention.options import AttentionOptions
from padless.model.attention.varlen import flash_attn_interface, why_no_flash
from padless.util.errors import say_once, warn_once


def announce_kernels(calls: Mapping[CallSignature, AttentionOptions], faults: Mapping[str, str]) -> None:
    """Log, once, the kernel of each kind of call that a model makes. `faults` has those that failed the check."""
    for call, options in calls.items():
        if cause := why_slow(call, options, faults):
            warn_once(f"Attention runs on the kernel `{call.kernel.name}`, which is slow here, since {cause}.")
        else:
            say_once(f"Attention runs on the kernel `{call.kernel.name}`.", must_show=call.device.type != "cpu")


def why_slow(call: CallSignature, options: AttentionOptions, faults: Mapping[str, str]) -> str | None:
    """Return why this call misses the device's fastest kernels, with the remedy, or None if it has one of them."""
    if not isinstance(call.kernel, ByNode):
        return None
    extra = "a softcap" if options.softcap else "ALiBi" if options.slopes is not None else None
    if call.device.type == "cpu" and call.kernel.has_fused_operator:
        return extra and f"torch's fused kernel for the CPU does not have {extra}. On a GPU, flash-attn does"
    if call.device.type != "cpu":
        query = torch.empty(0, call.heads, call.size, dtype=call.dtype, device=call.device)
        if cause := why_no_flash(query, options):
            return cause
        if extra and flash_attn_interface() is None:
            return f"torch's flash kernel does not have {extra}. Install flash-attn 2, from 2.7 on"
    if faults:
        return f"{', and '.join(faults.values())}. `python -m padless.verify` shows more, and another torch may mend it"
    return "no flash kernel has a softcap together with dropout. Set the attention's dropout to 0"
