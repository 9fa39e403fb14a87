"""Writes files so that a crash leaves none half-written, and names things by their content."""

import contextlib
import errno
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar

import platformdirs
import xxhash
from filelock import FileLock

from padless.util.errors import PadlessError
from padless.util.json_value import JsonValue

# A file this young may be edited again without its times changing.
_SETTLED_NS = 2_000_000_000
_WORTH_REMEMBERING = 1 << 20  # The digest of fewer bytes than this is computed each time.
_READ_SIZE = 1 << 20

Stamp = tuple[int, int]  # A file's size, and the time of its last change in nanoseconds.
_Value = TypeVar("_Value")


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file for writing, which becomes `path` only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as output:
            yield output
            output.flush()
            os.fsync(output.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    """Write a value as JSON, atomically."""
    with atomic_write(path) as output:
        output.write(json.dumps(value).encode())


@contextlib.contextmanager
def explain_cache_errors(cache: Path) -> Iterator[None]:
    """Turn an `OSError` into an error that tells the user what to do about the cache folder."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise PadlessError(f"Cannot open a file of the cache in {cache}: {error}. Raise `ulimit -n`.") from error
        raise PadlessError(
            f"Cannot write to the cache in {cache}: {error}. Free some space there, or name another folder with "
            "`cache_dir` or PADLESS_CACHE. Finished work is kept, and the next run goes on from it."
        ) from error


def recall(path: Path) -> JsonValue:
    """Return the value that `remember` wrote to `path`, or None if the file is missing or damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        value, checksum = json.loads(path.read_bytes())
        if checksum == digest(value):
            return value
    return None


def remember(path: Path, value: object) -> None:
    """Write a value as JSON with its checksum, or do nothing if the cache is read-only."""
    with contextlib.suppress(OSError):
        write_json(path, [value, digest(value)])


def remembered(path: Path, compute: Callable[[], _Value]) -> _Value:
    """Return the value kept at `path`, or else compute it and keep it. It is kept as JSON, so tuples become lists."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Other ranks wait for the first one's answer.
            stack.enter_context(FileLock(f"{path}.lock"))
        value = recall(path)
        if value is None:
            value = compute()
            remember(path, value)
        return value


def stamp(stat: os.stat_result) -> Stamp:
    """Return the parts of a file's status that change when it is written to."""
    return stat.st_size, stat.st_mtime_ns


def check_unchanged(path: Path, before: Stamp) -> None:
    """Raise an error if the file is gone, or has been written to since it had the stamp `before`."""
    if not path.exists() or stamp(path.stat()) != before:
        raise PadlessError(f"{path} changed while it was being read. Restore it, or run again when it is complete.")


def default_cache() -> Path:
    """Return the folder of the cache, where no key names another."""
    return Path(os.environ.get("PADLESS_CACHE") or platformdirs.user_cache_dir("padless")).expanduser()


def digest(value: object) -> str:
    """Return a hash of a value's JSON, which is the same in every process.

    What JSON cannot hold is hashed by its `repr`, which suits the odd values in users' settings. Do not pass an
    instance of one of padless's classes: its `repr` has the names of the class and its fields, which may change.
    """
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=repr).encode())


def digest_files(paths: Sequence[Path], cache: Path, head: int | None = None) -> str:
    """Return a digest of the files' content, or of the first `head` bytes of each.

    The digest of large files is kept in `cache`, and is reused until one of them is touched.
    """

    def compute() -> str:
        return digest([digest_file(path, head) for path in paths])

    stats = [path.stat() for path in paths]
    if sum(stat.st_size for stat in stats) < _WORTH_REMEMBERING:
        return compute()
    memo = _memo_path(paths, stats, cache, head)
    is_settled = all(time.time_ns() - stat.st_ctime_ns >= _SETTLED_NS for stat in stats)
    if is_settled or memo.exists():
        return remembered(memo, compute)
    return compute()


def remember_digest(path: Path, content_digest: str, cache: Path) -> None:
    """Tell `digest_files([path], cache)` its result, for a file that padless has just written and will not edit."""
    stat = path.stat()
    if stat.st_size >= _WORTH_REMEMBERING:
        remember(_memo_path([path], [stat], cache, head=None), content_digest)


def _memo_path(paths: Sequence[Path], stats: Sequence[os.stat_result], cache: Path, head: int | None) -> Path:
    """Return where the digest of these files, in this state, is kept."""
    names = [str(path.resolve()) for path in paths]
    states = [(*stamp(stat), stat.st_ctime_ns, stat.st_ino) for stat in stats]
    key = [names, states, head] if head else [names, states]
    return cache / "digests" / f"{digest(key)}.json"


def digest_file(path: Path, head: int | None = None) -> str:
    """Read a file, or its first `head` bytes, and return their hash."""
    hasher = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            while True:
                size = _READ_SIZE if head is None else min(_READ_SIZE, head - file.tell())
                block = file.read(size)
                if not block:
                    return hasher.hexdigest()
                hasher.update(block)
    except OSError as error:
        raise PadlessError(f"Cannot read {path}: {error.strerror}.") from error
