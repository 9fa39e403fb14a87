"""One data file, and the reader that its name calls for."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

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
    plain = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return FORMATS.get(plain.suffix.lower())


def codec_for(encoding: str) -> str:
    return "utf-8-sig" if encoding == "utf-8" else encoding


class _NamedText(io.TextIOWrapper):
    name = ""


@dataclass(frozen=True)
class DataFile:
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
        return None if self.compression or self.format == "parquet" else self.path.stat().st_size

    def blocks(self) -> Iterator[Block]:
        try:
            if self.format in ("parquet", "arrow"):
                yield from (read_parquet if self.format == "parquet" else read_arrow)(self.path)
                return
            stream = pa.input_stream(str(self.path), compression=self.compression)
            with _NamedText(stream, codec_for(self.options.encoding), "surrogateescape") as file:
                file.name = self.name
                if self.format in ("csv", "tsv"):
                    yield from read_table(file, self.options, "," if self.format == "csv" else "\t")
                else:
                    yield from (read_text if self.format == "text" else read_json)(file, self.options)
        except UnicodeError:
            raise PadlessError(f"{self.name}: {wrong_encoding(self.options.encoding)}") from None
        except (OSError, pa.ArrowException) as error:
            raise PadlessError(
                f"Cannot read {self.name} as {self.compression or self.format}: {error}. Check that the file is "
                "whole, and that its extension or `format` is right."
            ) from error
