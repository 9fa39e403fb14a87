"""What a batch holds, in plain numbers that can be read without waiting for a device."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from padless.batching.flat import Batch, is_flat
from padless.batching.layout import HostCopy, LayoutOptions
from padless.batching.splitting import Load
from padless.util.json_value import JsonValue

METADATA = "padless"  # The key of the metadata in a batch.
_PER_SEQUENCE = ("lengths", "targets", "sources", "examples", "is_first", "repeated")


class StepCounts(NamedTuple):
    """The size of a whole step, over all ranks."""

    targets: int = 0
    sequences: int = 0
    groups: int = 0


class BatchMetadata:
    """The counts of a batch or a microbatch. Its lists have an entry for each sequence, and filler has none.

    This is not a dataclass, since FSDP would walk through one in search of tensors.
    """

    keeps_groups_whole: bool = False  # Whether an example's sequences must stay in one microbatch.
    step: StepCounts | None = None  # None until the other ranks' counts are known.
    rank_loads: list[Load] | None = None  # What each rank holds, where that is known without asking them.
    counts: Counter[str] | None = None  # What was lost of rows that were tokenised just now, or with a skipped step.
    is_replica: bool = False  # Whether another rank has the same batch, and counts it.
    is_skipped: bool = False  # Whether `skip_steps` names the batch's step, or the order leaves it empty.
    origins: np.ndarray | None = (
        None  # For each example of the whole batch, its `file` in its source, `row` and `start`.
    )
    file_names: Mapping[tuple[int, int], tuple[str, str]] = {}  # Those of the source and the file, by their indices.
    columns: list[tuple[Mapping[str, JsonValue], Mapping[str, JsonValue]]] | None = (
        None  # Of a sequence, and its targets.
    )
    indices: list[int] | None = None  # In a part of a batch, where its sequences stand in the whole.
    margins: list[float] | None = None  # That of each example of the whole batch, where any has one.
    host_copy: HostCopy | None = None
    # A model multiplies its part of the step's loss by this, to undo what the trainer will do to the loss.
    loss_scale: float = 1.0
    # Composer divides by a step's targets, so a step without any reports one, whose loss is zero.
    targets_against_zero_division: int = 0

    def __init__(self, lengths: list[int], targets: list[int], sources: list[int]) -> None:
        self.lengths, self.targets, self.sources = lengths, targets, sources
        self.examples = list(range(len(lengths)))  # The index of the sequence's example in the rank's whole batch.
        self.is_first = [True] * len(lengths)  # Whether the sequence is the first of its example.
        self.repeated = [0] * len(lengths)  # The tokens that it has in common with the one before in its example.

    @property
    def groups(self) -> np.ndarray:
        """For each sequence, the index of its example among those of this microbatch."""
        return np.unique(np.array(self.examples, np.int64), return_inverse=True)[1]

    @property
    def own_counts(self) -> StepCounts:
        """This batch's part of the step's counts. A group counts where its first sequence is."""
        return StepCounts(sum(self.targets), len(self.lengths), sum(self.is_first))

    @property
    def step_counts(self) -> StepCounts:
        """The counts of the whole step. A batch that knows of no other rank is a step by itself."""
        return self.step or self.own_counts

    @property
    def loss_terms(self) -> int:
        """How many terms of the step's mean loss this batch holds: its groups if those are whole, else its targets."""
        return sum(self.is_first if self.keeps_groups_whole else self.targets)

    @property
    def step_loss_terms(self) -> int:
        """How many terms the step's mean loss has, over all ranks."""
        return self.step_counts.groups if self.keeps_groups_whole else self.step_counts.targets

    @property
    def loss_share(self) -> float:
        """The weight of this batch's mean loss in that of the step."""
        return self.loss_terms / max(self.step_loss_terms, 1)

    @property
    def distinct_tokens(self) -> list[int]:
        """The tokens of each sequence, without those that an earlier sequence of its example has too."""
        return [length - repeated for length, repeated in zip(self.lengths, self.repeated, strict=True)]

    def select(self, indices: list[int]) -> "BatchMetadata":
        """Return the metadata of a microbatch that holds these sequences."""
        selected = BatchMetadata([], [], [])
        for name in _PER_SEQUENCE:
            values = getattr(self, name)
            setattr(selected, name, [values[index] for index in indices])
        selected.keeps_groups_whole, selected.indices = self.keeps_groups_whole, indices
        selected.margins, selected.origins, selected.file_names = self.margins, self.origins, self.file_names
        selected.columns = None if self.columns is None else [self.columns[index] for index in indices]
        return selected

    def replace(self, **values: object) -> "BatchMetadata":
        """Return a copy with other values for some attributes."""
        changed = object.__new__(BatchMetadata)  # This runs for every batch, and `copy.copy` is slow.
        vars(changed).update(vars(self), **values)
        return changed

    def __deepcopy__(self, memo: object) -> "BatchMetadata":
        return self  # Composer copies every microbatch, and nothing changes the metadata.


def with_metadata(batch: Mapping[str, object], **values: object) -> Batch:
    """Return a copy of the batch whose metadata has these values."""
    metadata = batch[METADATA]
    assert isinstance(metadata, BatchMetadata)
    return {**batch, METADATA: metadata.replace(**values)}


def with_host_copy(batch: Batch, options: LayoutOptions | None = None, budget: int | None = None) -> Batch:
    """Attach the host's copy to a flat batch, and lay it out at once if the model's `options` are known."""
    if not is_flat(batch):
        return batch
    host_copy = HostCopy(batch, budget)
    if options is not None:
        host_copy.layout(options)
    return with_metadata(batch, host_copy=host_copy)
