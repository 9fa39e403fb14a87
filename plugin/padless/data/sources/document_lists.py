"""Reads the files that list the documents of a token array: OLMo's `.csv.gz` sidecar, and Megatron's `.idx`."""

import csv
import gzip
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from padless.util.errors import PadlessError

_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # The magic, the version, the type, and the lengths of two tables.
_MEGATRON_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16", 9: "uint32", 10: "uint64"}


def sidecar_of(path: Path) -> Path:
    """Return the path of the file in which OLMo lists an array's documents."""
    return path.with_suffix(".csv.gz")


def read_sidecar(sidecar: Path) -> Iterator[tuple[int, int, str]]:
    """Yield the start, end and id of each document in OLMo's sidecar."""
    try:
        with gzip.open(sidecar, "rt", encoding="utf-8", newline="") as file:
            for cells in csv.reader(file):
                if cells:
                    start, end, document_id, *_ = cells
                    yield int(start), int(end), document_id
    except (OSError, EOFError, ValueError, zlib.error, csv.Error) as error:
        raise PadlessError(f"{sidecar} does not hold `start,end,id` rows: {error}. Repair or move it.") from None


def sidecar_starts(sidecar: Path, token_count: int) -> np.ndarray:
    """Return the offsets at which OLMo's sidecar begins documents, after checking that it covers the array."""
    spans = np.fromiter(((start, end) for start, end, _ in read_sidecar(sidecar)), np.dtype((np.int64, 2)))
    spans = spans[np.lexsort((spans[:, 1], spans[:, 0]))]
    # One token may lie between two documents, since some writers leave the separator out of both.
    gaps = np.append(spans[:, 0], token_count) - np.append(0, spans[:, 1])
    if gaps.min() < 0 or gaps.max() > 1 or np.any(spans[:, 1] < spans[:, 0]):
        raise PadlessError(
            f"The documents in {sidecar} do not cover the {token_count:,} tokens of the array beside it, each once. "
            "Check `dtype`, and that both files are whole. To cut at EOS instead, move the sidecar."
        )
    return spans[1:, 0]


def megatron_index_of(path: Path) -> Path | None:
    """Return the path of Megatron's index of a `.bin` file, if it has one."""
    index = path.with_suffix(".idx")
    return index if path.suffix.lower() == ".bin" and index.is_file() else None


class MegatronIndex:
    """Megatron's `.idx` file, which gives the type of the tokens, their sequences, and each document's first one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            header = file.read(_MEGATRON_HEADER.size)
        if len(header) < _MEGATRON_HEADER.size:
            raise self._error("it is cut off")
        magic, version, code, self._sequence_count, self._entry_count = _MEGATRON_HEADER.unpack(header)
        if (magic, version) != (_MEGATRON_MAGIC, 1) or code not in _MEGATRON_DTYPES:
            raise self._error("its header is not that of token ids")
        self.dtype = _MEGATRON_DTYPES[code]

    def document_starts(self, token_count: int) -> np.ndarray:
        """Return the offsets at which documents begin, after checking that the index covers the array."""
        tables = np.memmap(self._path, np.uint8, "r")[_MEGATRON_HEADER.size :]
        count = self._sequence_count
        if len(tables) < 12 * count + 8 * self._entry_count:
            raise self._error("it is cut off")
        lengths = np.frombuffer(tables, "<i4", count)
        byte_offsets = np.frombuffer(tables, "<i8", count, 4 * count)
        first_sequences = np.frombuffer(tables, "<i8", self._entry_count, 12 * count)
        offsets = np.append(0, np.cumsum(lengths, dtype=np.int64))
        if offsets[-1] != token_count:
            raise self._error(f"it lists {offsets[-1]:,} tokens, and the array has {token_count:,}")
        are_contiguous = np.array_equal(byte_offsets, offsets[:-1] * np.dtype(self.dtype).itemsize)
        if not are_contiguous or np.any((first_sequences < 0) | (first_sequences > count)):
            raise self._error("its offsets are damaged")
        return np.unique(offsets[first_sequences])

    def _error(self, cause: str) -> PadlessError:
        return PadlessError(f"{self._path} is no Megatron index of the array beside it: {cause}. Restore both files.")
