"""Reads arrays of token ids in place, without copying them into a store."""

import csv
import gzip
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np

from padless.data.sources.rows import Block, parsed_block
from padless.util.disk import map_array
from padless.util.errors import PadlessError

_WINDOW = 1 << 20  # This many tokens are searched for boundaries at a time.


@dataclass(frozen=True)
class Boundary:
    """The token at which concatenated tokens are cut into documents."""

    token: int | None
    begins: bool = False  # Whether the token begins a document. Otherwise it ends one.

    def cuts(self, tokens: np.ndarray) -> np.ndarray:
        """Return the offsets in `tokens` at which a new document starts."""
        offsets = np.flatnonzero(tokens == self.token)
        return offsets if self.begins else offsets + 1


class DocumentBounds(dict[str, np.ndarray]):
    """Fields that stand for many rows. `bounds` has the offsets in the array at which documents begin and end."""


def sidecar_of(path: Path) -> Path:
    """Return the path of the file in which OLMo lists an array's documents."""
    return path.with_suffix(".csv.gz")


@dataclass(frozen=True)
class TokenArray:
    """An `Input` that is a file of token ids: a `.npy` file, or raw values of the type `dtype`."""

    name: str
    path: Path
    dtype: str | None
    identity = "tokens"

    @property
    def paths(self) -> list[Path]:
        return [self.path]

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    @property
    def has_header(self) -> bool:
        with self.path.open("rb") as file:
            return file.read(6) == np.lib.format.MAGIC_PREFIX

    def open(self) -> np.ndarray:
        """Map the array, and check its type and shape."""
        has_header = self.has_header
        if not has_header and not self.dtype:
            raise PadlessError(f"{self.name} has no .npy header, so its type is unknown. Set `dtype`, such as uint16.")
        try:
            array = np.asarray(np.load(self.path, mmap_mode="r")) if has_header else map_array(self.path, self.dtype)
        except (ValueError, EOFError, SyntaxError, TokenError) as error:
            raise PadlessError(f"{self.name} is no whole array of token ids: {error}. Check `dtype`.") from None
        if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous:
            raise PadlessError(
                f"{self.name} holds {array.dtype} in shape {array.shape}. Save token ids as integers, in one or two "
                "dimensions, in C order."
            )
        return array

    def blocks(self) -> Iterator[Block]:
        raise PadlessError(f"{self.name} holds tokens without prompts or replies. Read it with `padless_text`.")

    def document_blocks(self, boundary: Boundary, vocabulary: int) -> Iterator[Block]:
        """Find the documents, and check that every id is below `vocabulary`.

        Documents end at the boundary token, and at the end of each row of a two-dimensional array.
        """
        array = self.open()
        tokens = array.reshape(-1)
        width = array.shape[-1]
        first_document = 1
        document_start = 0
        for window_start in range(0, len(tokens), _WINDOW):
            window = tokens[window_start : window_start + _WINDOW]
            window_end = window_start + len(window)
            self._check_ids(window, window_start, vocabulary)
            row_ends = np.arange(window_start // width + 1, window_end // width + 1) * width
            bounds = np.union1d(np.append(document_start, row_ends), boundary.cuts(window) + window_start)
            yield parsed_block(window.nbytes, (first_document, DocumentBounds(bounds=bounds)))
            first_document += len(bounds) - 1
            document_start = bounds[-1]

    def _check_ids(self, window: np.ndarray, window_start: int, vocabulary: int) -> None:
        if window.min() < 0 or window.max() >= vocabulary:
            offset = np.flatnonzero((window < 0) | (window >= vocabulary))[0]
            raise PadlessError(
                f"{self.name} has the id {window[offset]} at offset {window_start + offset}, but the tokenizer has "
                f"only {vocabulary} tokens. Check `dtype`, and that this tokenizer made the file."
            )

    def document_ids(self) -> Iterator[tuple[int, int, str]]:
        """Yield the start, end and id of each document in OLMo's sidecar file, if there is one."""
        sidecar = sidecar_of(self.path)
        if not sidecar.exists():
            return
        try:
            with gzip.open(sidecar, "rt", encoding="utf-8", newline="") as file:
                for cells in csv.reader(file):
                    if cells:
                        start, end, document_id, *_ = cells
                        yield int(start), int(end), document_id
        except (OSError, EOFError, ValueError) as error:
            raise PadlessError(f"{sidecar} does not hold `start,end,id` rows: {error}. Repair or move it.") from None
