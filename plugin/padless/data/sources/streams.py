"""The rows of Foundry's `remote`, `local` and `streams`."""

import itertools
import json
from collections import Counter
from collections.abc import Iterable
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from padless.config.dataset import StreamKeys
from padless.data.sources.mds import DOWNLOAD_DEFAULTS, MdsFolder
from padless.data.sources.rows import Fields, Row, attempt, within_limits
from padless.util.errors import BadRow, PadlessError
from padless.util.ranges import bounds_of, find_in_runs

if TYPE_CHECKING:
    from padless.data.sources.shard_cache import ShardCache


class StreamRows:
    """The rows of some streams, indexed through them all.

    Until `use_cache` is called, shards are read directly, so that a report never disturbs a run's cache.
    """

    def __init__(self, streams: Iterable[StreamKeys], cache: Path) -> None:
        self.streams = list(streams)
        self.inputs = [_folder_of(stream, cache) for stream in self.streams]
        self.rows_per_shard = [np.array([shard["samples"] for shard in folder.shards]) for folder in self.inputs]
        self._shard_bounds = bounds_of(np.concatenate(self.rows_per_shard))
        self._shards = [(folder, shard) for folder in self.inputs for shard in folder.shards]
        self._cache: ShardCache | None = None

    def readers(self) -> list["StreamReader"]:
        """Return a reader for each stream."""
        bounds = bounds_of([int(rows.sum()) for rows in self.rows_per_shard]).tolist()
        spans = itertools.starmap(range, itertools.pairwise(bounds))
        return [StreamReader(self, folder, span) for folder, span in zip(self.inputs, spans, strict=True)]

    def use_cache(self, cache: Path, limit: int | str | None, role: str) -> None:
        """Read through `StreamingDataset` from now on. All ranks must call this together."""
        from padless.data.sources.shard_cache import open_shard_cache  # Streaming is optional, and slow to import.

        for folder in self.inputs:  # Reading these keeps them, as what the run began with.
            _ = folder.versions, folder.content
        self._cache = open_shard_cache(self.streams, self.inputs, cache, limit, role)

    def check_cache_keys(self, limit: int | str | None) -> None:
        """Refuse what `use_cache` would, without opening a cache."""
        from streaming.base.util import bytes_to_int

        folders = Counter(Path(stream.local, stream.split or "").resolve() for stream in self.streams if stream.local)
        for folder, count in folders.items():
            if count > 1:
                raise PadlessError(f"{count} streams have {folder} as their `local`. Give each its own.")
        if not limit:
            return
        try:
            limit_bytes = bytes_to_int(limit)
        except ValueError as error:
            raise PadlessError(f"`cache_limit` cannot be {limit!r}: {error}") from None
        indexes = sum(len(json.dumps(folder.shards)) for folder in self.inputs)
        least = max(indexes, 4 * max(shard["raw_data"]["bytes"] for _, shard in self._shards))
        if limit_bytes < least:
            raise PadlessError(
                f"`cache_limit` must hold the indexes and four shards. Raise it to over {least:,} bytes."
            )

    def fetch(self, indices: np.ndarray) -> list[Fields | BadRow]:
        """Return the rows at these indices, reading each shard once."""
        shard_numbers, samples = find_in_runs(self._shard_bounds, indices)
        wanted = list(zip(shard_numbers.tolist(), samples.tolist(), strict=True))
        rows: dict[tuple[int, int], Fields | BadRow] = {}
        for shard_number, group in itertools.groupby(sorted(set(wanted)), itemgetter(0)):
            keys = list(group)
            rows.update(zip(keys, self._read_shard(shard_number, [sample for _, sample in keys]), strict=True))
        return [rows[key] for key in wanted]

    def prefetch(self, indices: np.ndarray) -> None:
        """Begin to download the shards of these rows, the earliest first."""
        if self._cache is not None:
            self._cache.prefetch(dict.fromkeys(find_in_runs(self._shard_bounds, indices)[0].tolist()))

    def _read_shard(self, number: int, samples: list[int]) -> list[Fields | BadRow]:
        folder, shard = self._shards[number]
        if self._cache is None:
            return [fields for _, fields in folder.read(shard, 0, samples)]
        return [attempt(within_limits, fields) for fields in self._cache.read(number, samples, folder.name, shard)]


class StreamReader:
    """The `RowReader` of one stream, whose rows lie at `span` among those of all streams."""

    def __init__(self, all_rows: StreamRows, folder: MdsFolder, span: range) -> None:
        self._all_rows, self._span = all_rows, span
        self.inputs, self.content = [folder], [folder.identity]

    def __len__(self) -> int:
        return len(self._span)

    def shard_content(self) -> dict[str, str]:
        return self.inputs[0].content

    def locate(self, file: int, first_row: int, last_row: int) -> range:
        return range(len(self))[max(first_row - 1, 0) : max(last_row, 0)]

    def files_and_rows(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros_like(indices), indices + 1

    def fetch(self, indices: np.ndarray) -> list[tuple[int, Row]]:
        rows = self._all_rows.fetch(self._span.start + indices)
        return [(0, (index + 1, fields)) for index, fields in zip(indices.tolist(), rows, strict=True)]


def _folder_of(stream: StreamKeys, cache: Path) -> MdsFolder:
    download_keys = stream.model_dump(include=set(DOWNLOAD_DEFAULTS), exclude_none=True)
    return MdsFolder(stream.remote, stream.local, cache, stream.split or "", download_keys)
