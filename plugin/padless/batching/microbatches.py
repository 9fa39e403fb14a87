"""Splitting a batch, into as many microbatches on every rank."""

import numpy as np
import torch

from padless.batching.collators import Collator, filler
from padless.batching.distributed import gather_integers
from padless.batching.flat import Batch, flat_bounds, is_flat
from padless.batching.layout import HostCopy, LayoutOptions
from padless.batching.metadata import METADATA, BatchMetadata, StepCounts, with_host_copy, with_metadata
from padless.batching.splitting import Load, load_of
from padless.util.ranges import bounds_of


class Splitter:
    """Splits a rank's batches. `data_ranks` of the ranks have batches of their own, and any others copies."""

    def __init__(self, collator: Collator, max_seq_len: int, *, finds_prefixes: bool, data_ranks: int = 1) -> None:
        self._collator, self._max_seq_len = collator, max_seq_len
        self._finds_prefixes, self._data_ranks = finds_prefixes, data_ranks

    def __call__(
        self, batch: Batch, size: float, options: LayoutOptions | None = None, *, loss_scale: float | None = None
    ) -> list[Batch]:
        """Return the microbatches. All ranks call this together.

        Args:
            batch: This rank's part of a step.
            size: A microbatch has this many padded rows, or computes up to this many times `max_seq_len` tokens.
            options: Those of the model. Without them it is not known to share, so every token that is fed counts.
            loss_scale: What each microbatch's part of the step's loss is multiplied by. By default that gives the
                microbatch's own mean, which Composer expects and weighs by itself.
        """
        metadata: BatchMetadata = batch[METADATA]
        budget = max(1, int(size * (self._max_seq_len if is_flat(batch) else 1)))
        # A batch that fits needs no search for prefixes, beyond the one that lays it out.
        load = self.load_of(batch, options) if sum(metadata.lengths) > budget else None
        count, step = self._agree_with_other_ranks(batch, load or Load([], []), budget, options)
        if count == 1:
            parts = [batch]
        else:
            load = load or self.load_of(batch, options)
            entries = load.split(budget, count, is_shared=_is_shared(load, options))
            parts = [self._select(batch, load.sequences_of(chosen)) for chosen in entries]
        microbatches = []
        for number, part in enumerate(parts):
            part = with_metadata(part, step=step, is_replica=False)
            metadata = part[METADATA]
            metadata.loss_scale = loss_scale or 1 / (metadata.loss_share or 1)
            metadata.targets_against_zero_division = int(number == 0 and not step.targets)
            microbatches.append(with_host_copy(part, options, budget))
        return microbatches

    def load_of(self, batch: Batch, options: LayoutOptions | None = None) -> Load:
        """Measure a batch in the unit of its budget: tokens if it is flat, and rows if it is padded."""
        metadata: BatchMetadata = batch[METADATA]
        if not is_flat(batch):
            return Load([1] * len(metadata.lengths), [])
        if not (self._finds_prefixes or metadata.keeps_groups_whole) or not metadata.lengths:
            return Load(metadata.lengths, metadata.targets)
        host_copy = HostCopy(batch)
        if options:
            options.report_obstacle(host_copy)
        group_sizes = np.bincount(metadata.groups).tolist() if metadata.keeps_groups_whole else None
        return load_of(host_copy.sequences(), metadata.targets, group_sizes, finds_prefixes=self._finds_prefixes)

    def _agree_with_other_ranks(
        self, batch: Batch, own_load: Load, budget: int, options: LayoutOptions | None
    ) -> tuple[int, StepCounts]:
        """Return the number of microbatches that the fullest rank needs, and the counts of the whole step."""
        metadata: BatchMetadata = batch[METADATA]
        loads = metadata.rank_loads or []
        if not is_flat(batch):
            loads = [Load([1] * len(load.lengths), []) for load in loads]
        count = max(
            load.microbatches_needed(budget, is_shared=_is_shared(load, options)) for load in (own_load, *loads)
        )
        # Where prefixes decide the count, so does what each rank knows of the model, which only it can tell.
        depends_on_sharing = any(load.forest is not None and sum(load.lengths) > budget for load in loads)
        if metadata.step is not None and metadata.rank_loads is not None and not depends_on_sharing:
            return count, metadata.step
        by_rank = gather_integers([count, *metadata.own_counts])
        copies = max(1, len(by_rank) // self._data_ranks)
        step = metadata.step or StepCounts(*(by_rank[:, 1:].sum(0) // copies).tolist())
        return int(by_rank[:, 0].max()), step

    def _select(self, batch: Batch, sequences: list[int]) -> Batch:
        whole: BatchMetadata = batch[METADATA]
        metadata = whole.select(sequences)
        if not sequences:
            return {**filler(self._collator), METADATA: metadata}
        bounds = bounds_of(whole.lengths).tolist()

        def part_of(value: object) -> object:
            if not isinstance(value, torch.Tensor):
                return value
            if is_flat(batch) and value.shape[:2] == (1, bounds[-1]):
                return torch.cat([value[:, bounds[index] : bounds[index + 1]] for index in sequences], 1)
            return value[sequences] if value.shape[:1] == (len(whole.lengths),) else value

        microbatch = {key: part_of(value) for key, value in batch.items()}
        return {**microbatch, **(flat_bounds(metadata.lengths) if is_flat(batch) else {}), METADATA: metadata}


def _is_shared(load: Load, options: LayoutOptions | None) -> bool:
    """Tell whether the model will share the prefixes of all these entries, in every layer."""
    if options is None or not options.shares_prefixes or options.unfolds_paths:
        return False
    return not options.longest_sharing or max(load.lengths, default=0) <= options.longest_sharing
