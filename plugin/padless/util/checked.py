"""Arrays in the cache's files, whose blocks are held to their checksums as they are first read."""

from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from padless.util.disk import atomic_write, map_array
from padless.util.errors import PadlessError
from padless.util.ranges import expand

_BLOCK = 1 << 14


def sums_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.sums")


def _sums(data: np.ndarray, blocks: Any) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(data[at * _BLOCK : (at + 1) * _BLOCK].data) for at in blocks), "<u8")


def write_sums(path: Path) -> None:
    data = map_array(path, np.uint8)
    with atomic_write(sums_of(path)) as output:
        output.write(_sums(data, range(-(-len(data) // _BLOCK))).tobytes())


class CheckedArray:
    """Without `has_sums`, as in version 1 of the formats, nothing is checked. `remedy` ends the message of a fault."""

    def __init__(self, path: Path, dtype: Any, remedy: str, *, has_sums: bool) -> None:
        self._path, self._remedy = path, remedy
        try:
            self.unchecked = map_array(path, dtype)
            self._sums = map_array(sums_of(path), "<u8") if has_sums else np.empty(0, "<u8")
        except (OSError, ValueError) as error:
            raise self._damaged(error) from None
        if has_sums and len(self._sums) != -(-self.unchecked.nbytes // _BLOCK):
            raise self._damaged("their sizes do not match")
        self._is_pending, self._pending = np.ones(len(self._sums), bool), len(self._sums)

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
        if not self._pending:
            return
        starts, width = np.atleast_1d(starts).astype(np.int64), self.unchecked.itemsize
        first, end = starts * width // _BLOCK, -(-(starts + lengths) * width // _BLOCK)
        run, offset = expand(end - first)
        blocks = first[run] + offset
        blocks = np.unique(blocks[self._is_pending[blocks]])
        if (_sums(self.unchecked.view(np.uint8), blocks.tolist()) != self._sums[blocks]).any():
            raise self._damaged("a checksum does not match")
        self._is_pending[blocks] = False
        self._pending -= len(blocks)
        if not self._pending:
            self._sums = np.empty(0, "<u8")  # Its map holds a file descriptor.

    def _damaged(self, cause: object) -> PadlessError:
        return PadlessError(f"{self._path} or {sums_of(self._path).name} is damaged: {cause}. {self._remedy}")
