"""Arrays in the cache's files. Each block of a file is compared with its checksum when it is first read."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import numpy.typing as npt
import xxhash
from filelock import FileLock

from padless.util.disk import atomic_write, explain_cache_errors
from padless.util.errors import PadlessError
from padless.util.memory_maps import map_array
from padless.util.ranges import expand

_BLOCK = 1 << 14  # Each checksum covers this many bytes.
_FEW_RUNS = 48  # Up to this many runs, a loop is quicker than numpy.

Indices = int | np.integer | np.ndarray


def sums_of(path: Path) -> Path:
    """Return the path of the file that holds the checksums of `path`."""
    return path.with_name(f"{path.name}.sums")


def _count_blocks(size: int) -> int:
    return (size + _BLOCK - 1) // _BLOCK


def _checksums(data: memoryview, blocks: Iterable[int]) -> list[int]:
    return [xxhash.xxh3_64_intdigest(data[block * _BLOCK : (block + 1) * _BLOCK]) for block in blocks]


def write_sums(path: Path, destination: Path | None = None) -> None:
    """Write the checksum of each block of a file to `destination`, which by default is `sums_of(path)`."""
    data = map_array(path, np.uint8)
    checksums = _checksums(data.data, range(_count_blocks(len(data))))
    with atomic_write(destination or sums_of(path)) as output:
        output.write(np.array(checksums, "<u8").tobytes())


def make_once(path: Path, cache: Path, write: Callable[[BinaryIO], object]) -> Path:
    """Return `path`, a file of the cache. The first process to ask for it writes it, with its checksums."""
    if path.exists():
        return path
    with explain_cache_errors(cache), FileLock(f"{path}.lock"):
        if not path.exists():
            with atomic_write(path) as output:
                write(output)
                output.flush()
                write_sums(Path(output.name), sums_of(path))
    return path


class CheckedArray:
    """A memory-mapped array that raises an error instead of returning damaged values.

    Args:
        path: The file of the array.
        dtype: The type of its elements.
        remedy: The last sentence of the error for a damaged file.
        has_sums: Whether the file must have checksums. By default they are used if they exist, since version 1 of
            the formats has none.

    Attributes:
        unchecked: The plain array. Call `check` before reading from it.
    """

    def __init__(self, path: Path, dtype: npt.DTypeLike, remedy: str, *, has_sums: bool | None = None) -> None:
        self._path = path
        self._dtype = dtype
        self._remedy = remedy
        self._has_sums = sums_of(path).exists() if has_sums is None else has_sums
        self._open()

    def _open(self) -> None:
        sums_path = sums_of(self._path)
        self._sums: np.ndarray = np.empty(0, "<u8")
        try:
            self._data_file = str(self._path), self._path.stat()
            self.unchecked = map_array(self._path, self._dtype)
            if self._has_sums:
                self._sums_file = str(sums_path), sums_path.stat()
                self._sums = map_array(sums_path, "<u8")
        except (OSError, ValueError) as error:
            raise self._damage_error(error) from None
        if self._has_sums and len(self._sums) != _count_blocks(self.unchecked.nbytes):
            raise self._damage_error("their sizes do not match")
        self._bytes = self.unchecked.view(np.uint8).data
        # A block is pending until it has been compared with its checksum.
        self._is_pending = bytearray([True]) * len(self._sums)
        self._pending_count = len(self._sums)

    def __len__(self) -> int:
        return len(self.unchecked)

    def __getitem__(self, indices: Indices) -> np.ndarray:
        """Check and return the element at an index, or the elements at an array of indices."""
        self.check(indices, 1)
        return self.unchecked.take(indices)

    def whole(self) -> np.ndarray:
        """Check and return the whole array."""
        self.check(0, len(self))
        return self.unchecked

    def check(self, starts: Indices, lengths: Indices) -> None:
        """Check the runs of elements with these starts and lengths, so that they can be read from `unchecked`."""
        self._check_unmodified(*self._data_file)
        if not self._pending_count:
            return
        blocks = self._pending_blocks(np.atleast_1d(starts), lengths)
        if not blocks:
            return
        self._check_unmodified(*self._sums_file)
        if _checksums(self._bytes, blocks) != self._sums.take(blocks).tolist():
            raise self._damage_error("a checksum does not match")
        for block in blocks:
            self._is_pending[block] = False
        self._pending_count -= len(blocks)
        if not self._pending_count:
            self._sums = np.empty(0, "<u8")  # A process may have only so many memory maps.

    def _pending_blocks(self, starts: np.ndarray, lengths: Indices) -> list[int]:
        """Return the pending blocks that these runs of elements touch."""
        item_size = self.unchecked.itemsize
        is_pending = self._is_pending
        if len(starts) <= _FEW_RUNS:
            pending = set()
            for start, end in zip(starts.tolist(), (starts + lengths).tolist(), strict=True):
                for block in range(start * item_size // _BLOCK, _count_blocks(end * item_size)):
                    if is_pending[block]:
                        pending.add(block)
            return list(pending)
        starts = starts.astype(np.int64)
        first_blocks = starts * item_size // _BLOCK
        end_blocks = ((starts + lengths) * item_size + _BLOCK - 1) // _BLOCK
        runs, offsets = expand(end_blocks - first_blocks)
        blocks = first_blocks[runs] + offsets
        return np.unique(blocks[np.frombuffer(is_pending, bool)[blocks]]).tolist()

    def _check_unmodified(self, file: str, before: os.stat_result) -> None:
        """Check that a file has not been written to since it was mapped.

        A memory map shows what is written to its file, and kills the process if the file has shrunk. Deleting or
        replacing the file is harmless.
        """
        try:
            now = os.stat(file)
        except OSError:
            return
        is_resized = now.st_size != before.st_size
        if now.st_mtime_ns == before.st_mtime_ns and not is_resized:
            return
        if now.st_ino != before.st_ino:
            return
        if is_resized or not self._has_sums:
            raise self._damage_error("it changed while it was being read")
        self._open()  # It may only have been touched, so its blocks are checked again.

    def _damage_error(self, cause: object) -> PadlessError:
        return PadlessError(f"{self._path} or {sums_of(self._path).name} is damaged: {cause}. {self._remedy}")


class ArrayInMemory(CheckedArray):
    """An array that has never been on disk, and so needs no check."""

    def __init__(self, values: np.ndarray) -> None:
        self.unchecked = values

    def check(self, starts: Indices, lengths: Indices) -> None:
        pass
