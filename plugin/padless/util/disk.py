"""Writing files so that a crash leaves none half-written, and naming things by their content."""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from filelock import FileLock

from padless.util.errors import PadlessError

# A file this young may be edited again without its times changing.
_SETTLED_NS = 2_000_000_000
_WORTH_REMEMBERING = 1 << 20


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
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


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as output:
        output.write(json.dumps(value).encode())


@contextlib.contextmanager
def explain_cache_errors(cache: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PadlessError(
            f"Cannot write to the cache in {cache}: {error}. Free some space there, or name another folder with "
            "`cache_dir` or PADLESS_CACHE. Finished work is kept, and the next run goes on from it."
        ) from error


def recall(path: Path) -> Any:
    """What `remember` has kept, or None if that is missing or damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        answer, check = json.loads(path.read_bytes())
        if check == digest(answer):
            return answer
    return None


def remember(path: Path, answer: Any) -> None:
    """As JSON, unless the cache is read-only."""
    with contextlib.suppress(OSError):
        write_json(path, [answer, digest(answer)])


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Other ranks wait for the first one's answer.
            stack.enter_context(FileLock(f"{path}.lock"))
        if (answer := recall(path)) is None:
            remember(path, answer := compute())
        return answer


def stamp(stat: os.stat_result) -> tuple[int, int]:
    """What changes when a file is written to."""
    return stat.st_size, stat.st_mtime_ns


def check_unchanged(path: Path, before: tuple[int, int]) -> None:
    if not path.exists() or stamp(path.stat()) != before:
        raise PadlessError(f"{path} changed while it was being read. Restore it, or run again when it is complete.")


def map_array(path: Path, dtype: Any) -> np.ndarray:
    """A file as a read-only array, in pages that all processes share."""
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=repr).encode())


def digest_files(paths: Sequence[Path], cache: Path, head: int | None = None) -> str:
    """A digest of what the files hold, or of the first `head` bytes of each. It is kept while they are untouched."""

    def compute() -> str:
        return digest([digest_file(path, head) for path in paths])

    stats = [path.stat() for path in paths]
    if sum(stat.st_size for stat in stats) < _WORTH_REMEMBERING:
        return compute()
    marks = [(*stamp(stat), stat.st_ctime_ns, stat.st_ino) for stat in stats]
    memo = cache / "digests" / f"{digest([[str(path.resolve()) for path in paths], marks, *filter(None, [head])])}.json"
    if not memo.exists() and any(time.time_ns() - stat.st_ctime_ns < _SETTLED_NS for stat in stats):
        return compute()
    return remembered(memo, compute)


def digest_file(path: Path, head: int | None = None) -> str:
    hasher = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 20 if head is None else min(1 << 20, head - file.tell())):
                hasher.update(block)
    except OSError as error:
        raise PadlessError(f"Cannot read {path}: {error.strerror}.") from error
    return hasher.hexdigest()
