"""Reads rows by their index, with Streaming's own downloads, retries and eviction."""

import contextlib
import copy
import os
import queue
import threading
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from streaming import StreamingDataset
from streaming.base.dataset import _ShardState
from streaming.base.format import Reader
from torch import distributed

from padless.config.dataset import StreamKeys
from padless.data.sources.mds import DOWNLOAD_DEFAULTS, MdsFolder, ShardEntry, raw_file, shard_error
from padless.data.sources.readers import readers_of_inputs
from padless.data.sources.rows import Fields
from padless.data.sources.shard_copies import CheckedStream
from padless.util.disk import Stamp, digest, stamp
from padless.util.errors import PadlessError
from padless.util.permissions import make_folder, readable_or_own

_RETRIES = 5


class _Prefetcher(NamedTuple):
    """The queue of a thread that downloads shards, and the process that has the thread. A fork does not copy it."""

    process_id: int
    requests: queue.LifoQueue[list[int]]


class ShardCache(StreamingDataset):
    """A `StreamingDataset` that is used only for its cache of shards, which the processes of a node share."""

    _prefetcher: _Prefetcher | None = None

    @cached_property
    def _checked_stamps(self) -> dict[int, Stamp]:
        """The stamp that each shard's file had when this process checked it."""
        return {}

    def prepare_shard(self, shard_id: int, blocking: bool = True) -> None:
        """Download a shard, unless it is already here."""
        try:
            super().prepare_shard(shard_id, blocking)
        except Exception:
            # Streaming leaves the shard marked as on its way, and other readers would wait for it for ever.
            self._shard_states[shard_id] = _ShardState.REMOTE
            raise

    def read(self, shard_id: int, samples: Sequence[int], folder: str, shard: ShardEntry) -> list[Fields]:
        """Return the rows at the indices `samples` of a shard. `folder` and `shard` name it in an error."""
        try:
            with contextlib.suppress(FileNotFoundError):  # It may have been evicted. A new download is checked.
                self._check(shard_id)
            first_sample = int(self.sample_offset_per_shard[shard_id])
            return [self.get_item(first_sample + sample, retry=30) for sample in samples]
        except Exception as error:  # Each cloud client and decoder has errors of its own.
            raise shard_error(folder, shard, error) from error

    def _check(self, shard_id: int) -> None:
        """See that a sound copy of a shard is here. A process checks it once, and again if its file has changed."""
        shard = self.shards[shard_id]
        stream = self.streams[self.stream_per_shard[shard_id]]
        file = raw_file(shard)
        while self._shard_states[shard_id] != _ShardState.LOCAL or not file.exists():
            self.prepare_shard(shard_id)
        file_stamp = stamp(file.stat())
        is_checked = self._checked_stamps.get(shard_id) == file_stamp
        if not is_checked and not stream.is_sound(shard):
            with FileLock(self._cache_filelock_path):  # Another process may have replaced the copy meanwhile.
                if self._shard_states[shard_id] == _ShardState.LOCAL and stamp(file.stat()) == file_stamp:
                    self._evict_shard(shard_id)
            self.prepare_shard(shard_id)
            file_stamp = stamp(file.stat())
        self._checked_stamps[shard_id] = file_stamp

    def prefetch(self, shards: Iterable[int]) -> None:
        """Start to download these shards in the background, unless an earlier request is still waiting."""
        wanted = [shard_id for shard_id in shards if self._shard_states[shard_id] == _ShardState.REMOTE]
        if self.cache_limit:
            shards_that_fit = self.cache_limit // self.max_shard_size_across_all_streams
            wanted = wanted[: max(1, shards_that_fit // 4)]  # More than this would evict what is being read.
        if not wanted:
            return
        if self._prefetcher is None or self._prefetcher.process_id != os.getpid():
            self._prefetcher = _Prefetcher(os.getpid(), queue.LifoQueue(1))
            threading.Thread(target=self._download, args=(self._prefetcher.requests,), daemon=True).start()
        with contextlib.suppress(queue.Full):
            self._prefetcher.requests.put_nowait(wanted)

    def _download(self, requests: queue.LifoQueue[list[int]]) -> None:
        while True:
            for shard_id in requests.get():
                with contextlib.suppress(Exception):  # Whoever reads the shard tries again, and reports it.
                    self.prepare_shard(shard_id, blocking=False)


def open_shard_cache(
    streams: Sequence[StreamKeys], folders: Sequence[MdsFolder], cache_dir: Path, limit: int | str | None, role: str
) -> ShardCache:
    """Open the cache of some streams. All ranks must call this together.

    Args:
        streams: The keys of each stream.
        folders: The folder that each stream reads.
        cache_dir: padless's cache, which holds the shards of a stream that has no `local`.
        limit: Streaming's `cache_limit`.
        role: What the loader is for. Loaders with different roles keep their shards apart.
    """
    # Streaming tracks shards for each node, so nodes that share `cache_dir` must not share a folder in it.
    node = int(os.environ.get("NODE_RANK") or os.environ.get("GROUP_RANK") or 0)
    node_folder = cache_dir / ("shards" if node == 0 else f"shards-node{node}")
    checked_streams = []
    try:
        for index, (keys, folder) in enumerate(zip(streams, folders, strict=True)):
            local = keys.local
            if not local:
                local = str(readable_or_own(node_folder / digest([folder.name, folder.identity, role, index])))
                make_folder(Path(local), readers_of_inputs([folder], cache_dir))
            elif keys.remote and not os.path.exists(local):  # A folder that the user has made stays as it is.
                make_folder(Path(local), readers_of_inputs([folder], Path(local)))
            stream_keys = keys.model_dump(include={"remote", "split", *DOWNLOAD_DEFAULTS})
            checked_streams.append(CheckedStream(folder, cache_dir, **stream_keys, local=local))
        cache = _new_cache(checked_streams, limit)
    except (ValueError, RuntimeError, OSError) as error:
        raise PadlessError(f"Streaming cannot open {folders[0].name}: {error}") from error
    for index, folder in enumerate(folders):
        first_shard = cache.shard_offset_per_stream[index]
        readers = cache.shards[first_shard : first_shard + cache.shards_per_stream[index]]
        if not _are_same_shards(readers, folder.shards):
            local = checked_streams[index].local
            raise PadlessError(f"{local} holds other data than {folder.name}. Empty it, or name another `local`.")
    return cache


def _new_cache(streams: list[CheckedStream], limit: int | str | None) -> ShardCache:
    """Two jobs that start together may pick one name for Streaming's shared memory. The later then picks again."""
    # A rank that tried again by itself would leave the others waiting.
    is_alone = not distributed.is_initialized() or distributed.get_world_size() == 1
    for _ in range(_RETRIES if is_alone else 0):
        with contextlib.suppress(FileExistsError):
            # Streaming writes weights into its streams, and would refuse those at the next try.
            return ShardCache(streams=list(map(copy.copy, streams)), cache_limit=limit, batch_size=1)
    return ShardCache(streams=streams, cache_limit=limit, batch_size=1)


def _are_same_shards(readers: Sequence[Reader], entries: Sequence[ShardEntry]) -> bool:
    """Return whether the index that Streaming found in `local` lists the same shards as the folder's."""
    local = [(reader.samples, reader.raw_data.bytes, reader.raw_data.hashes) for reader in readers]
    expected = [(entry["samples"], entry["raw_data"]["bytes"], entry["raw_data"]["hashes"]) for entry in entries]
    return local == expected
