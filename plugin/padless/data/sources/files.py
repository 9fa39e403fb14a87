"""Opens a data file with the reader for its format. A new format is added to `FORMATS` and to `DataFile`."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from padless.config.options import ReadOptions
from padless.data.sources.arrow import read_arrow, read_parquet
from padless.data.sources.json_rows import read_json
from padless.data.sources.lines import read_text
from padless.data.sources.rows import Block, wrong_encoding
from padless.data.sources.tables import read_table
from padless.util.errors import PadlessError

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".npy": "tokens",
}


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
        if self.compression or self.format == "parquet":
            return None
        return self.path.stat().st_size

    def blocks(self) -> Iterator[Block]:
        try:
            if self.format == "parquet":
                yield from read_parquet(self.path)
            elif self.format == "arrow":
                yield from read_arrow(self.path)
            else:
                stream = pa.input_stream(str(self.path), compression=self.compression)
                with _NamedText(stream, codec_for(self.options.encoding), "surrogateescape") as file:
                    file.name = self.name
                    yield from self._text_blocks(file)
        except UnicodeError:
            raise PadlessError(f"{self.name}: {wrong_encoding(self.options.encoding)}") from None
        except (OSError, pa.ArrowException) as error:
            raise PadlessError(
                f"Cannot read {self.name} as {self.compression or self.format}: {error}. Check that the file is "
                "whole, and that its extension or `format` is right."
            ) from error

    def _text_blocks(self, file: TextIO) -> Iterator[Block]:
        if self.format == "csv":
            return read_table(file, self.options, usual_delimiter=",")
        if self.format == "tsv":
            return read_table(file, self.options, usual_delimiter="\t")
        if self.format == "text":
            return read_text(file, self.options)
        return read_json(file, self.options)
