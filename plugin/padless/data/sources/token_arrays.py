"""Arrays of token ids, which are read where they lie."""

import csv
import gzip
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tokenize import TokenError

import numpy as np

from padless.data.sources.rows import Block
from padless.util.disk import map_array
from padless.util.errors import PadlessError

_WINDOW = 1 << 20


@dataclass(frozen=True)
class Boundary:
    """The token at which concatenated tokens are cut into documents."""

    token: int | None
    begins: bool = False

    def cuts(self, tokens: np.ndarray) -> np.ndarray:
        return np.flatnonzero(tokens == self.token) + (0 if self.begins else 1)


class DocumentBounds(dict[str, np.ndarray]):
    """Stands for many rows: under `bounds`, the offsets in the flat array at which documents begin and end."""


def sidecar_of(path: Path) -> Path:
    return path.with_suffix(".csv.gz")


@dataclass(frozen=True)
class TokenArray:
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
        """Documents end at the boundary token, and at the end of each row of a two-dimensional array."""
        array = self.open()
        tokens, width = array.reshape(-1), array.shape[-1]
        row, start = 1, 0
        for first in range(0, len(tokens), _WINDOW):
            window = tokens[first : first + _WINDOW]
            self._check_ids(window, first, vocabulary)
            row_ends = np.arange(first // width + 1, (first + len(window)) // width + 1) * width
            bounds = np.union1d(np.append(start, row_ends), boundary.cuts(window) + first)
            yield Block(window.nbytes, partial(list, [(row, DocumentBounds(bounds=bounds))]))
            row, start = row + len(bounds) - 1, bounds[-1]

    def _check_ids(self, window: np.ndarray, first: int, vocabulary: int) -> None:
        if window.min() < 0 or window.max() >= vocabulary:
            place = np.flatnonzero((window < 0) | (window >= vocabulary))[0]
            raise PadlessError(
                f"{self.name} has the id {window[place]} at offset {first + place}, but the tokenizer has only "
                f"{vocabulary} tokens. Check `dtype`, and that this tokenizer made the file."
            )

    def document_ids(self) -> Iterator[tuple[int, int, str]]:
        """The start, end and id of each document in OLMo's sidecar, if there is one."""
        sidecar = sidecar_of(self.path)
        if not sidecar.exists():
            return
        try:
            with gzip.open(sidecar, "rt", encoding="utf-8", newline="") as file:
                for start, end, name, *_ in filter(None, csv.reader(file)):
                    yield int(start), int(end), name
        except (OSError, EOFError, ValueError) as error:
            raise PadlessError(f"{sidecar} does not hold `start,end,id` rows: {error}. Repair or move it.") from None
