"""The fields of a row that `columns` carries to the objective: for the row, for each sequence, or for each target."""

import contextlib
import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from padless.data.sources.json_rows import parse_json
from padless.data.sources.rows import Fields
from padless.data.sources.tables import Cells
from padless.util.errors import BadRow, counted
from padless.util.json_value import JsonValue
from padless.util.templates import field_of


class SequenceColumns(NamedTuple):
    """The columns of one sequence. Stores hold an example's as JSON, in a list of these pairs."""

    values: dict[str, JsonValue]
    token_values: dict[str, list[float]]  # Each has a number for each of the sequence's targets.


def as_bytes(columns: Sequence[SequenceColumns]) -> bytes:
    """Return the columns of an example's sequences as a store holds them."""
    return json.dumps(columns, separators=(",", ":")).encode()


def from_bytes(content: bytes) -> tuple[SequenceColumns, ...]:
    """Undo `as_bytes`."""
    return tuple(SequenceColumns(*pair) for pair in json.loads(content))


def read_columns(fields: Fields, names: Sequence[str]) -> dict[str, JsonValue]:
    """Return these fields of a row as plain JSON values, or raise `BadRow`."""
    values = {}
    for name in names:
        value = field_of(fields, name)
        if isinstance(fields, Cells) and isinstance(value, str):
            value = _parse_cell(value)
        values[name] = _plain(value, name)
    return values


def _parse_cell(text: str) -> JsonValue:
    """A table has only text, in which a number, a truth value or a list is written as in JSON. A blank is null."""
    word = text.strip()
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    with contextlib.suppress(BadRow):
        return parse_json(word or "null", "", "")
    return text


def _plain(value: JsonValue, name: str) -> JsonValue:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if _is_numbers(value) and not any(map(math.isnan, value)):  # There may be one for every token.
        return value
    if isinstance(value, list):
        return [_plain(item, name) for item in value]
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise BadRow(f"The field `{name}`, which `columns` names, is empty or not a number. Give it a value.")
    if isinstance(value, dict):
        return json.loads(json.dumps(value, default=str))
    if isinstance(value, float):  # A subclass would not count as a number.
        return float(value)
    return value if isinstance(value, str | int) else str(value)


def share_out(values: dict[str, JsonValue], trained: Sequence[np.ndarray]) -> list[SequenceColumns]:
    """Give each of a row's sequences its columns, or raise `BadRow`.

    Args:
        values: The row's fields, by name.
        trained: For each sequence, before any truncation, a flag for each token that says whether it is a target.
    """
    columns = [SequenceColumns({}, {}) for _ in trained]
    for name, value in values.items():
        items = value if isinstance(value, list) else [value] * len(trained)
        if len(trained) == 1 and _is_numbers(value):  # A row of one sequence needs no list around its tokens' values.
            if len(value) == 1:
                columns[0].values[name] = value[0]
            if len(value) != 1 or trained[0].sum() == 1:
                columns[0].token_values[name] = _at_targets(name, value, trained[0], "the row")
            continue
        if len(items) != len(trained):
            raise BadRow(
                f"The field `{name}` is a list of {len(items)}, and the row has {counted(len(trained), 'completion')}. "
                "Give a value for each, or a single one for all."
            )
        for number, (item, own, is_trained) in enumerate(zip(items, columns, trained, strict=True), 1):
            if _is_numbers(item):
                own.token_values[name] = _at_targets(name, item, is_trained, f"completion {number}")
            else:
                own.values[name] = item
    return columns


def _is_numbers(value: JsonValue) -> bool:
    return isinstance(value, list) and bool(value) and set(map(type, value)) <= {int, float, bool}


def _at_targets(name: str, numbers: list[float], is_trained: np.ndarray, owner: str) -> list[float]:
    """Take a value for each target, or for each token of the whole sequence."""
    targets = np.flatnonzero(is_trained).tolist()
    if len(numbers) == len(is_trained):
        return [numbers[index] for index in targets]
    if len(numbers) != len(targets):
        raise BadRow(
            f"The field `{name}` has {counted(len(numbers), 'value')} for {owner}, which has "
            f"{counted(len(targets), 'trained token')}, with any stop token that is added to text. Give completions as "
            "token ids, so that the two line up."
        )
    return numbers


def for_targets(columns: SequenceColumns, first: int, count: int) -> SequenceColumns:
    """Return the columns of a sequence that keeps only `count` of its targets, from the `first` on."""
    token_values = {name: numbers[first : first + count] for name, numbers in columns.token_values.items()}
    return SequenceColumns(columns.values, token_values)
