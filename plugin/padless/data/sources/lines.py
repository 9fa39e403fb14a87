"""Plain text: a document a line, or a document a file."""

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
)
from padless.util.errors import BadRow

BLANK = " \t\n\r\f\v"

LineParser = Callable[[str, ReadOptions], Fields]


def parse_text(text: str, options: ReadOptions) -> Fields:
    check_decoded(text, options.encoding)
    return {options.text_field: text.lstrip("\ufeff")}


def read_text(file: TextIO, options: ReadOptions) -> Iterator[Block]:
    if not options.is_one_document:
        yield from read_lines(file, options, parse_text)
    else:
        text = file.read(MAX_ROW_CHARACTERS + 1)
        yield Block(len(text), partial(list, [(1, attempt(parse_text, text, options))]))


def read_lines(file: TextIO, options: ReadOptions, parse: LineParser, head: str = "") -> Iterator[Block]:
    """Blocks of whole lines. `head` is what has already been read of the file."""
    row = 1
    while text := head + file.read(BLOCK_SIZE):
        head = ""
        rest = file.readline(MAX_ROW_CHARACTERS + 1)
        is_endless = len(rest) > MAX_ROW_CHARACTERS
        text = text[: text.rfind("\n") + 1] if is_endless else text + rest
        yield Block(len(text), partial(_parse_lines, text, row, options, parse))
        row += text.count("\n")
        if is_endless:
            fault = BadRow(TOO_LARGE)
            if not options.skips_bad_rows:
                raise fault.at(file.name, row)
            yield Block(0, partial(list, [(row, fault)]))
            while rest and not rest.endswith("\n"):
                rest = file.readline(BLOCK_SIZE)
            row += 1


def _parse_lines(text: str, first_row: int, options: ReadOptions, parse: LineParser) -> list[Row]:
    # Not `splitlines`, which also breaks at U+2028 and others that editors and JSON keep within a line.
    lines = enumerate(text.split("\n"), first_row)
    return [(row, attempt(parse, line, options)) for row, line in lines if line.strip(BLANK)]
