"""Splitting a batch, into as many microbatches on every rank."""

from typing import Any

import torch

from padless.batching.collators import Collator, filler
from padless.batching.distributed import reduce_over_ranks
from padless.batching.flat import Batch, flat_bounds, is_flat
from padless.batching.layout import HostCopy, LayoutOptions
from padless.batching.metadata import METADATA, BatchMetadata, with_host_copy, with_metadata
from padless.batching.splitting import Load, load_of
from padless.util.ranges import bounds_of


class Splitter:
    """A microbatch is `size` padded rows, or one flat row of which at most `size x max_seq_len` tokens are computed."""

    def __init__(self, collator: Collator, max_seq_len: int, *, shares_prefixes: bool) -> None:
        self._collator, self._max_seq_len, self._shares_prefixes = collator, max_seq_len, shares_prefixes

    def __call__(self, batch: Batch, size: int | float, options: LayoutOptions | None = None) -> list[Batch]:
        """`options` are the model's. Without them it is not known to share, so the budget counts the tokens fed."""
        metadata: BatchMetadata = batch[METADATA]
        budget = max(1, int(size * (self._max_seq_len if is_flat(batch) else 1)))
        own = self.load_of(batch, options)
        peers = [own] if metadata.peers is None or len(metadata.peers) == 1 else metadata.peers
        if not is_flat(batch):
            own, *peers = (Load([1] * len(each.lengths), []) for each in (own, *peers))

        def is_shared(load: Load) -> bool:
            limit = options and options.longest_sharing
            return bool(options and options.shares_prefixes) and not (limit and max(load.lengths, default=0) > limit)

        count = max(load.needed(budget, is_shared=is_shared(load)) for load in (own, *peers))
        targets = metadata.step_targets or 0
        # Peers tell what the other ranks have. Where prefixes decide the count, so does what they know of the model.
        if metadata.peers is None or (len(peers) > 1 and _depends_on_sharing(peers, budget)):
            count, targets = reduce_over_ranks([count, max(targets, sum(metadata.targets))], "MAX")
        if count == 1:
            parts = [with_metadata(batch, is_replica=False)]
        else:
            chosen = own.split(budget, count, is_shared=is_shared(own))
            if metadata.has_pairs:
                chosen = [[2 * pair + side for pair in pairs for side in (0, 1)] for pairs in chosen]
            parts = [self._select(batch, each) for each in chosen]
        if not targets:
            parts[0] = with_metadata(parts[0], targets_against_zero_division=1)
        return [with_host_copy(part, options, budget) for part in parts]

    def load_of(self, batch: Batch, options: LayoutOptions | None = None) -> Load:
        metadata: BatchMetadata = batch[METADATA]
        if not ((self._shares_prefixes or metadata.has_pairs) and is_flat(batch) and metadata.lengths):
            return Load(metadata.lengths, metadata.targets)
        row = HostCopy(batch)
        if options:
            options.report_obstacle(row)
        return load_of(row.sequences(), metadata.targets, shares=self._shares_prefixes, has_pairs=metadata.has_pairs)

    def _select(self, batch: Batch, chosen: list[int]) -> Batch:
        if not chosen:
            return {**filler(self._collator), METADATA: batch[METADATA].select([])}
        whole: BatchMetadata = batch[METADATA]
        metadata, bounds = whole.select(chosen), bounds_of(whole.lengths).tolist()

        def part(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if is_flat(batch) and value.shape[:2] == (1, bounds[-1]):
                return torch.cat([value[:, bounds[each] : bounds[each + 1]] for each in chosen], 1)
            return value[chosen] if value.shape[:1] == (len(whole.lengths),) else value

        microbatch = {key: part(value) for key, value in batch.items()}
        return {**microbatch, **(flat_bounds(metadata.lengths) if is_flat(batch) else {}), METADATA: metadata}


def _depends_on_sharing(loads: list[Load], budget: int) -> bool:
    return any(each.forest is not None and sum(each.lengths) > budget for each in loads)
