"""What a batch holds, in plain numbers that need no device to read."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any

from padless.batches.flat import is_flat
from padless.batches.layout import HostRow, LayoutOptions

TALLY = "padless"  # Its key in a batch.


class Tally:
    """`lengths`, `targets` and `sources` have an entry for each sequence. Filler has none.

    Not a dataclass, since FSDP would walk through one in search of tensors.
    """

    peers: list[list[int]] | None = None  # The lengths that each rank has, if they are known without asking.
    step_targets: int | None = None  # Of all ranks, likewise.
    ledger: Counter[str] | None = None  # Of rows that were tokenised only now.
    is_replica: bool = False  # Another rank has the same batch, and counts it.
    host_row: HostRow | None = None
    loss_scale: float = 1.0  # What `FlatModel` multiplies the microbatch's mean loss by.
    # Composer divides by a step's targets, so a step without any reports one, whose loss is zero.
    targets_against_zero_division: int = 0

    def __init__(self, lengths: list[int], targets: list[int], sources: list[int]) -> None:
        self.lengths, self.targets, self.sources = lengths, targets, sources

    def replace(self, **values: Any) -> "Tally":
        other = copy.copy(self)
        vars(other).update(values)
        return other

    def __deepcopy__(self, memo: Any) -> "Tally":
        return self  # Composer copies every microbatch, and nothing changes a tally.


def with_tally(batch: Mapping[str, Any], **values: Any) -> dict[str, Any]:
    return {**batch, TALLY: batch[TALLY].replace(**values)}


def with_host_row(batch: dict[str, Any], options: LayoutOptions | None = None) -> dict[str, Any]:
    """A flat batch with its host's copy, which is laid out at once if the model's `options` are known."""
    if not is_flat(batch):
        return batch
    row = HostRow(batch)
    if options is not None:
        row.layout(options)
    return with_tally(batch, host_row=row)
