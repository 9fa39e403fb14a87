"""Holding a stream's local shards to those that the run began with. Streaming itself trusts whatever is there."""

import contextlib
import os
from pathlib import Path
from typing import Any

from streaming import Stream

from padless.data.sources.mds import MdsFolder, check_shard, raw_file
from padless.util.disk import digest, digest_file, recall, remember


class CheckedStream(Stream):
    """The version and the checksum of each download are kept in padless's cache."""

    def __init__(self, folder: MdsFolder, cache: Path, **keys: Any) -> None:
        super().__init__(**keys)
        self._folder, self._cache = folder, cache
        self._holds_copies = bool(self.remote) and os.path.realpath(self.remote) != os.path.realpath(self.local)

    def prepare_shard(self, shard: Any) -> int:
        if not self._holds_copies:
            return super().prepare_shard(shard)
        shard.evict()  # Streaming would take what an earlier attempt has left.
        try:
            size = super().prepare_shard(shard)
            self._folder.check_unchanged(shard)
        except Exception:
            shard.evict()
            raise
        remember(self._record(shard), [self._version(shard), digest_file(raw_file(shard))])
        return size

    def is_sound(self, shard: Any) -> bool:
        """A copy that is not must be downloaded again. A fault in the only one is an error."""
        if not self._holds_copies:
            self._folder.check_unchanged(shard)
        elif record := recall(self._record(shard)):
            if self._version(shard) not in (record[0], None) or record[1] != digest_file(raw_file(shard)):
                return False
        else:
            with contextlib.suppress(ValueError):
                check_shard(shard, self.validate_hash or next(iter(shard.raw_data.hashes), None))
                return bool(shard.raw_data.hashes)
            return False
        check_shard(shard, self.validate_hash)
        return True

    def _record(self, shard: Any) -> Path:
        return self._cache / "copies" / digest([os.path.realpath(raw_file(shard)), shard.raw_data.hashes])

    def _version(self, shard: Any) -> str | None:
        folder = self._folder
        return folder.versions.get(folder.file_of(shard)) if folder.versions else digest(folder.content)
