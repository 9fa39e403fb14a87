"""Parquet, Arrow, and data sets that the `datasets` library loads."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from padless.sources.rows import Block, Row

_ROWS_A_BLOCK = 256
_CHAT_COLUMNS = ("messages", "conversations", "contents", "tools", "toolConfig", "system", "prompt", "completion")


def read_parquet(path: Path) -> Iterator[Block]:
    from pyarrow import parquet

    with parquet.ParquetFile(path, buffer_size=1 << 20) as file:
        yield from _blocks(file.iter_batches(_ROWS_A_BLOCK, use_threads=False))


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
        for first in range(0, batch.num_rows, _ROWS_A_BLOCK):
            part = batch.slice(first, _ROWS_A_BLOCK)
            yield Block(part.nbytes, partial(_number, part.to_pylist(), row))
            row += part.num_rows


def _number(records: list[dict[str, Any]], first_row: int) -> list[Row]:
    for record in records:
        record.update({name: _without_nulls(record[name]) for name in _CHAT_COLUMNS if name in record})
    return list(enumerate(records, first_row))


def _without_nulls(value: Any) -> Any:
    """A column has one schema, so each tool call comes back with null for the arguments of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
