"""What the flat model tells an objective about one microbatch."""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from padless.batching.layout import HostCopy
from padless.batching.metadata import BatchMetadata
from padless.model.columns import Columns
from padless.model.device import at_least_fp32, to_device
from padless.model.heads import HeadOutput
from padless.model.inputs import Targets
from padless.util.errors import PadlessError
from padless.util.json_value import JsonValue

# What a pass computes with a gradient: the targets' summed cross-entropy, each target's log-probability, that
# and its distribution's entropy, or a classifier's output for each sequence.
Needs = Literal["sum", "logprobs", "logprobs+entropy", "score"]

_SUM_GRIDS = (2.0**-6, 2.0**-16)  # fp32 holds every multiple of these up to 262,144 and 256.


class Scores:
    """The model's scores for one microbatch, from which an objective makes a loss.

    A target is a token that has a label, and a group is the sequences of one example. A rank with too
    little to do gets filler, whose tensors are empty: their sum is zero, and gives every weight a gradient of zero.

    Attributes:
        logprobs: Each target's log-probability, with a gradient.
        entropy: That of the distribution which each target is predicted from, with a gradient. It is there if the
            objective `needs` "logprobs+entropy".
        loss_sum: The targets' weighted cross-entropies, summed. An objective that `needs` the "sum" gets only this.
        sequence: For each target, the index of its sequence in the microbatch.
        weights: The weight that the data gives each target, 1 by default.
        sequence_logprobs: For each sequence, the sum of its `logprobs`, without weights and with a gradient.
        group: For each sequence, the index of its group in the microbatch.
        score: A classifier's output for each sequence, with a gradient. It takes the place of log-probabilities.
        columns: For each field that the dataset's `columns` names, its value for each sequence. Numbers are a tensor.
        token_columns: The same for fields with a number for each token of each completion, by target.
        step_targets: The targets of the whole step, over all ranks. Like the next two, it is at least 1.
        step_sequences: The sequences of the whole step.
        step_groups: The groups of the whole step.
    """

    def __init__(
        self,
        needs: Needs,
        head_output: HeadOutput,
        *,
        targets: Targets | None,
        metadata: BatchMetadata,
        host_copy: HostCopy,
        device: torch.device,
        computed_tokens: int,
        router_loss: Tensor | None,
        regulariser: Tensor | None = None,
    ) -> None:
        self.needs, self.head_output, self.targets = needs, head_output, targets
        self.metadata, self.host_copy, self.device = metadata, host_copy, device
        self.computed_tokens, self.router_loss, self.regulariser = computed_tokens, router_loss, regulariser
        step = metadata.step_counts
        self.step_targets = max(step.targets, 1)
        self.step_sequences = max(step.sequences, 1)
        self.step_groups = max(step.groups, 1)

    @property
    def loss_sum(self) -> Tensor:
        """The sum of the targets' cross-entropies, each times its weight, with a gradient."""
        return self._computed(self.head_output.loss_sum, "loss_sum", "sum")

    @cached_property
    def logprobs(self) -> Tensor:
        return -self._real_targets(self._computed(self.head_output.losses, "logprobs", "logprobs"))

    @cached_property
    def entropy(self) -> Tensor:
        return self._real_targets(self._computed(self.head_output.entropy, "entropy", "logprobs+entropy"))

    @property
    def sequence(self) -> Tensor:
        return self._real_targets(self._labelled.sequence)

    @cached_property
    def weights(self) -> Tensor:
        if self._labelled.weights is None:
            return torch.ones_like(self.sequence, dtype=torch.float32)
        return self._real_targets(self._labelled.weights)

    @cached_property
    def sequence_logprobs(self) -> Tensor:
        return sum_by_sequence(self.logprobs, self.sequence, self._sequence_count)

    @cached_property
    def group(self) -> Tensor:
        return to_device(self.metadata.groups, self.device)

    @cached_property
    def score(self) -> Tensor:
        return self._computed(self.head_output.logits, "score", "score").flatten().float()[: self._sequence_count]

    @cached_property
    def columns(self) -> Columns:
        return Columns([values for values, _ in self._sequence_columns], self.device)

    @cached_property
    def token_columns(self) -> Columns:
        return Columns([values for _, values in self._sequence_columns], self.device, len(self.sequence))

    @property
    def _sequence_columns(self) -> list[tuple[Mapping[str, JsonValue], Mapping[str, JsonValue]]]:
        return self.metadata.columns or [({}, {})] * self._sequence_count

    @property
    def zero_with_gradient(self) -> Tensor:
        """A loss of zero, whose backward pass reaches every weight."""
        output = self.head_output
        computed = output.logits if self.needs == "score" else output.loss_sum if self.needs == "sum" else output.losses
        assert computed is not None
        return computed.flatten()[:0].sum().float()

    @property
    def _sequence_count(self) -> int:
        """Filler's one sequence does not count."""
        return len(self.host_copy.lengths) if self.metadata.lengths else 0

    @property
    def _labelled(self) -> Targets:
        if self.targets is None:
            raise PadlessError("This batch has no `labels`, so it has no targets to score.")
        return self.targets

    def _real_targets(self, values: Tensor) -> Tensor:
        return values[:0] if self._labelled.is_placeholder else values

    def _computed(self, values: Tensor | None, name: str, needs: Needs) -> Tensor:
        if values is None or not self.needs.startswith(needs):
            raise PadlessError(
                f"The objective reads `{name}`, which was not computed, since its `needs` is {self.needs!r}. Set that "
                f"to {needs!r}."
            )
        return values


def sum_by_sequence(values: Tensor, sequence: Tensor, sequence_count: int) -> Tensor:
    """Add up each sequence's values to the last digit, since a loss may be a small difference of long sums.

    Apple's GPUs have no float64. So each value is split into parts on fixed grids, whose sums are exact in fp32 in
    any order, and a small remainder, which carries the gradient.
    """
    remainder = values.to(at_least_fp32(values.dtype))
    parts = []
    for grid in _SUM_GRIDS:
        part = ((remainder.detach() / grid).round() * grid).nan_to_num(0, 0, 0)
        parts.append(part)
        remainder = remainder - part
    zeros = remainder.new_zeros(sequence_count)
    sums = zeros.index_add(0, sequence, remainder)
    for part in reversed(parts):
        sums = sums + zeros.index_add(0, sequence, part)
    return sums.to(values.dtype)
