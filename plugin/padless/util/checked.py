"""Arrays in the cache's files, whose blocks are held to their checksums as they are first read."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from filelock import FileLock

from padless.util.disk import atomic_write, explain_cache_errors, map_array
from padless.util.errors import PadlessError
from padless.util.ranges import expand

_BLOCK = 1 << 14
_FEW_RUNS = 48  # For no more, a loop is quicker than numpy.


def sums_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.sums")


def _sums(data: memoryview, blocks: Iterable[int]) -> list[int]:
    return [xxhash.xxh3_64_intdigest(data[at * _BLOCK : (at + 1) * _BLOCK]) for at in blocks]


def write_sums(path: Path, destination: Path | None = None) -> None:
    data = map_array(path, np.uint8)
    with atomic_write(destination or sums_of(path)) as output:
        output.write(np.array(_sums(data.data, range(-(-len(data) // _BLOCK))), "<u8").tobytes())


def make_once(path: Path, cache: Path, write: Callable[[BinaryIO], object]) -> Path:
    """A file of the cache with its checksums, written by whichever process asks first."""
    if not path.exists():
        with explain_cache_errors(cache), FileLock(f"{path}.lock"):
            if not path.exists():
                with atomic_write(path) as output:
                    write(output)
                    output.flush()
                    write_sums(Path(output.name), sums_of(path))
    return path


class CheckedArray:
    """`has_sums` is by default whether they are there: version 1 of the formats has none. `remedy` ends a message."""

    def __init__(self, path: Path, dtype: Any, remedy: str, *, has_sums: bool | None = None) -> None:
        self._path, self._dtype, self._remedy = path, dtype, remedy
        self._has_sums = sums_of(path).exists() if has_sums is None else has_sums
        self._open()

    def _open(self) -> None:
        files = [self._path, sums_of(self._path)] if self._has_sums else [self._path]
        try:
            self._mapped = [(str(each), each.stat()) for each in files]
            self.unchecked = map_array(self._path, self._dtype)
            self._sums = map_array(files[1], "<u8") if self._has_sums else np.empty(0, "<u8")
        except (OSError, ValueError) as error:
            raise self._damaged(error) from None
        if self._has_sums and len(self._sums) != -(-self.unchecked.nbytes // _BLOCK):
            raise self._damaged("their sizes do not match")
        self._bytes = self.unchecked.view(np.uint8).data
        self._is_pending, self._pending = bytearray([True]) * len(self._sums), len(self._sums)

    def __len__(self) -> int:
        return len(self.unchecked)

    def __getitem__(self, indices: Any) -> np.ndarray:
        """By a number, or by an array of them."""
        self.check(indices, 1)
        return self.unchecked.take(indices)

    def whole(self) -> np.ndarray:
        self.check(0, len(self))
        return self.unchecked

    def check(self, starts: Any, lengths: Any) -> None:
        """Before these runs of `unchecked` are read."""
        self._check_untouched(0)
        if not self._pending or not (blocks := self._pending_blocks(starts, lengths)):
            return
        self._check_untouched(1)
        if _sums(self._bytes, blocks) != self._sums.take(blocks).tolist():
            raise self._damaged("a checksum does not match")
        for block in blocks:
            self._is_pending[block] = False
        self._pending -= len(blocks)
        if not self._pending:
            self._sums = np.empty(0, "<u8")  # Its map holds a file descriptor.

    def _pending_blocks(self, starts: Any, lengths: Any) -> list[int]:
        starts, width, is_pending = np.atleast_1d(starts), self.unchecked.itemsize, self._is_pending
        if len(starts) <= _FEW_RUNS:
            runs = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
            spans = (range(start * width // _BLOCK, -(-end * width // _BLOCK)) for start, end in runs)
            return list({block for span in spans for block in span if is_pending[block]})
        starts = starts.astype(np.int64)
        first, end = starts * width // _BLOCK, -(-(starts + lengths) * width // _BLOCK)
        run, offset = expand(end - first)
        blocks = first[run] + offset
        return np.unique(blocks[np.frombuffer(is_pending, bool)[blocks]]).tolist()

    def _check_untouched(self, file: int) -> None:
        """A map shows what is written to its file, and kills the process if that has shrunk. Deleting is harmless."""
        name, before = self._mapped[file]
        try:
            now = os.stat(name)
        except OSError:
            return
        if (now.st_mtime_ns != before.st_mtime_ns or now.st_size != before.st_size) and now.st_ino == before.st_ino:
            if now.st_size != before.st_size or not self._has_sums:
                raise self._damaged("it changed while it was being read")
            self._open()  # It may only have been touched, so its blocks are checked again.

    def _damaged(self, cause: object) -> PadlessError:
        return PadlessError(f"{self._path} or {sums_of(self._path).name} is damaged: {cause}. {self._remedy}")
