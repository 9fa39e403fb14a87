"""Splitting a batch, into as many microbatches on every rank."""

import dataclasses
from typing import Any

import numpy as np
import torch

from padless.batches.collators import Collator, filler
from padless.batches.flat import Batch, flat_bounds, is_flat
from padless.batches.tally import TALLY, Tally
from padless.loader.distributed import highest_on_any_rank
from padless.plan.splitting import microbatches_needed, split
from padless.util.ranges import bounds_of


class Splitter:
    """A microbatch is `size` padded rows, or one flat row of at most `size x max_seq_len` tokens."""

    def __init__(self, collator: Collator, max_seq_len: int, *, shares_prefixes: bool) -> None:
        self._collator, self._max_seq_len, self._shares_prefixes = collator, max_seq_len, shares_prefixes

    def __call__(self, batch: Batch, size: int | float) -> list[Batch]:
        tally: Tally = batch[TALLY]
        budget = max(1, int(size * (self._max_seq_len if is_flat(batch) else 1)))

        def sizes(lengths: list[int]) -> list[int]:
            return lengths if is_flat(batch) else [1] * len(lengths)

        count = max(microbatches_needed(sizes(lengths), budget) for lengths in tally.peers or [tally.lengths])
        has_targets = tally.step_has_targets
        if tally.peers is None:
            count, targets = highest_on_any_rank([count, sum(tally.targets)])
            has_targets = targets > 0
        if count == 1:
            parts = [batch]
        else:
            tokens = None
            if self._shares_prefixes and is_flat(batch) and tally.lengths:
                tokens = np.split(batch["input_ids"][0].cpu().numpy(), np.cumsum(tally.lengths[:-1], dtype=np.int64))
            parts = [self._select(batch, chosen) for chosen in split(sizes(tally.lengths), budget, count, tokens)]
        if not has_targets:
            parts[0] = {**parts[0], TALLY: dataclasses.replace(parts[0][TALLY], targets_against_zero_division=1)}
        return parts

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
