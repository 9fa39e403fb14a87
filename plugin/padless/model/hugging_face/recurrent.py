"""Running transformers' recurrent mixers on a tree, by standing in for the two functions that mix their tokens.

All else in such a mixer goes token by token. So its own `forward` runs, on the tree's tokens as one row.
"""

import contextlib
import inspect
import re
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from padless.model.hugging_face.modules import names_in_forward
from padless.model.inputs import FlatInputs
from padless.model.patching import check_gradients_can_flow, check_is_own_pass
from padless.model.recurrent.by_depth import scan_tree
from padless.model.recurrent.convolution import convolve_tree
from padless.model.recurrent.scan_check import detached
from padless.model.recurrent.scans import SCANS

_Function = Callable[..., Any]  # A function of a modeling file.

_CONVOLUTION = "causal_conv1d_forward"
# In training, Mamba2 tries one kernel for the convolution and the scan together, which takes no window.
_FUSED_MAMBA2 = "mamba2_split_conv1d_scan_combined"
_CALLERS = {"mamba2_scan_forward": "mamba2_chunk_scan"}  # A function that a mixer calls, and the scan that that calls.
_ONLY_WITH_CACHE = ("torch_recurrent_gated_delta_rule", "recurrent_kimi_delta_attention")
_ANY_SCAN = re.compile(r"scan|delta_(rule|attention)|inner_fn")


def functions_to_stand_in_for(mixer: nn.Module) -> list[str] | None:
    """Return the functions through which the module mixes tokens, or None unless padless can run them all on a tree."""
    names = {_CALLERS.get(name, name) for name in names_in_forward(mixer)}
    if _CONVOLUTION not in names:
        return None
    namespace = _namespace_of(mixer)
    scans = {name for name in names if name in namespace and _ANY_SCAN.search(name)} - {*_ONLY_WITH_CACHE}
    return [_CONVOLUTION, *sorted(scans)] if scans <= {*SCANS, _FUSED_MAMBA2} else None


def _namespace_of(mixer: nn.Module) -> dict[str, Any]:
    return inspect.unwrap(type(mixer).forward).__globals__


class _MixerCall:
    """One call of a mixer on a tree."""

    def __init__(self, inputs: FlatInputs) -> None:
        self._inputs, self._tree = inputs, inputs.layout.tree
        self.called: set[str] = set()

    def stand_in(self, name: str, function: _Function, *args: Any, **kwargs: Any) -> object:
        self.called.add(name)
        if name == _FUSED_MAMBA2:
            return None  # The mixer then takes the convolution and the scan one by one, each with its own kernel.
        if name == _CONVOLUTION:
            return self._convolve(function, *args, **kwargs)
        scan = SCANS[name](function, *args, **kwargs)
        if self._inputs.scans is not None:
            signature = scan.name, scan.chunk, *((values.shape, values.dtype, values.device) for values in scan.inputs)
            self._inputs.scans[signature] = detached(scan)
        return scan.as_returned(scan_tree(scan, self._tree, uses_bounds=scan.name in self._inputs.scans_with_bounds))

    def _convolve(self, function: _Function, layer: nn.Conv1d, hidden: Tensor, *args: object, **kwargs: Any) -> Tensor:
        dilation = max(kwargs.get("dilation", 1), *getattr(layer, "dilation", (1,)))
        reach = (layer.weight.shape[-1] - 1) * dilation
        return convolve_tree(lambda row: function(layer, row, *args, **kwargs), hidden, self._tree, reach)


_current_call: ContextVar[_MixerCall | None] = ContextVar("mixer_call", default=None)
_stand_ins_lock = threading.Lock()


class _StandIn:
    """Takes a function's place in its modeling file while a mixer runs. Other threads' models get the function."""

    def __init__(self, name: str, function: _Function) -> None:
        self.name, self.function, self.users = name, function, 0

    def __call__(self, *args: object, **kwargs: object) -> object:
        call = _current_call.get()
        function = self.function if call is None else partial(call.stand_in, self.name, self.function)
        return function(*args, **kwargs)


@contextlib.contextmanager
def _standing_in(namespace: dict[str, Any], names: list[str], call: _MixerCall) -> Iterator[None]:
    with _stand_ins_lock:
        for name in names:
            if not isinstance(namespace[name], _StandIn):
                namespace[name] = _StandIn(name, namespace[name])
            namespace[name].users += 1
    token = _current_call.set(call)
    try:
        yield
    finally:
        _current_call.reset(token)
        with _stand_ins_lock:
            for name in names:
                namespace[name].users -= 1
                if not namespace[name].users:
                    namespace[name] = namespace[name].function


@torch.compiler.disable
def run_on_tree(
    mixer: nn.Module, names: list[str], forward: _Function, inputs: FlatInputs, /, *args: object, **kwargs: object
) -> object:
    """Stand in for a mixer's `forward`. `names` is what `functions_to_stand_in_for` has returned for it."""
    check_is_own_pass()
    check_gradients_can_flow(inputs.wants_gradients)
    call = _MixerCall(inputs)
    with _standing_in(_namespace_of(mixer), names, call):
        output = forward(*args, **kwargs)
    # A kernel from the hub may have replaced the whole `forward`, and may do so only in training.
    if missed := {*names} - call.called - {_FUSED_MAMBA2}:
        raise NotImplementedError(f"{type(mixer).__name__} does not go through `{min(missed)}`")
    return output
