"""A folder of Streaming's shards, read a shard at a time, without Streaming's shared cache."""

import contextlib
import dataclasses
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from padless.data.sources.rows import Block, Row, attempt, within_limits
from padless.data.sources.versions import is_address, version_of, versions_in
from padless.util.disk import digest, digest_files, remembered
from padless.util.errors import PadlessError
from padless.util.extensions import require
from padless.util.ranges import bounds_of

DOWNLOAD_DEFAULTS = {"download_retry": 2, "download_timeout": 60, "validate_hash": None, "keep_zip": False}

# Local shards without hashes are told apart by this many bytes in all, from the beginning of each.
_SAMPLE_BYTES, _LEAST_SAMPLE = 1 << 28, 1 << 12


def is_mds_folder(folder: Path) -> bool:
    """Also where its index is lost or damaged, so that the error names that."""
    index = folder / "index.json"
    if any(folder.glob("shard.00000.mds*")):
        return True
    if not index.is_file():
        return False
    with index.open("rb") as file:
        return b'"shards"' in file.read(256)


def is_same_content(one: dict[str, str], other: dict[str, str]) -> bool:
    return all(one[kind] == other[kind] for kind in one.keys() & other.keys())


def shard_error(folder: str, shard: dict[str, Any], cause: object) -> PadlessError:
    file = (shard.get("zip_data") or shard["raw_data"])["basename"]
    return PadlessError(
        f"The shard {file} of {folder} is missing or corrupt: {cause}. Restore it, check the credentials, and delete "
        "any copy of it in `local`."
    )


def raw_file(reader: Any) -> Path:
    return Path(reader.dirname, reader.split, reader.raw_data.basename)


def check_shard(reader: Any, algorithm: str | None) -> None:
    """Streaming reads whatever is there, even half a shard, and checks a hash only as it downloads."""
    from streaming.base.hashing import get_hash

    file, expected = raw_file(reader), reader.raw_data
    if (size := file.stat().st_size) != expected.bytes:
        raise ValueError(f"it has {size} bytes, and index.json says {expected.bytes}")
    if algorithm and get_hash(algorithm, file.read_bytes()) != expected.hashes[algorithm]:
        raise ValueError(f"its {algorithm} hash is not the one in index.json")


@dataclass(frozen=True)
class MdsFolder:
    remote: str | None
    local: str | None
    cache: Path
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
        algorithm = (self.download or {}).get("validate_hash")
        if algorithm and not all(algorithm in shard["raw_data"]["hashes"] for shard in shards):
            raise PadlessError(
                f"index.json of {self.name} has no `{algorithm}` hashes. Change or remove `validate_hash`."
            )
        return shards

    @cached_property
    def identity(self) -> str:
        return digest(self.shards)

    @cached_property
    def _files(self) -> dict[str, str]:
        """By each shard's name, that of its file: a compressed one, unless only the plain one is left."""
        names = {
            each["raw_data"]["basename"]: (each.get("zip_data") or each["raw_data"])["basename"] for each in self.shards
        }
        return {raw: own if self.remote or Path(self.name, own).exists() else raw for raw, own in names.items()}

    def file_of(self, reader: Any) -> str:
        return self._files[reader.raw_data.basename]

    @cached_property
    def versions(self) -> dict[str, str]:
        """Of the files, as they were when first asked."""
        return versions_in(self.name, self._files.values())

    def check_unchanged(self, reader: Any) -> None:
        file = self.file_of(reader)
        if file in self.versions and version_of(f"{self.name}/{file}") not in (self.versions[file], None):
            raise ValueError("it has changed since the run began")

    @cached_property
    def content(self) -> dict[str, str]:
        """Digests that tell two sets with the same index apart. Which kinds there are depends on where it lies."""
        if all(shard["raw_data"]["hashes"] for shard in self.shards):
            return {}
        first = next(iter(self._files.values()))
        if not is_address(self.name):
            files = [Path(self.name, name) for name in self.versions]
            head = max(_LEAST_SAMPLE, _SAMPLE_BYTES // len(self.shards))
            found = {first: digest_files(files[:1], self.cache)} if first in self.versions else {}
            return {**found, f"heads of {digest(list(self.versions))}": digest_files(files, self.cache, head)}
        if first not in self.versions:
            return {first: self._digest_of_download(first)}
        memo = self.cache / "digests" / f"{digest([self.name, self.versions[first]])}.json"
        found = {first: remembered(memo, partial(self._digest_of_download, first))}
        return {**found, f"versions of {digest([self.name, list(self.versions)])}": digest(self.versions)}

    def _digest_of_download(self, file: str) -> str:
        try:
            with self._stream(file) as stream:
                return digest_files([Path(stream._download_file(file))], self.cache)
        except Exception as error:
            raise shard_error(self.name, self.shards[0], error) from error

    @property
    def paths(self) -> list[Path]:
        return [Path(self.name, name) for name in self.versions] if self.is_hashed else []

    @property
    def size(self) -> int:
        return sum(shard["raw_data"]["bytes"] for shard in self.shards)

    def blocks(self) -> Iterator[Block]:
        bare = dataclasses.replace(self)  # Without the index, which is large.
        for shard, before in zip(self.shards, bounds_of([shard["samples"] for shard in self.shards]), strict=False):
            yield Block(shard["raw_data"]["bytes"], partial(bare.read, shard, int(before), range(shard["samples"])))

    def read(self, shard: dict[str, Any], rows_before: int, samples: Iterable[int]) -> Iterator[Row]:
        from streaming.base.format import reader_from_json

        try:
            with self._stream(shard["raw_data"]["basename"]) as stream:
                reader = reader_from_json(stream.local, self.split, shard)
                if stream.remote:
                    stream.prepare_shard(reader)
                check_shard(reader, stream.validate_hash)
                for sample in samples:
                    yield rows_before + sample + 1, attempt(within_limits, reader[sample])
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
