"""What a batch holds, in plain numbers that need no device to read."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

TALLY = "padless"  # Its key in a batch.


@dataclass(frozen=True)
class Tally:
    """One entry for each sequence. Filler has none."""

    lengths: list[int]
    targets: list[int]
    sources: list[int]
    peers: list[list[int]] | None = None  # The lengths that each rank has, if they are known without asking.
    step_has_targets: bool = True
    ledger: Counter[str] | None = None  # Of rows that were tokenised only now.
    # Composer divides by a step's targets, so a step without any reports one, whose loss is zero.
    targets_against_zero_division: int = 0

    def __deepcopy__(self, memo: Any) -> "Tally":
        return self  # Composer copies every microbatch, and nothing changes a tally.
