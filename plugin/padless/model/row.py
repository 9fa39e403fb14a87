"""A flat microbatch as the model computes it, with each shared prefix once."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless.model.attention import Layout
from padless.plan.prefixes import find_prefixes
from padless.util.errors import PadlessError
from padless.util.labels import IGNORED
from padless.util.ranges import expand


class Row(NamedTuple):
    input_ids: Tensor
    position_ids: Tensor
    layout: Layout
    read_at: Tensor  # For each target, the computed token that predicts it. Without labels, one for each token fed.
    targets: Tensor | None
    sequence_of_target: Tensor
    sequences: int


def lay_out(batch: Mapping[str, Any], *, shares_prefixes: bool) -> Row:
    input_ids = batch["input_ids"]
    tokens, bounds = input_ids[0].cpu().numpy(), batch["cu_seq_lens_q"].cpu().numpy().astype(np.int64)
    lengths = np.diff(bounds)
    if len(input_ids) != 1 or (bounds[0], bounds[-1]) != (0, len(tokens)) or lengths.min() < 1:
        raise PadlessError(
            "The batch's `cu_seq_lens_q` does not describe its `input_ids`. Remove whatever cuts batches after the "
            "loader, such as sequence-length warm-up, and give Composer the loader's whole `DataSpec`."
        )

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(input_ids.device)

    sequence, positions = expand(lengths)
    computed_at = np.arange(len(tokens))
    prefixes = find_prefixes(np.split(tokens, bounds[1:-1])) if shares_prefixes else None
    if prefixes is None:
        layout = Layout(lengths.tolist(), lengths.tolist(), None, input_ids.device)
    else:
        kept, paths, own_lengths = _share(bounds, prefixes.order, prefixes.common, computed_at)
        layout = Layout(own_lengths, list(map(len, paths)), on_device(np.concatenate(paths)), input_ids.device)
        input_ids, positions = on_device(tokens[kept])[None], positions[kept]

    targets = None
    if batch.get("labels") is not None:
        labels = batch["labels"][0].cpu().numpy()
        is_target = labels != IGNORED
        is_target[bounds[:-1]] = False
        # Filler keeps one ignored target, so that every weight still gets a gradient, of zero.
        places = np.flatnonzero(is_target) if is_target.any() else np.zeros(1, np.int64)
        targets = on_device(np.where(is_target[places], labels[places], IGNORED))
        computed_at, sequence = computed_at[places - 1], sequence[places]
    return Row(
        input_ids,
        on_device(positions)[None],
        layout,
        on_device(computed_at),
        targets,
        on_device(sequence),
        len(lengths),
    )


def _share(
    bounds: np.ndarray, order: list[int], common: list[int], computed_at: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray], list[int]]:
    """The tokens to compute, and the keys and query count of each sequence that has any. Fills in `computed_at`."""
    kept, paths, own_lengths = [], [], []
    path, count = np.empty(0, np.int64), 0
    for sequence, shared in zip(order, common, strict=True):
        start, end = bounds[sequence : sequence + 2].tolist()
        own = end - start - shared
        path = np.concatenate([path[:shared], np.arange(count, count + own)])
        computed_at[start:end] = path
        if own:
            kept.append(np.arange(end - own, end))
            paths.append(path)
            own_lengths.append(own)
            count += own
    return np.concatenate(kept), paths, own_lengths
