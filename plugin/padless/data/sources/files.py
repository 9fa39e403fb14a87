"""Opens a data file with the reader for its format. A new format is added to `FORMATS` and to `DataFile`."""

import bz2
import io
import lzma
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple, TextIO

import pyarrow as pa

from padless.config.options import ReadOptions
from padless.data.sources.arrow import read_arrow, read_parquet
from padless.data.sources.json_rows import read_json
from padless.data.sources.lines import read_text
from padless.data.sources.rows import Block, wrong_encoding
from padless.data.sources.tables import read_table
from padless.util.errors import PadlessError

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}


class Format(NamedTuple):
    """How the files of one format are recognised and read. It has one of the two readers."""

    extensions: tuple[str, ...]
    read_text: Callable[[TextIO, ReadOptions], Iterator[Block]] | None = None  # Gets a decoded, decompressed stream.
    read_binary: Callable[[Path], Iterator[Block]] | None = None
    is_compressed_within: bool = False  # If so, the file's size says little of its rows'.


READERS = {
    "jsonl": Format((".jsonl", ".ndjson"), read_json),
    "json": Format((".json",), read_json),
    "csv": Format((".csv",), partial(read_table, usual_delimiter=",")),
    "tsv": Format((".tsv",), partial(read_table, usual_delimiter="\t")),
    "text": Format((".txt", ".text", ".md"), read_text),
    "parquet": Format((".parquet",), read_binary=read_parquet, is_compressed_within=True),
    "arrow": Format((".arrow", ".feather"), read_binary=read_arrow),
}
# By extension. Arrays of tokens have no rows, and are read by `TokenArray`.
FORMATS = {extension: name for name, format in READERS.items() for extension in format.extensions} | {".npy": "tokens"}


def format_of(path: Path) -> str | None:
    """Return the format that a file's extension names, such as "jsonl" for `a.jsonl.gz`, or None."""
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return FORMATS.get(path.suffix.lower())


def codec_for(encoding: str) -> str:
    """Return the codec that reads an encoding and leaves out its byte order mark."""
    return "utf-8-sig" if encoding == "utf-8" else encoding


class _NamedText(io.TextIOWrapper):
    """A text stream whose `name`, which errors show, can be set."""

    name = ""


@dataclass(frozen=True)
class DataFile:
    """An `Input` that is one file of rows. `name` is its path or address, and `path` is where it lies on disk."""

    name: str
    path: Path
    format: str
    options: ReadOptions

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(self.path.suffix.lower())

    @property
    def identity(self) -> tuple[str, str | None]:
        return self.format, self.compression

    @property
    def paths(self) -> list[Path]:
        return [self.path]

    @property
    def size(self) -> int | None:
        if self.compression or READERS[self.format].is_compressed_within:
            return None
        return self.path.stat().st_size

    def blocks(self) -> Iterator[Block]:
        reader = READERS[self.format]
        if reader.read_binary and self.compression:
            raise PadlessError(
                f"{self.name} is {self.format}, which is not read through {self.compression}. Unpack it."
            )
        try:
            if reader.read_binary:
                yield from reader.read_binary(self.path)
            elif reader.read_text:
                self._check_not_empty()
                with _NamedText(self._open(), codec_for(self.options.encoding), "surrogateescape") as file:
                    file.name = self.name
                    yield from reader.read_text(file, self.options)
        except UnicodeError:
            raise PadlessError(f"{self.name}: {wrong_encoding(self.options.encoding)}") from None
        except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
            raise PadlessError(
                f"Cannot read {self.name} as {self.compression or self.format}: {error}. Check that the file is "
                "whole, and that its extension or `format` is right."
            ) from error

    def _open(self) -> IO[bytes]:
        if self.compression == "bz2":
            return bz2.open(self.path)
        if self.compression == "xz":
            return lzma.open(self.path)
        return pa.input_stream(str(self.path), compression=self.compression)

    def _check_not_empty(self) -> None:
        """Refuse a compressed file that holds nothing, which is what a failed download or job leaves."""
        if not self.compression:
            return
        if self.path.stat().st_size:
            with self._open() as stream:
                if stream.read(1):
                    return
        raise PadlessError(f"{self.name} is empty, so it has no rows. Restore it, or leave it out of `path`.")
