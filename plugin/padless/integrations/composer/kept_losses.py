"""Keeping each sequence's loss, in Parquet files that hold every step once."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from padless.batching.distributed import gather_objects, rank_and_world_size
from padless.batching.metadata import BatchMetadata
from padless.batching.rank_batches import RankBatches
from padless.integrations.composer.object_stores import Destination
from padless.reports import loss_files
from padless.util.errors import warn_once

_SECONDS_BETWEEN_FILES, _MOST_ROWS_A_FILE = 300, 1 << 20
_NO_ROWS = np.empty(0, loss_files.ROW)


class KeptLosses:
    """Collects each step's losses on rank 0.

    What waits is saved before each checkpoint is, and a resume removes the steps after its own.
    """

    def __init__(self, batches: RankBatches, destination: Destination, steps_done: int) -> None:
        self._dataset, self._cache, self._destination = (
            batches.schedule.dataset,
            batches.config.dataset.cache,
            destination,
        )
        self._waiting: list[np.ndarray] = []
        self._saved_at = time.monotonic()
        if rank_and_world_size()[0] == 0:
            self._remove_after(steps_done)

    def _remove_after(self, step: int) -> None:
        destination, folder = self._destination, loss_files.FOLDER
        files = sorted(
            (first, name) for name in destination.names_in(folder) if (first := loss_files.first_step_of(name))
        )
        for first, name in reversed(files):
            if first > step:
                destination.remove(f"{folder}/{name}", self._as_parquet([]))
                warn_once(f"The losses that were kept of steps after {step} are removed, as those are trained again.")
                continue
            # It may run past a checkpoint of another start.
            table = loss_files.read_file(f"{destination.folder.rstrip('/')}/{folder}/{name}", self._cache)
            if len(earlier := table.filter(table["step"].to_numpy() <= step)) < len(table):
                destination.save(f"{folder}/{name}", loss_files.as_bytes(earlier))
            if len(table):
                return

    def add(
        self, step: int, metadata: BatchMetadata, microbatches: Sequence[tuple[BatchMetadata, torch.Tensor]]
    ) -> None:
        """Keep a step's losses: each sequence's sum, or each whole group's loss. All ranks call this together."""
        has_rows = microbatches and not metadata.is_replica
        rows = np.concatenate(gather_objects(_rows(step, metadata, microbatches) if has_rows else _NO_ROWS))
        if rank_and_world_size()[0] == 0 and len(rows):
            self._waiting.append(rows)
            is_due = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_FILES
            if is_due or sum(map(len, self._waiting)) > _MOST_ROWS_A_FILE:
                self.save()

    def save(self) -> None:
        """Write what waits to a file. This needs no other rank."""
        if self._waiting:
            name = loss_files.name_of(int(self._waiting[0]["step"][0]))
            self._destination.save(f"{loss_files.FOLDER}/{name}", self._as_parquet(self._waiting))
        self._waiting, self._saved_at = [], time.monotonic()

    def _as_parquet(self, steps: list[np.ndarray]) -> bytes:
        files = [[file.name for file in inputs] for inputs in self._dataset.inputs]
        return loss_files.as_parquet(np.concatenate([_NO_ROWS, *steps]), self._dataset.names, files)


def _rows(step: int, metadata: BatchMetadata, microbatches: Sequence[tuple[BatchMetadata, torch.Tensor]]) -> np.ndarray:
    assert metadata.origins is not None
    rows: np.ndarray = np.zeros(len(metadata.lengths), loss_files.ROW)
    groups, is_first = metadata.groups, np.array(metadata.is_first)
    for name in ("file", "row", "start"):
        rows[name] = metadata.origins[name][groups]
    rows["step"], rows["source"], rows["trained"] = step, metadata.sources, metadata.targets
    rows["branch"] = np.arange(len(rows)) - np.flatnonzero(is_first)[groups]
    sequences = np.concatenate([part.indices or np.arange(len(rows)) for part, _ in microbatches])
    losses = torch.cat([part_losses.float() for _, part_losses in microbatches]).cpu().numpy()
    if metadata.keeps_groups_whole:  # A group has one row, which is that of its first sequence.
        rows["loss"][sequences[is_first[sequences]]] = losses
        rows["trained"][is_first] = np.bincount(groups, metadata.targets)
        return rows[is_first]
    rows["loss"][sequences] = losses / np.maximum(rows["trained"][sequences], 1)
    return rows[rows["trained"] > 0]
