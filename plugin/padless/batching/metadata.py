"""What a batch holds, in plain numbers that need no device to read."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from padless.batching.flat import is_flat
from padless.batching.layout import HostCopy, LayoutOptions
from padless.batching.splitting import Load

METADATA = "padless"  # Its key in a batch.


class BatchMetadata:
    """`lengths`, `targets` and `sources` have an entry for each sequence. Filler has none.

    Not a dataclass, since FSDP would walk through one in search of tensors.
    """

    peers: list[Load] | None = None  # What each rank has, if that is known without asking.
    step_targets: int | None = None  # The `loss_terms` of all ranks, likewise.
    counts: Counter[str] | None = None  # Of rows that were tokenised only now, or of a skipped step.
    has_pairs: bool = False  # Its sequences alternate: chosen, rejected.
    is_replica: bool = False  # Another rank has the same batch, and counts it.
    is_skipped: bool = False  # `skip_steps` names its step.
    origins: np.ndarray | None = None  # Of a whole batch: each example's `file` in its source, `row` and `start`.
    indices: list[int] | None = None  # Of a microbatch that is not the whole batch: its sequences' numbers in that.
    host_copy: HostCopy | None = None
    loss_scale: float = 1.0  # What `FlatModel` multiplies the microbatch's mean loss by.
    # Composer divides by a step's targets, so a step without any reports one, whose loss is zero.
    targets_against_zero_division: int = 0

    def __init__(self, lengths: list[int], targets: list[int], sources: list[int]) -> None:
        self.lengths, self.targets, self.sources = lengths, targets, sources
        # Of an example with several sequences: whether this is a later one, and how many tokens it repeats.
        self.is_later, self.repeated = [False] * len(lengths), [0] * len(lengths)
        # Of a pair's sequences: each one's `Seq.key`, and the weight of the pair.
        self.keys, self.weights = [0] * len(lengths), [1.0] * len(lengths)

    @property
    def loss_terms(self) -> int:
        """How many the loss is the mean of."""
        return len(self.lengths) // 2 if self.has_pairs else sum(self.targets)

    @property
    def own_tokens(self) -> list[int]:
        """Each token of an example counts once."""
        return [length - repeated for length, repeated in zip(self.lengths, self.repeated, strict=True)]

    def select(self, chosen: list[int]) -> "BatchMetadata":
        names = ("lengths", "targets", "sources", "is_later", "repeated", "keys", "weights")
        lists = {name: [getattr(self, name)[each] for each in chosen] for name in names}
        return BatchMetadata([], [], []).replace(has_pairs=self.has_pairs, indices=chosen, **lists)

    def replace(self, **values: Any) -> "BatchMetadata":
        other = copy.copy(self)
        vars(other).update(values)
        return other

    def __deepcopy__(self, memo: Any) -> "BatchMetadata":
        return self  # Composer copies every microbatch, and nothing changes a tally.


def with_metadata(batch: Mapping[str, Any], **values: Any) -> dict[str, Any]:
    return {**batch, METADATA: batch[METADATA].replace(**values)}


def with_host_copy(
    batch: dict[str, Any], options: LayoutOptions | None = None, budget: int | None = None
) -> dict[str, Any]:
    """A flat batch with its host's copy, which is laid out at once if the model's `options` are known."""
    if not is_flat(batch):
        return batch
    row = HostCopy(batch, budget)
    if options is not None:
        row.layout(options)
    return with_metadata(batch, host_copy=row)
