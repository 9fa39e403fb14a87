"""Reads Parquet files, Arrow files, and data sets that the `datasets` library loads."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from padless.data.sources.rows import MAX_ROW_BYTES, TOO_LARGE, Block, Fields, Row, attempt, parsed_block, within_limits
from padless.util.errors import BadRow
from padless.util.json_value import JsonValue

if TYPE_CHECKING:
    from datasets import Dataset

_ROWS_PER_BLOCK = 256
_BLOCK_BYTES = 1 << 24
_CHAT_COLUMNS = ("messages", "conversations", "contents", "tools", "toolConfig", "system", "prompt", "completion")


def read_parquet(path: Path) -> Iterator[Block]:
    """Read a Parquet file, in batches that stay small however wide its rows are."""
    from pyarrow import parquet

    with parquet.ParquetFile(path, buffer_size=1 << 20, page_checksum_verification=True) as file:
        first_row = 1
        largest_row_bytes = 1
        for group_index in range(file.num_row_groups):
            group = file.metadata.row_group(group_index)
            mean_row_bytes = group.total_byte_size // max(group.num_rows, 1)
            if mean_row_bytes > MAX_ROW_BYTES:  # This is known before the group is unpacked.
                raise BadRow(TOO_LARGE).at(str(path), first_row, is_rare=False)
            first_row += group.num_rows
            largest_row_bytes = max(largest_row_bytes, mean_row_bytes)
        batch_size = max(1, min(_ROWS_PER_BLOCK, _BLOCK_BYTES // largest_row_bytes))
        yield from _blocks(file.iter_batches(batch_size, use_threads=False))


def read_arrow(path: Path) -> Iterator[Block]:
    """Read a file in either of Arrow's formats: the file format, or the streaming format."""
    with pa.memory_map(str(path)) as file:
        if file.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            yield from _blocks(map(reader.get_batch, range(reader.num_record_batches)))
        else:
            file.seek(0)
            yield from _blocks(pa.ipc.open_stream(file))


@dataclass(frozen=True)
class LoadedDataset:
    """An `Input` that `datasets.load_dataset` has loaded."""

    name: str
    dataset: "Dataset"
    paths = ()
    size = None

    @property
    def identity(self) -> str:
        return self.dataset._fingerprint

    def blocks(self) -> Iterator[Block]:
        return _blocks(self.dataset.with_format("arrow").iter(_ROWS_PER_BLOCK))


def _blocks(batches: Iterable[pa.RecordBatch | pa.Table]) -> Iterator[Block]:
    first_row = 1
    for batch in batches:
        for part in _split_batch(batch):
            if part.nbytes > MAX_ROW_BYTES:
                yield parsed_block(part.nbytes, (first_row, BadRow(TOO_LARGE)))
            else:
                yield Block(part.nbytes, partial(_parse_records, part.to_pylist(), first_row))
            first_row += part.num_rows


def _split_batch(batch: pa.RecordBatch | pa.Table) -> Iterator[pa.RecordBatch | pa.Table]:
    """Cut a batch into parts that have at most a few megabytes, or else one row."""
    for start in range(0, batch.num_rows, _ROWS_PER_BLOCK):
        part = batch.slice(start, _ROWS_PER_BLOCK)
        if part.nbytes <= _BLOCK_BYTES:
            yield part
        else:
            for row in range(part.num_rows):
                yield part.slice(row, 1)


def _parse_records(records: list[Fields], first_row: int) -> list[Row]:
    return [(row, attempt(_parse_record, record)) for row, record in enumerate(records, first_row)]


def _parse_record(record: Fields) -> Fields:
    fields = dict(within_limits(record))
    for column in _CHAT_COLUMNS:
        if column in fields:
            fields[column] = _without_nulls(fields[column])
    return fields


def _without_nulls(value: JsonValue) -> JsonValue:
    """Remove the keys whose value is null, at any depth.

    A column has one schema, so each tool call comes back with null for the arguments of all the others.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
