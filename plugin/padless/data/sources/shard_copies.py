"""Checks that a stream's local shards are those that the run began with. Streaming trusts whatever is there."""

import os
from pathlib import Path

from streaming import Stream
from streaming.base.format import Reader

from padless.data.sources.mds import MdsFolder, check_shard, raw_file
from padless.util.disk import digest, digest_file, recall, remember
from padless.util.errors import PadlessError


class CheckedStream(Stream):
    """A stream that keeps the version and the checksum of each download in padless's cache."""

    def __init__(self, folder: MdsFolder, cache: Path, **keys: object) -> None:
        super().__init__(**keys)
        self._folder = folder
        self._cache = cache
        self._holds_copies = bool(self.remote) and os.path.realpath(self.remote) != os.path.realpath(self.local)

    def prepare_shard(self, shard: Reader) -> int:
        """Download and decompress a shard, and return how many bytes that added to the cache."""
        if not self._holds_copies:
            size = super().prepare_shard(shard)
            check_shard(shard, self.validate_hash)
            return size
        shard.evict()  # Streaming would take what an earlier attempt has left.
        try:
            size = super().prepare_shard(shard)
            self._folder.check_unchanged(shard)
            check_shard(shard, self.validate_hash)
        except Exception:
            shard.evict()
            raise
        remember(self._record_path(shard), [self._version(shard), digest_file(raw_file(shard))])
        return size

    def is_sound(self, shard: Reader) -> bool:
        """Return whether a shard's local file can be read. If not, it must be downloaded again.

        Where the file is no copy, and so cannot be replaced, a fault in it raises `ValueError`.
        """
        if not self._holds_copies:
            self._folder.check_unchanged(shard)
            check_shard(shard, self.validate_hash)
            return True
        try:
            check_shard(shard, self.validate_hash)
        except ValueError:
            return False
        record = recall(self._record_path(shard))
        if not record:
            return bool(shard.raw_data.hashes)
        recorded_version, recorded_checksum = record
        is_current = self._version(shard) in (recorded_version, None)
        try:
            return is_current and digest_file(raw_file(shard)) == recorded_checksum
        except PadlessError:  # Another thread or process has just evicted it.
            return False

    def _record_path(self, shard: Reader) -> Path:
        return self._cache / "copies" / digest([os.path.realpath(raw_file(shard)), shard.raw_data.hashes])

    def _version(self, shard: Reader) -> str | None:
        """Return the version of a shard's remote file, or a digest of the folder if its files have no versions."""
        folder = self._folder
        if folder.versions:
            return folder.versions.get(folder.file_of(shard))
        return digest(folder.content)
