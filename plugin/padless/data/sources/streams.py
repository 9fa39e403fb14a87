"""The rows of Foundry's `remote`, `local` and `streams`, numbered through them all."""

import itertools
from collections.abc import Callable, Iterable
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from padless.config.dataset import StreamKeys
from padless.data.sources.mds import DOWNLOAD_DEFAULTS, MdsFolder
from padless.data.sources.rows import Row, attempt, within_limits
from padless.util.disk import digest
from padless.util.ranges import bounds_of, find_in_runs


class StreamRows:
    """Until `use_cache` is called, shards are read directly, so that a report never disturbs a run's cache."""

    def __init__(self, streams: Iterable[StreamKeys], cache: Path) -> None:
        self.streams = list(streams)
        self.inputs = [
            MdsFolder(
                s.remote, s.local, cache, s.split or "", s.model_dump(include=set(DOWNLOAD_DEFAULTS), exclude_none=True)
            )
            for s in self.streams
        ]
        self.digest = digest([folder.identity for folder in self.inputs])
        self.rows_per_shard = [np.array([shard["samples"] for shard in folder.shards]) for folder in self.inputs]
        self._bounds = bounds_of([int(rows.sum()) for rows in self.rows_per_shard])
        self._shard_bounds = bounds_of(np.concatenate(self.rows_per_shard))
        self._shards = [(file, shard) for file, folder in enumerate(self.inputs) for shard in folder.shards]
        self._cache: Any = None

    def use_cache(self, folder: Path, limit: int | str | None, role: str) -> None:
        """Read through `StreamingDataset` from now on. All ranks must call this together."""
        from padless.data.sources.shard_cache import open_shard_cache

        for each in self.inputs:  # These are kept, as what the run began with.
            _ = each.versions, each.content
        self._cache = open_shard_cache(self.streams, self.inputs, folder, limit, role)

    def content_of(self, source: int) -> dict[str, str]:
        return self.inputs[source].content

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def numbers_of(self, file: int, first_row: int, last_row: int) -> range:
        return range(self._bounds[file], self._bounds[file + 1])[max(first_row - 1, 0) : max(last_row, 0)]

    def places(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        files, before = find_in_runs(self._bounds, numbers)
        return files, before + 1

    def fetch(self, numbers: np.ndarray) -> list[tuple[int, Row]]:
        files, rows = (each.tolist() for each in self.places(numbers))
        shards, samples = (each.tolist() for each in find_in_runs(self._shard_bounds, numbers))
        found: dict[tuple[int, int], Any] = {}
        for number, own in itertools.groupby(sorted({*zip(shards, samples, strict=True)}), itemgetter(0)):
            wanted = [sample for _, sample in own]
            file, shard = self._shards[number]
            if self._cache is None:
                read = [fields for _, fields in self.inputs[file].read(shard, 0, wanted)]
            else:
                read = [
                    attempt(within_limits, each)
                    for each in self._cache.read(number, wanted, self.inputs[file].name, shard)
                ]
            found.update(((number, sample), fields) for sample, fields in zip(wanted, read, strict=True))
        return [
            (file, (row, found[key]))
            for file, row, key in zip(files, rows, zip(shards, samples, strict=True), strict=True)
        ]

    def expect(self, upcoming: Callable[[], np.ndarray]) -> None:
        if self._cache is not None:
            self._cache.prefetch(dict.fromkeys(find_in_runs(self._shard_bounds, upcoming())[0].tolist()))
