"""Streaming's own downloads, retries and eviction, read by row number."""

import contextlib
import os
import queue
import threading
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock
from streaming import Stream, StreamingDataset
from streaming.base.dataset import _ShardState

from padless.config.dataset import StreamKeys
from padless.data.sources.mds import DOWNLOAD_DEFAULTS, MdsFolder, raw_file, shard_error
from padless.data.sources.shard_copies import CheckedStream
from padless.util.disk import digest, stamp
from padless.util.errors import PadlessError


class ShardCache(StreamingDataset):
    _prefetcher: tuple[int, queue.LifoQueue[list[int]]] | None = None

    @cached_property
    def _checked(self) -> dict[int, tuple[int, int]]:
        return {}

    def prepare_shard(self, shard_id: int, blocking: bool = True) -> None:
        try:
            super().prepare_shard(shard_id, blocking)
        except Exception:
            # Streaming leaves the shard marked as on its way, and other readers would wait for it for ever.
            self._shard_states[shard_id] = _ShardState.REMOTE
            raise

    def read(self, number: int, samples: Sequence[int], folder: str, shard: dict[str, Any]) -> list[dict[str, Any]]:
        try:
            with contextlib.suppress(FileNotFoundError):  # It may have been evicted. A new download is checked.
                self._check(number)
            return [self.get_item(int(self.sample_offset_per_shard[number]) + sample, retry=30) for sample in samples]
        except Exception as error:  # Each cloud client and decoder has errors of its own.
            raise shard_error(folder, shard, error) from error

    def _check(self, number: int) -> None:
        """Once in a process, and again if the file has changed."""
        shard, stream = self.shards[number], self.streams[self.stream_per_shard[number]]
        file = raw_file(shard)
        while self._shard_states[number] != _ShardState.LOCAL or not file.exists():
            self.prepare_shard(number)
        before = stamp(file.stat())
        if self._checked.get(number) != before and not stream.is_sound(shard):
            with FileLock(self._cache_filelock_path):
                if self._shard_states[number] == _ShardState.LOCAL and stamp(file.stat()) == before:
                    self._evict_shard(number)
            self.prepare_shard(number)
            before = stamp(file.stat())
        self._checked[number] = before

    def prefetch(self, shards: Iterable[int]) -> None:
        wanted = [shard for shard in shards if self._shard_states[shard] == _ShardState.REMOTE]
        if self.cache_limit:  # More than this would evict what is being read.
            wanted = wanted[: max(1, self.cache_limit // self.max_shard_size_across_all_streams // 4)]
        if not wanted:
            return
        if self._prefetcher is None or self._prefetcher[0] != os.getpid():
            self._prefetcher = os.getpid(), queue.LifoQueue(1)
            threading.Thread(target=self._download, args=(self._prefetcher[1],), daemon=True).start()
        with contextlib.suppress(queue.Full):
            self._prefetcher[1].put_nowait(wanted)

    def _download(self, requests: queue.LifoQueue[list[int]]) -> None:
        while True:
            for shard in requests.get():
                with contextlib.suppress(Exception):  # Whoever reads the shard tries again, and reports it.
                    self.prepare_shard(shard, blocking=False)


def open_shard_cache(
    streams: Sequence[StreamKeys], folders: Sequence[MdsFolder], cache_dir: Path, limit: int | str | None, role: str
) -> ShardCache:
    # Streaming keeps its books for each node, so nodes that share `cache_dir` must not share a folder in it.
    node = int(os.environ.get("NODE_RANK") or os.environ.get("GROUP_RANK") or 0)
    shards = cache_dir / ("shards" if node == 0 else f"shards-node{node}")

    def stream(keys: StreamKeys, folder: MdsFolder, number: int) -> Stream:
        local = keys.local or str(shards / digest([folder.name, folder.identity, role, number]))
        return CheckedStream(
            folder, cache_dir, **keys.model_dump(include={"remote", "split", *DOWNLOAD_DEFAULTS}), local=local
        )

    try:
        parts = [
            stream(keys, folder, number) for number, (keys, folder) in enumerate(zip(streams, folders, strict=True))
        ]
        cache = ShardCache(streams=parts, cache_limit=limit, batch_size=1)
    except (ValueError, RuntimeError, OSError) as error:
        raise PadlessError(f"Streaming cannot open {folders[0].name}: {error}") from error
    for part, folder, first, count in zip(
        parts, folders, cache.shard_offset_per_stream, cache.shards_per_stream, strict=True
    ):
        held = [
            (each.samples, each.raw_data.bytes, each.raw_data.hashes) for each in cache.shards[first : first + count]
        ]
        if held != [(each["samples"], each["raw_data"]["bytes"], each["raw_data"]["hashes"]) for each in folder.shards]:
            raise PadlessError(f"{part.local} holds other data than {folder.name}. Empty it, or name another `local`.")
    return cache
