"""Parquet, Arrow, and data sets that the `datasets` library loads."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from padless.data.sources.rows import MAX_ROW_BYTES, TOO_LARGE, Block, Fields, Row, attempt, within_limits
from padless.util.errors import BadRow

_ROWS_A_BLOCK, _BLOCK_BYTES = 256, 1 << 24
_CHAT_COLUMNS = ("messages", "conversations", "contents", "tools", "toolConfig", "system", "prompt", "completion")


def read_parquet(path: Path) -> Iterator[Block]:
    from pyarrow import parquet

    with parquet.ParquetFile(path, buffer_size=1 << 20, page_checksum_verification=True) as file:
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        row, widest = 1, 1
        for group in groups:
            width = group.total_byte_size // max(group.num_rows, 1)
            if width > MAX_ROW_BYTES:  # Known before it is unpacked.
                raise BadRow(TOO_LARGE).at(str(path), row, is_rare=False)
            row, widest = row + group.num_rows, max(widest, width)
        yield from _blocks(file.iter_batches(max(1, min(_ROWS_A_BLOCK, _BLOCK_BYTES // widest)), use_threads=False))


def read_arrow(path: Path) -> Iterator[Block]:
    with pa.memory_map(str(path)) as file:
        if file.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            yield from _blocks(map(reader.get_batch, range(reader.num_record_batches)))
        else:
            file.seek(0)
            yield from _blocks(pa.ipc.open_stream(file))


@dataclass(frozen=True)
class LoadedDataset:
    name: str
    dataset: Any
    paths = ()
    size = None

    @property
    def identity(self) -> str:
        return self.dataset._fingerprint

    def blocks(self) -> Iterator[Block]:
        return _blocks(self.dataset.with_format("arrow").iter(_ROWS_A_BLOCK))


def _blocks(batches: Iterable[Any]) -> Iterator[Block]:
    row = 1
    for batch in batches:
        for part in _parts(batch):
            if part.nbytes > MAX_ROW_BYTES:
                yield Block(part.nbytes, partial(list, [(row, BadRow(TOO_LARGE))]))
            else:
                yield Block(part.nbytes, partial(_number, part.to_pylist(), row))
            row += part.num_rows


def _parts(batch: Any) -> Iterator[Any]:
    """Of a few megabytes, or else of one row."""
    for first in range(0, batch.num_rows, _ROWS_A_BLOCK):
        part = batch.slice(first, _ROWS_A_BLOCK)
        if part.nbytes > _BLOCK_BYTES:
            yield from (part.slice(row, 1) for row in range(part.num_rows))
        else:
            yield part


def _number(records: list[dict[str, Any]], first_row: int) -> list[Row]:
    return [(row, attempt(_fields, record)) for row, record in enumerate(records, first_row)]


def _fields(record: Fields) -> Fields:
    within_limits(record)
    return {**record, **{name: _without_nulls(record[name]) for name in _CHAT_COLUMNS if name in record}}


def _without_nulls(value: Any) -> Any:
    """A column has one schema, so each tool call comes back with null for the arguments of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
