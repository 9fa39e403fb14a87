"""Reads JSON Lines and JSON arrays, and keeps each value as it was written."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import TextIO

from padless.config.options import ReadOptions
from padless.data.sources import rows
from padless.data.sources.lines import read_lines
from padless.data.sources.rows import Block, Fields, Row
from padless.util.errors import BadRow, PadlessError
from padless.util.json_value import JsonValue

_NOT_SPACE = re.compile(r"\S")
_ARRAY_START = re.compile(r"\s*\[")
_ARRAY_OF_OBJECTS_START = re.compile(r"\s*\[\s*[{\]]")
_NEAR_THE_END = 16  # A syntax error this close to the end of the buffer may only mean that the rest is unread.


class _WrittenFloat(float):
    """A number that prints as it stood in the file, so that a template gets 1.50 and not 1.5."""

    text: str

    def __str__(self) -> str:
        return self.text


def _written_float(text: str) -> float:
    number = _WrittenFloat(text)
    number.text = text
    return number


def _object_with_unique_keys(pairs: list[tuple[str, JsonValue]]) -> Fields:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise BadRow(f"The key `{key}` appears twice in one object. Keep one.")
            seen.add(key)
    return fields


_DECODER = json.JSONDecoder(parse_float=_written_float, object_pairs_hook=_object_with_unique_keys)


def parse_json(text: str, what: str, remedy: str) -> JsonValue:
    """Parse JSON that a user wrote, or raise `BadRow` with a message that begins with `what` and ends in `remedy`."""
    try:
        value = _DECODER.decode(text)
    except BadRow:
        raise
    except RecursionError:
        raise BadRow(rows.TOO_DEEP) from None
    except ValueError as error:
        cause = f"{error.msg}, at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise BadRow(f"{what} is not valid JSON ({cause}). {remedy}") from None
    may_be_too_deep = text.count("[") + text.count("{") > rows.MAX_NESTING  # This is far quicker than the search.
    if may_be_too_deep and isinstance(value, dict | list):
        rows.check_limits(value, skips_token_ids=False)
    return value


def parse_json_row(text: str, options: ReadOptions) -> Fields:
    """Parse the text of one row, which must be a JSON object."""
    rows.check_decoded(text, options.encoding)
    value = parse_json(text.lstrip("\ufeff"), "The row", "Write one whole object on each line, or one array of them.")
    if not isinstance(value, dict):
        raise BadRow(f'The row is {json.dumps(value)[:40]}, not an object. Write it as {{"field": value}}.')
    return value


def read_json(file: TextIO, options: ReadOptions) -> Iterator[Block]:
    """Read JSON Lines or a JSON array, whatever the extension, since many tools write JSON Lines into `.json`."""
    head = file.read(rows.BLOCK_SIZE)
    is_named_jsonl = file.name.lower().endswith(".jsonl")
    array_start = _ARRAY_OF_OBJECTS_START if is_named_jsonl else _ARRAY_START
    if not array_start.match(head):
        yield from read_lines(file, options, parse_json_row, head)
        return
    elements: list[tuple[int, str]] = []
    size = 0
    for row, text in enumerate(_ArrayReader(file, head, options.encoding), 1):
        elements.append((row, text))
        size += len(text)
        if size >= rows.BLOCK_SIZE:
            yield Block(size, partial(_parse_elements, elements, options))
            elements, size = [], 0
    yield Block(size, partial(_parse_elements, elements, options))


def _parse_elements(elements: list[tuple[int, str]], options: ReadOptions) -> list[Row]:
    return [(row, rows.attempt(parse_json_row, text, options)) for row, text in elements]


class _ArrayReader:
    """Gives the text of each element of a JSON array that may be larger than memory."""

    def __init__(self, file: TextIO, head: str, encoding: str) -> None:
        self._file = file
        self._encoding = encoding
        self._buffer = head
        self._position = head.index("[") + 1
        self._row = 1

    def __iter__(self) -> Iterator[str]:
        while self._peek() != "]":
            yield self._next_element()
            if self._peek() == ",":
                self._position += 1
                self._row += 1
            elif self._peek() != "]":
                raise self._error("After this row, `,` or `]` is missing, so the JSON array is broken or cut short.")
        self._position += 1
        if self._peek():
            raise self._error("Text follows the end of the JSON array. Write one array, or one object on each line.")

    def _peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end of the file."""
        while True:
            if match := _NOT_SPACE.search(self._buffer, self._position):
                self._position = match.start()
                return match[0]
            self._position = len(self._buffer)
            if not self._read_more():
                return ""

    def _read_more(self) -> bool:
        """Drop the used part of the buffer, at least double the rest, and return whether the file had more."""
        unused = self._buffer[self._position :]
        more = self._file.read(max(rows.BLOCK_SIZE, len(unused)))
        self._buffer = unused + more
        self._position = 0
        return bool(more)

    def _next_element(self) -> str:
        scanner = json.JSONDecoder(parse_int=str)
        while True:
            start = self._position
            try:
                _, self._position = scanner.raw_decode(self._buffer, start)
                return self._buffer[start : self._position]
            except RecursionError:
                raise self._error(rows.TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_cut_short = error.pos > len(self._buffer) - _NEAR_THE_END or error.msg.startswith("Unterminated")
                if is_cut_short and len(self._buffer) - start > rows.MAX_ROW_CHARACTERS:
                    raise self._error(rows.TOO_LARGE) from None
                if is_cut_short and self._read_more():
                    continue
                raise self._error(f"The row is not valid JSON ({error.msg}). Repair the array.") from None

    def _error(self, cause: str) -> PadlessError:
        if "\0" in self._buffer:
            cause = rows.wrong_encoding(self._encoding)
        return PadlessError(f"{self._file.name}, row {self._row}: {cause}")
