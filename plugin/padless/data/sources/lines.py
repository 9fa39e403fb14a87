"""Reads files by lines, and plain text, in which each line or each file is a document."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TextIO

from padless.config.options import ReadOptions
from padless.data.sources.rows import (
    BLOCK_SIZE,
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    Block,
    Fields,
    Row,
    attempt,
    check_decoded,
    parsed_block,
)
from padless.util.errors import BadRow

BLANK = " \t\n\r\f\v"  # A line of only these characters is not a row.

LineParser = Callable[[str, ReadOptions], Fields]


def parse_text(text: str, options: ReadOptions) -> Fields:
    """Return the row for one document of plain text."""
    check_decoded(text, options.encoding)
    return {options.text_field: text.lstrip("\ufeff")}


def read_text(file: TextIO, options: ReadOptions) -> Iterator[Block]:
    """Read plain text as one document, or as a document on each line."""
    if options.is_one_document:
        text = file.read(MAX_ROW_CHARACTERS + 1)
        yield parsed_block(len(text), (1, attempt(parse_text, text, options)))
    else:
        yield from read_lines(file, options, parse_text)


def read_lines(file: TextIO, options: ReadOptions, parse: LineParser, head: str = "") -> Iterator[Block]:
    """Read blocks of whole lines, which `parse` turns into rows. `head` is what has already been read of the file."""
    row = 1
    while text := head + file.read(BLOCK_SIZE):
        head = ""
        rest_of_line = file.readline(MAX_ROW_CHARACTERS + 1)
        is_last_line_too_long = len(rest_of_line) > MAX_ROW_CHARACTERS
        if is_last_line_too_long:
            text = text[: text.rfind("\n") + 1]
        else:
            text += rest_of_line
        yield Block(len(text), partial(_parse_lines, text, row, options, parse))
        row += text.count("\n")
        if is_last_line_too_long:
            fault = BadRow(TOO_LARGE)
            if not options.skips_bad_rows:
                raise fault.at(file.name, row)
            yield parsed_block(0, (row, fault))
            while rest_of_line and not rest_of_line.endswith("\n"):
                rest_of_line = file.readline(BLOCK_SIZE)
            row += 1


def _parse_lines(text: str, first_row: int, options: ReadOptions, parse: LineParser) -> list[Row]:
    # Not `splitlines`, which also breaks at U+2028 and others that editors and JSON keep within a line.
    lines = enumerate(text.split("\n"), first_row)
    return [(row, attempt(parse, line, options)) for row, line in lines if line.strip(BLANK)]
