"""JSON Lines and JSON arrays, with each value as it was written."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, TextIO

from padless.config.options import ReadOptions
from padless.data.sources import rows
from padless.data.sources.lines import read_lines
from padless.data.sources.rows import Block, Fields, Row
from padless.util.errors import BadRow, PadlessError

_SPACE = re.compile(r"\s*")


class _WrittenFloat(float):
    """A number that prints as it stood in the file, so that a template gets 1.50 and not 1.5."""

    text: str

    def __str__(self) -> str:
        return self.text


def _written_float(text: str) -> float:
    number = _WrittenFloat(text)
    number.text = text
    return number


def _object(pairs: list[tuple[str, Any]]) -> Fields:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise BadRow(f"The key `{key}` appears twice in one object. Keep one.")
            seen.add(key)
    return fields


_DECODER = json.JSONDecoder(parse_float=_written_float, object_pairs_hook=_object)


def parse_json(text: str, what: str, remedy: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except BadRow:
        raise
    except RecursionError:
        raise BadRow(rows.TOO_DEEP) from None
    except ValueError as error:
        cause = f"{error.msg}, at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise BadRow(f"{what} is not valid JSON ({cause}). {remedy}") from None
    if text.count("[") + text.count("{") > rows.MAX_NESTING and _depth(value) > rows.MAX_NESTING:
        raise BadRow(rows.TOO_DEEP)
    return value


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        level = [child for each in level for child in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth


def parse_json_row(text: str, options: ReadOptions) -> Fields:
    rows.check_decoded(text, options.encoding)
    value = parse_json(text.lstrip("\ufeff"), "The row", "Write one whole object on each line, or one array of them.")
    if not isinstance(value, dict):
        raise BadRow(f'The row is {json.dumps(value)[:40]}, not an object. Write it as {{"field": value}}.')
    return value


def read_json(file: TextIO, options: ReadOptions) -> Iterator[Block]:
    """Either layout under either extension, since many tools write JSON Lines into `.json`."""
    head = file.read(rows.BLOCK_SIZE)
    if not re.match(r"\s*\[" + (r"\s*[{\]]" if file.name.lower().endswith(".jsonl") else ""), head):
        yield from read_lines(file, options, parse_json_row, head)
        return
    elements: list[tuple[int, str]] = []
    size = 0
    for row, text in enumerate(_Array(file, head, options.encoding), 1):
        elements.append((row, text))
        size += len(text)
        if size >= rows.BLOCK_SIZE:
            yield Block(size, partial(_parse_elements, elements, options))
            elements, size = [], 0
    yield Block(size, partial(_parse_elements, elements, options))


def _parse_elements(elements: list[tuple[int, str]], options: ReadOptions) -> list[Row]:
    return [(row, rows.attempt(parse_json_row, text, options)) for row, text in elements]


class _Array:
    """The text of each element of an array that may be larger than memory."""

    def __init__(self, file: TextIO, head: str, encoding: str) -> None:
        self._file, self._text, self._encoding = file, head, encoding
        self._at, self._row = head.index("[") + 1, 1

    def __iter__(self) -> Iterator[str]:
        while self._peek() != "]":
            yield self._element()
            if self._peek() == ",":
                self._at += 1
                self._row += 1
            elif self._peek() != "]":
                raise self._broken("After this row, `,` or `]` is missing, so the JSON array is broken or cut short.")
        self._at += 1
        if self._peek():
            raise self._broken("Text follows the end of the JSON array. Write one array, or one object on each line.")

    def _peek(self) -> str:
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _read_more(self) -> bool:
        more = self._file.read(max(rows.BLOCK_SIZE, len(self._text) - self._at))
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _element(self) -> str:
        scanner = json.JSONDecoder(parse_int=str)
        while True:
            try:
                start, self._at = self._at, scanner.raw_decode(self._text, self._at)[1]
                return self._text[start : self._at]
            except RecursionError:
                raise self._broken(rows.TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if is_cut and len(self._text) - self._at > rows.MAX_ROW_CHARACTERS:
                    raise self._broken(rows.TOO_LARGE) from None
                if not (is_cut and self._read_more()):
                    raise self._broken(f"The row is not valid JSON ({error.msg}). Repair the array.") from None

    def _broken(self, cause: str) -> PadlessError:
        if "\0" in self._text:
            cause = rows.wrong_encoding(self._encoding)
        return PadlessError(f"{self._file.name}, row {self._row}: {cause}")
