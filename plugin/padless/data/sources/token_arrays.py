"""Reads arrays of token ids in place, without copying them into a store."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Literal

import numpy as np

from padless.data.sources.document_lists import (
    MegatronIndex,
    megatron_index_of,
    read_sidecar,
    sidecar_of,
    sidecar_starts,
)
from padless.data.sources.rows import Block, parsed_block
from padless.util.errors import PadlessError
from padless.util.memory_maps import map_array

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

    is_cut_by_list = False  # Whether a file that lists the documents gave other bounds than the boundary token would.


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

    @property
    def document_list(self) -> Path | None:
        """The file beside the array that says where its documents begin, if there is one."""
        sidecar = sidecar_of(self.path)
        return megatron_index_of(self.path) or (sidecar if sidecar.exists() else None)

    def _raw_dtype(self) -> str:
        """Return the type of the values in a file without a header."""
        index = megatron_index_of(self.path)
        if index:
            dtype = MegatronIndex(index).dtype
            if self.dtype not in (None, dtype):
                raise PadlessError(f"`dtype` is {self.dtype}, but {index} says {dtype}. Remove `dtype`.")
            return dtype
        if not self.dtype:
            raise PadlessError(f"{self.name} has no .npy header, so its type is unknown. Set `dtype`, such as uint16.")
        return self.dtype

    def _listed_starts(self, token_count: int) -> np.ndarray | None:
        if index := megatron_index_of(self.path):
            return MegatronIndex(index).document_starts(token_count)
        sidecar = self.document_list
        return sidecar_starts(sidecar, token_count) if sidecar else None

    def open(self) -> np.ndarray:
        """Map the array, and check its type and shape."""
        dtype = None if self.has_header else self._raw_dtype()
        try:
            array = map_array(self.path, dtype) if dtype else self._map_after_header()
        except (ValueError, EOFError, SyntaxError, TokenError) as error:
            raise PadlessError(f"{self.name} is no whole array of token ids: {error}. Check `dtype`.") from None
        if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous:
            raise PadlessError(
                f"{self.name} holds {array.dtype} in shape {array.shape}. Save token ids as integers, in one or two "
                "dimensions, in C order."
            )
        return array

    def _map_after_header(self) -> np.ndarray:
        described = np.load(self.path, mmap_mode="r")  # numpy's own map would keep the file open.
        order: Literal["C", "F"] = "C" if described.flags.c_contiguous else "F"
        return np.ndarray(
            described.shape, described.dtype, map_array(self.path, np.uint8), described.offset, order=order
        )

    def blocks(self) -> Iterator[Block]:
        raise PadlessError(f"{self.name} holds tokens without prompts or replies. Read it with `padless_text`.")

    def document_blocks(self, boundary: Boundary, vocabulary: int) -> Iterator[Block]:
        """Find the documents, and check that every id is below `vocabulary`.

        Documents end where `document_list` says, or else at the boundary token. The end of each row of a
        two-dimensional array also ends one.
        """
        array = self.open()
        tokens = array.reshape(-1)
        width = array.shape[-1]
        listed_starts = self._listed_starts(len(tokens))
        first_document = 1
        document_start = 0
        for window_start in range(0, len(tokens), _WINDOW):
            window = tokens[window_start : window_start + _WINDOW]
            window_end = window_start + len(window)
            self._check_ids(window, window_start, vocabulary)
            row_ends = np.arange(window_start // width + 1, window_end // width + 1) * width
            fixed_bounds = np.append(document_start, row_ends)
            bounds = np.union1d(fixed_bounds, boundary.cuts(window) + window_start)
            fields = DocumentBounds(bounds=bounds)
            if listed_starts is not None:
                # A cut between two windows belongs to the one that has its boundary token.
                first, last = np.searchsorted(
                    listed_starts, [window_start, window_end], "left" if boundary.begins else "right"
                )
                listed_bounds = np.union1d(fixed_bounds, listed_starts[first:last])
                fields.is_cut_by_list = not np.array_equal(bounds, listed_bounds)
                fields["bounds"] = bounds = listed_bounds
            yield parsed_block(window.nbytes, (first_document, fields))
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
        if sidecar.exists():
            yield from read_sidecar(sidecar)
