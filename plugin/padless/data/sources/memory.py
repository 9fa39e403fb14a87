"""Rows that the user's program holds: a list of dicts, or a data set of the `datasets` library."""

import functools
from collections.abc import Iterator, Mapping, Sequence

from padless.data.sources.arrow import LoadedDataset
from padless.data.sources.rows import (
    MAX_NESTING,
    TOO_DEEP,
    Block,
    Fields,
    Input,
    Row,
    attempt,
    within_limits,
)
from padless.util.disk import digest
from padless.util.errors import BadRow, PadlessError
from padless.util.json_value import JsonValue

NAME = "rows"  # What stands for the file in messages and reports.
_ROWS_PER_BLOCK = 256


class MemoryRows:
    """An `Input` of dicts. Each is copied as it is read, so that nothing changes the user's."""

    name = NAME
    paths = ()
    size = None

    def __init__(self, rows: Sequence[object]) -> None:
        self._rows = rows

    @functools.cached_property
    def identity(self) -> str:
        return digest([digest(list(block.rows())) for block in self.blocks()])

    def blocks(self) -> Iterator[Block]:
        for first in range(0, len(self._rows), _ROWS_PER_BLOCK):
            yield Block(0, functools.partial(self._read, first))

    def _read(self, first: int) -> Iterator[Row]:
        for index in range(first, min(first + _ROWS_PER_BLOCK, len(self._rows))):
            yield index + 1, attempt(_as_fields, self._rows[index])


def input_in_memory(rows: object) -> Input:
    """Return the input for what the key `rows` holds."""
    if hasattr(rows, "_fingerprint") and isinstance(getattr(rows, "format", None), dict):
        # A transform is applied only to rows that are asked for one by one.
        return MemoryRows(rows) if rows.format["type"] == "custom" else LoadedDataset(NAME, rows)  # type: ignore[attr-defined,arg-type]
    if not isinstance(rows, list | tuple):
        raise PadlessError(
            f"`rows` takes a list of dicts, or one `datasets.Dataset`, not {type(rows).__name__}. Of a `DatasetDict`, "
            "give one split. Of a data frame, give `to_dict('records')`."
        )
    return MemoryRows(rows)


def _as_fields(row: object) -> Fields:
    if not isinstance(row, Mapping):
        raise BadRow(f"The row is a {type(row).__name__}, not a dict of fields.")
    return within_limits(_as_json(row, 0))


def _as_json(value: object, depth: int) -> JsonValue:
    """Copy a value, with tensors, arrays and tuples as the lists that a file would have."""
    if depth > MAX_NESTING:
        raise BadRow(TOO_DEEP)
    if isinstance(value, Mapping):
        return {key: _as_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) in (int, float, str) else _as_json(item, depth + 1) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
