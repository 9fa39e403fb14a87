"""A folder of Streaming's shards, read a shard at a time, without Streaming's shared cache."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from padless.sources.rows import Block, Row
from padless.util.disk import digest
from padless.util.errors import PadlessError
from padless.util.extensions import require
from padless.util.ranges import bounds_of

DOWNLOAD_DEFAULTS = {"download_retry": 2, "download_timeout": 60, "validate_hash": None, "keep_zip": False}


def is_mds_folder(folder: Path) -> bool:
    index = folder / "index.json"
    if not index.is_file():
        return False
    with index.open("rb") as file:
        return b'"shards"' in file.read(256)


def shard_error(folder: str, shard: dict[str, Any], cause: object) -> PadlessError:
    file = (shard.get("zip_data") or shard["raw_data"])["basename"]
    return PadlessError(
        f"The shard {file} of {folder} is missing or corrupt: {cause}. Restore it, check the credentials, and delete "
        "any copy of it in `local`."
    )


def check_shard_size(reader: Any) -> None:
    """Streaming reads whatever is there, even half a shard."""
    size = Path(reader.dirname, reader.split, reader.raw_data.basename).stat().st_size
    if size != reader.raw_data.bytes:
        raise ValueError(f"it has {size} bytes, and index.json says {reader.raw_data.bytes}")


@dataclass(frozen=True)
class MdsFolder:
    remote: str | None
    local: str | None
    split: str = ""
    download: dict[str, Any] | None = None
    is_hashed: bool = False  # Whether the shards' content, and not only their index, names the store.

    @property
    def name(self) -> str:
        return os.path.join(self.remote or self.local or "", self.split).rstrip("/")

    @cached_property
    def shards(self) -> list[dict[str, Any]]:
        require("streaming", f"Reading the MDS shards of {self.name}")
        try:
            with self._stream("index.json") as stream:
                from streaming.base.world import World

                stream.get_shards(World(1, 1, 1, 0), allow_unsafe_types=False)
                shards = json.loads(Path(stream.local, self.split, "index.json").read_bytes())["shards"]
        except Exception as error:  # Each cloud client has errors of its own.
            if "unsafe type" in str(error):
                raise PadlessError(f"{self.name} has a pickled column, and padless never unpickles data.") from None
            raise PadlessError(
                f"Cannot read index.json of {self.name}: {error}. Check the address, `split` and the credentials."
            ) from error
        if not any(shard["samples"] for shard in shards):
            raise PadlessError(f"{self.name} has no rows.")
        return shards

    @cached_property
    def identity(self) -> str:
        return digest(self.shards)

    @property
    def paths(self) -> list[Path]:
        if not self.is_hashed:
            return []
        files = (Path(self.name, (shard.get("zip_data") or shard["raw_data"])["basename"]) for shard in self.shards)
        return [file for file in files if file.exists()]

    @property
    def size(self) -> int:
        return sum(shard["raw_data"]["bytes"] for shard in self.shards)

    def blocks(self) -> Iterator[Block]:
        bare = MdsFolder(self.remote, self.local, self.split, self.download)  # Without the index, which is large.
        for shard, before in zip(self.shards, bounds_of([shard["samples"] for shard in self.shards]), strict=False):
            yield Block(shard["raw_data"]["bytes"], partial(bare.read, shard, int(before), range(shard["samples"])))

    def read(self, shard: dict[str, Any], rows_before: int, samples: Iterable[int]) -> Iterator[Row]:
        from streaming.base.format import reader_from_json

        try:
            with self._stream(shard["raw_data"]["basename"]) as stream:
                reader = reader_from_json(stream.local, self.split, shard)
                if stream.remote:
                    stream.prepare_shard(reader)
                check_shard_size(reader)
                for sample in samples:
                    yield rows_before + sample + 1, reader[sample]
        except Exception as error:
            raise shard_error(self.name, shard, error) from error

    @contextlib.contextmanager
    def _stream(self, file: str) -> Iterator[Any]:
        """A stream that has `file`, or that fetches it into a scratch folder. The user's folders stay untouched."""
        from streaming import Stream

        with tempfile.TemporaryDirectory(prefix="padless-") as scratch:
            if self.local and not self.remote and Path(self.local, self.split, file).exists():
                stream = Stream(local=self.local)
            else:
                stream = Stream(remote=self.remote or self.local, local=scratch)
            stream.apply_default({**DOWNLOAD_DEFAULTS, **(self.download or {}), "split": self.split})
            yield stream
