"""Reads a folder of Streaming's MDS shards, a shard at a time, without Streaming's shared cache."""

import contextlib
import dataclasses
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from padless.data.sources.listings import list_versions, lists_single_files
from padless.data.sources.rows import Block, Row, attempt, within_limits
from padless.data.sources.versions import is_address, version_of
from padless.util.disk import digest, digest_files, remembered
from padless.util.errors import PadlessError, warn_once
from padless.util.extensions import require
from padless.util.json_value import JsonValue
from padless.util.ranges import bounds_of
from padless.util.secrets import name_without_secrets

if TYPE_CHECKING:
    from streaming import Stream
    from streaming.base.format import Reader

ShardEntry = dict[str, JsonValue]  # What index.json says of one shard.

DOWNLOAD_DEFAULTS = {"download_retry": 2, "download_timeout": 60, "validate_hash": None, "keep_zip": False}

# Local shards without hashes are told apart by this many bytes in all, from the beginning of each.
_SAMPLE_BYTES = 1 << 28
_MIN_SAMPLE_BYTES_PER_SHARD = 1 << 12


def is_mds_folder(folder: Path) -> bool:
    """Return whether a folder holds shards, even if its index is lost or damaged, so that the error can say so."""
    index = folder / "index.json"
    if any(folder.glob("shard.00000.mds*")):
        return True
    if not index.is_file():
        return False
    with index.open("rb") as file:
        return b'"shards"' in file.read(256)


def is_same_content(one: dict[str, str], other: dict[str, str]) -> bool:
    """Compare two values of `MdsFolder.content`, by the kinds of digest that both have."""
    return all(one[kind] == other[kind] for kind in one.keys() & other.keys())


def _stored_name(shard: ShardEntry) -> str:
    """Return the name of a shard's compressed file, or of its plain one if it is not compressed."""
    return (shard.get("zip_data") or shard["raw_data"])["basename"]


def shard_error(folder: str, shard: ShardEntry, cause: object) -> PadlessError:
    """Return the error for a shard that cannot be read."""
    file = _stored_name(shard)
    return PadlessError(
        f"The shard {file} of {folder} is missing or corrupt: {cause}. Restore it, check the credentials, and delete "
        "any copy of it in `local`."
    )


def raw_file(reader: "Reader") -> Path:
    """Return the local path of a shard's uncompressed file."""
    return Path(reader.dirname, reader.split, reader.raw_data.basename)


def check_shard(reader: "Reader", algorithm: str | None) -> None:
    """Raise `ValueError` if a shard's size, or its hash by `algorithm`, is not the one in the index.

    Without `algorithm`, the fastest that the index has is used. Streaming reads whatever is there, even half a shard,
    and checks a hash only as it downloads.
    """
    from streaming.base.hashing import get_hash, is_hash

    file = raw_file(reader)
    expected = reader.raw_data
    size = file.stat().st_size
    if size != expected.bytes:
        raise ValueError(f"it has {size} bytes, and index.json says {expected.bytes}")
    if not algorithm:
        algorithm = min(filter(is_hash, expected.hashes), key=lambda name: not name.startswith("xxh"), default=None)
    if algorithm and get_hash(algorithm, file.read_bytes()) != expected.hashes[algorithm]:
        raise ValueError(f"its {algorithm} hash is not the one in index.json")


