"""Reads Parquet files, Arrow files, and data sets that the `datasets` library loads."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
from pyarrow import parquet

from padless.data.sources.arrow_values import Converter, column_converters
from padless.data.sources.rows import MAX_ROW_BYTES, TOO_LARGE, Block, Fields, Row, attempt, parsed_block, within_limits
from padless.data.sources.unpacked_sizes import row_bytes_bound, unpacked_bytes
from padless.util.errors import BadRow

if TYPE_CHECKING:
    from datasets import Dataset

_ROWS_PER_BLOCK = 256
_BLOCK_BYTES = 1 << 24
_END_OF_STREAM = (b"\xff\xff\xff\xff\0\0\0\0", b"\0\0\0\0")  # The second is that of Arrow before 0.15.


def read_parquet(path: Path) -> Iterator[Block]:
    """Read a Parquet file, in batches that stay small however wide its rows are."""
    with parquet.ParquetFile(path, buffer_size=1 << 20, page_checksum_verification=True) as file:
        first_row = 1
        largest_row_bytes = 1
        for group_index in range(file.num_row_groups):
            group = file.metadata.row_group(group_index)
            mean_row_bytes = row_bytes_bound(file, path, group_index)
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
            _check_stream_is_whole(file)
            file.seek(0)
            yield from _blocks(pa.ipc.open_stream(file))


def _check_stream_is_whole(file: pa.MemoryMappedFile) -> None:
    """Raise unless the stream ends with the file, in its marker. Arrow takes a cut between two batches for the end."""
    file.seek(0)
    end = 0
    for _ in pa.ipc.MessageReader.open_stream(file):  # The file is mapped, so this does not read the batches' data.
        end = file.tell()
    rest = file.read_at(min(file.size() - end, 16), end)
    if rest in _END_OF_STREAM:
        return
    if rest.startswith(_END_OF_STREAM):
        raise pa.ArrowInvalid("more data follows the end of its stream, and would be lost")
    raise pa.ArrowInvalid("its stream has no end marker, so it was cut off or its writer was not closed")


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
        for part, size in _split_batch(batch):
            if size > MAX_ROW_BYTES:
                yield parsed_block(size, (first_row, BadRow(TOO_LARGE)))
            else:
                yield Block(size, partial(_parse_records, part.to_pylist(), part.schema, first_row))
            first_row += part.num_rows


def _split_batch(batch: pa.RecordBatch | pa.Table) -> Iterator[tuple[pa.RecordBatch | pa.Table, int]]:
    """Cut a batch into parts that have at most a few megabytes unpacked, or else one row. Yield each with its size."""
    for start in range(0, batch.num_rows, _ROWS_PER_BLOCK):
        part = batch.slice(start, _ROWS_PER_BLOCK)
        size = unpacked_bytes(part)
        if size <= _BLOCK_BYTES:
            yield part, size
        else:
            for row in (part.slice(index, 1) for index in range(part.num_rows)):
                yield row, unpacked_bytes(row)


def _parse_records(records: list[Fields], schema: pa.Schema, first_row: int) -> Iterator[Row]:
    converters = column_converters(schema)
    for row, record in enumerate(records, first_row):
        yield row, attempt(_parse_record, record, converters)


def _parse_record(record: Fields, converters: dict[str, Converter]) -> Fields:
    fields = dict(within_limits(record))
    for column, convert in converters.items():
        fields[column] = convert(fields[column])
    return fields
