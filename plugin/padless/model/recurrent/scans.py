"""The kinds of recurrent scan, each as one call that a model makes of its own function.

transformers gives those functions the signatures of the fused kernels, and calls a kernel where it is installed.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from padless.model.device import at_least_fp32, to_device
from padless.util.ranges import bounds_of, expand

ScanFunction = Callable[..., Any]  # What it returns depends on its keywords.


class Scan(ABC):
    """One call of a scan, taken apart so that it can be made again for other tokens.

    Attributes:
        inputs: What the scan reads at each token, each as `[1, tokens, ...]`. Zeros in all leave the state as it is.
        chunk: How many tokens it computes at a time. A shorter row costs as much.
        options: The other arguments, by name.
    """

    has_states_with_bounds: ClassVar[bool]  # Whether each sequence between bounds can start from a state, and give one.

    def __init__(
        self, function: ScanFunction, inputs: Sequence[Tensor], chunk: int, options: dict[str, object]
    ) -> None:
        self.function, self.inputs, self.chunk, self.options = function, list(inputs), chunk, options

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self).__name__)

    @abstractmethod
    def bounds(self, lengths: np.ndarray, device: torch.device) -> Tensor:
        """Return how the fused kernel is told of sequences of these lengths, end to end in one row."""

    @abstractmethod
    def run(
        self, inputs: Sequence[Tensor], states: Tensor | None, bounds: Tensor | None, *, wants_states: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Scan rows, or the sequences of one row, from these states. Return the outputs, and any final states."""

    @abstractmethod
    def as_returned(self, output: Tensor) -> object:
        """Return an output as the model's function would."""

    @abstractmethod
    def slow_down_decay(self, factor: float) -> None:
        """Make the state last longer, so that a check sees one that is lost."""


class DeltaRule(Scan):
    """The gated delta rule, with a decay for each head or, in Kimi's, for each channel. fla has the kernels."""

    has_states_with_bounds = True

    def __init__(
        self,
        function: ScanFunction,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        **options: object,
    ) -> None:
        _take_defaults(options, "initial_state", "output_final_state", "cu_seqlens")
        super().__init__(function, (query, key, value, g, beta), 64, options)

    def bounds(self, lengths: np.ndarray, device: torch.device) -> Tensor:
        return to_device(bounds_of(lengths), device)

    def run(
        self, inputs: Sequence[Tensor], states: Tensor | None, bounds: Tensor | None, *, wants_states: bool
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value, decay, beta = inputs
        options = {"initial_state": states, "output_final_state": wants_states, "cu_seqlens": bounds, **self.options}
        return self.function(query, key, value, g=decay, beta=beta, **options)

    def as_returned(self, output: Tensor) -> object:
        return output, None

    def slow_down_decay(self, factor: float) -> None:
        self.inputs[3] = self.inputs[3] / factor


class StateSpace(Scan):
    """The scan of Mamba2. mamba-ssm has the kernel, which has one state for each row."""

    has_states_with_bounds = False

    def __init__(
        self,
        function: ScanFunction,
        hidden: Tensor,
        dt: Tensor,
        decay_rates: Tensor,
        to_state: Tensor,
        from_state: Tensor,
        *,
        chunk_size: int,
        dt_bias: Tensor | None = None,
        dt_softplus: bool = False,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        **options: object,
    ) -> None:
        _take_defaults(options, "initial_states", "return_final_states", "seq_idx", "z")
        # The time steps are finished here, since only then does a step of zero leave the state as it is.
        steps = dt.to(at_least_fp32(dt.dtype))
        steps = steps if dt_bias is None else steps + dt_bias
        steps = (functional.softplus(steps) if dt_softplus else steps).clamp(*dt_limit)
        super().__init__(function, (hidden, steps, to_state, from_state), chunk_size, {**options, "A": decay_rates})

    def bounds(self, lengths: np.ndarray, device: torch.device) -> Tensor:
        return to_device(expand(lengths)[0].astype(np.int32)[None], device)

    def run(
        self, inputs: Sequence[Tensor], states: Tensor | None, bounds: Tensor | None, *, wants_states: bool
    ) -> tuple[Tensor, Tensor | None]:
        hidden, steps, to_state, from_state = inputs
        options = {"initial_states": states, "return_final_states": wants_states, "seq_idx": bounds, **self.options}
        result = self.function(hidden, steps, options.pop("A"), to_state, from_state, chunk_size=self.chunk, **options)
        return result if wants_states else (result, None)

    def as_returned(self, output: Tensor) -> object:
        return output

    def slow_down_decay(self, factor: float) -> None:
        decay_rates = self.options["A"]
        assert isinstance(decay_rates, Tensor)
        self.options["A"] = decay_rates / factor


# The functions that transformers' modeling files have for each kind.
SCANS: dict[str, Callable[..., Scan]] = {
    "torch_chunk_gated_delta_rule": DeltaRule,
    "chunk_kimi_delta_attention": DeltaRule,
    "mamba2_chunk_scan": StateSpace,
}


def _take_defaults(options: dict[str, object], *names: str) -> None:
    """Remove the arguments that padless sets itself, and refuse a model that gives one of them a value."""
    for name in names:
        value = options.pop(name, None)
        if value is not None and value is not False:
            raise NotImplementedError(f"its scan takes `{name}`, which padless's does not")
