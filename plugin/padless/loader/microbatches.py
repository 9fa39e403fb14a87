"""Splitting a batch, into as many microbatches on every rank."""

from typing import Any

import torch

from padless.batches.collators import Collator, filler
from padless.batches.flat import Batch, flat_bounds, is_flat
from padless.batches.layout import HostRow, LayoutOptions
from padless.batches.tally import TALLY, Tally, with_host_row, with_tally
from padless.loader.distributed import reduce_over_ranks
from padless.plan.splitting import microbatches_needed, split
from padless.util.ranges import bounds_of


class Splitter:
    """A microbatch is `size` padded rows, or one flat row of at most `size x max_seq_len` tokens."""

    def __init__(self, collator: Collator, max_seq_len: int, *, shares_prefixes: bool) -> None:
        self._collator, self._max_seq_len, self._shares_prefixes = collator, max_seq_len, shares_prefixes

    def __call__(self, batch: Batch, size: int | float, options: LayoutOptions | None = None) -> list[Batch]:
        """With the `options` of the model, each flat row is also laid out for it."""
        tally: Tally = batch[TALLY]
        budget = max(1, int(size * (self._max_seq_len if is_flat(batch) else 1)))

        def sizes(lengths: list[int]) -> list[int]:
            return lengths if is_flat(batch) else [1] * len(lengths)

        count = max(microbatches_needed(sizes(lengths), budget) for lengths in tally.peers or [tally.lengths])
        has_targets = bool(tally.step_targets)
        if tally.peers is None:
            count, targets = reduce_over_ranks([count, sum(tally.targets)], "MAX")
            has_targets = targets > 0
        if count == 1:
            parts = [with_tally(batch, is_replica=False)]
        else:
            may_share = self._shares_prefixes and is_flat(batch) and tally.lengths
            tokens = HostRow(batch).sequences() if may_share else None
            parts = [self._select(batch, chosen) for chosen in split(sizes(tally.lengths), budget, count, tokens)]
        if not has_targets:
            parts[0] = with_tally(parts[0], targets_against_zero_division=1)
        return [with_host_row(part, options) for part in parts]

    def _select(self, batch: Batch, chosen: list[int]) -> Batch:
        if not chosen:
            return {**filler(self._collator), TALLY: Tally([], [], [])}
        whole: Tally = batch[TALLY]
        lengths, targets, sources = (
            [own[each] for each in chosen] for own in (whole.lengths, whole.targets, whole.sources)
        )
        tally = Tally(lengths, targets, sources)
        bounds = bounds_of(whole.lengths).tolist()

        def part(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if is_flat(batch) and value.shape[:2] == (1, bounds[-1]):
                return torch.cat([value[:, bounds[each] : bounds[each + 1]] for each in chosen], 1)
            return value[chosen] if value.shape[:1] == (len(whole.lengths),) else value

        microbatch = {key: part(value) for key, value in batch.items()}
        return {**microbatch, **(flat_bounds(tally.lengths) if is_flat(batch) else {}), TALLY: tally}