@dataclass(frozen=True)
class MdsFolder:
    """An `Input` that is a folder of MDS shards.

    `remote`, `local` and `split` are Streaming's keys, and `download` overrides `DOWNLOAD_DEFAULTS`.
    """

    remote: str | None
    local: str | None
    cache: Path
    split: str = ""
    download: dict[str, JsonValue] | None = None
    is_hashed: bool = False  # Whether the shards' content, and not only their index, names the store.

    @property
    def name(self) -> str:
        return os.path.join(name_without_secrets(self.remote or self.local or ""), self.split).rstrip("/")

    @cached_property
    def shards(self) -> list[ShardEntry]:
        """The shards' entries in index.json."""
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
        """The file to read for each shard, by the shard's plain name: the compressed file, unless that is gone."""
        files = {}
        for shard in self.shards:
            plain_name = shard["raw_data"]["basename"]
            stored_name = _stored_name(shard)
            is_available = self.remote or Path(self.name, stored_name).exists()
            files[plain_name] = stored_name if is_available else plain_name
        return files

    def file_of(self, reader: "Reader") -> str:
        """Return the name of the file in this folder that a shard is read from."""
        return self._files[reader.raw_data.basename]

    @cached_property
    def versions(self) -> dict[str, str]:
        """The versions of the shards' files by name, as they were when this was first read."""
        try:
            return self._versions_now(list(self._files.values()))
        except Exception as error:  # Each cloud client has errors of its own, and may be allowed to read but not list.
            if not self._has_hashes:
                warn_once(
                    f"The shards of {self.name} have no hashes and cannot be listed ({error!r}), so a resume compares "
                    "only the first. Allow listing, or write them with `hashes`."
                )
            return {}

    def _versions_now(self, files: list[str]) -> dict[str, str]:
        if is_address(self.name):
            return list_versions(os.path.join(self.remote or self.name, self.split if self.remote else ""), files)
        versions = {file: version_of(os.path.join(self.name, file)) for file in files}
        return {file: version for file, version in versions.items() if version}

    @property
    def _has_hashes(self) -> bool:
        return all(shard["raw_data"]["hashes"] for shard in self.shards)

    def check_unchanged(self, reader: "Reader") -> None:
        """Raise `ValueError` if a shard's file is known to have another version than it has in `versions`."""
        file = self.file_of(reader)
        if file not in self.versions or (is_address(self.name) and not lists_single_files(self.name)):
            return
        version = None
        with contextlib.suppress(Exception):  # Whoever reads the file reports what is wrong with its store.
            version = self._versions_now([file]).get(file)
        if version is not None and version != self.versions[file]:
            raise ValueError("it has changed since the run began")

    @cached_property
    def content(self) -> dict[str, str]:
        """Digests that tell two folders with the same index apart, by what each is a digest of.

        Which kinds there are depends on where the folder lies. There are none if the index has the shards' hashes.
        """
        if self._has_hashes:
            return {}
        first_file = next(iter(self._files.values()))
        if is_address(self.name):
            return self._remote_content(first_file)
        return self._local_content(first_file)

    def _local_content(self, first_file: str) -> dict[str, str]:
        names = list(self.versions)
        paths = [Path(self.name, name) for name in names]
        digests = {}
        if first_file in self.versions:
            digests[first_file] = digest_files(paths[:1], self.cache)
        head = max(_MIN_SAMPLE_BYTES_PER_SHARD, _SAMPLE_BYTES // len(self.shards))
        digests[f"heads of {digest(names)}"] = digest_files(paths, self.cache, head)
        return digests

    def _remote_content(self, first_file: str) -> dict[str, str]:
        if first_file not in self.versions:
            return {first_file: self._digest_of_download(first_file)}
        memo = self.cache / "digests" / f"{digest([self.name, self.versions[first_file]])}.json"
        return {
            first_file: remembered(memo, partial(self._digest_of_download, first_file)),
            f"versions of {digest([self.name, list(self.versions)])}": digest(self.versions),
        }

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
        # Blocks are pickled, and this copy lacks the cached index, which is large.
        without_index = dataclasses.replace(self)
        starts = bounds_of([shard["samples"] for shard in self.shards])[:-1].tolist()
        for shard, rows_before in zip(self.shards, starts, strict=True):
            read_shard = partial(without_index.read, shard, rows_before, range(shard["samples"]))
            yield Block(shard["raw_data"]["bytes"], read_shard)

    def read(self, shard: ShardEntry, rows_before: int, samples: Iterable[int]) -> Iterator[Row]:
        """Yield the rows at the indices `samples` of a shard that follows `rows_before` rows of the folder."""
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
    def _stream(self, file: str) -> Iterator["Stream"]:
        """Make a stream that has `file`, or fetches it into a scratch folder. The user's folders stay untouched."""
        from streaming import Stream

        with tempfile.TemporaryDirectory(prefix="padless-") as scratch:
            if self.local and not self.remote and Path(self.local, self.split, file).exists():
                stream = Stream(local=self.local)
            else:
                stream = Stream(remote=self.remote or self.local, local=scratch)
            overrides = self.download or {}
            stream.apply_default({**DOWNLOAD_DEFAULTS, **overrides, "split": self.split})
            yield stream
