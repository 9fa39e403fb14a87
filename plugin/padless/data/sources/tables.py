"""CSV and TSV. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, TextIO

from padless.config.options import ReadOptions
from padless.data.sources import rows
from padless.data.sources.rows import Block, Fields, Row
from padless.util.errors import BadRow, PadlessError, counted, warn_once


def plain_name(header: str) -> str:
    return "_".join(header.casefold().split())


class Cells(dict[str, Any]):
    """A row whose columns answer to their names in any letter case and spacing."""

    def key_for(self, name: Any) -> Any:
        if super().__contains__(name) or not isinstance(name, str):
            return name
        return next((key for key in self if plain_name(key) == plain_name(name)), name)

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(self.key_for(name))

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(self.key_for(name))

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(self.key_for(name), value)

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(self.key_for(name), default)


def read_table(file: TextIO, options: ReadOptions, usual_delimiter: str) -> Iterator[Block]:
    csv.field_size_limit(max(csv.field_size_limit(), rows.MAX_ROW_CHARACTERS))
    lines = iter(partial(file.readline, rows.MAX_ROW_CHARACTERS + 1), "")
    delimiter, skipped = options.delimiter, 0
    for first in lines:
        if declared := re.fullmatch(r"sep=(.)\n", first):  # Excel's own way to name the delimiter.
            delimiter = delimiter or declared[1]
        elif first.strip(" \t\n,;"):
            break
        skipped += 1
    else:
        return
    try:
        rows.check_decoded(first, options.encoding)
    except BadRow as fault:
        raise PadlessError(f"{file.name}, row {skipped + 1}: {fault}") from None
    unquoted = re.sub(r'"[^"]*"', "", first)
    delimiter = delimiter or max(usual_delimiter + ",;\t|", key=unquoted.count)

    head = [first, *itertools.islice(lines, 1)]
    is_spaced = _has_spaced_delimiters(head, delimiter, file.name)
    records = _records(itertools.chain(head, lines), delimiter, skipped, file.name, is_spaced)
    header = _header(*next(records, (0, [])), file.name)
    waiting: list[tuple[int, list[str]]] = []
    size = 0
    for record in records:
        waiting.append(record)
        size += sum(map(len, record[1]))
        if size >= rows.BLOCK_SIZE:
            yield Block(size, partial(_parse_records, waiting, header, options.encoding))
            waiting, size = [], 0
    yield Block(size, partial(_parse_records, waiting, header, options.encoding))


def _has_spaced_delimiters(head: list[str], delimiter: str, name: str) -> bool:
    """Whether the header and the first row were typed as `a, b, c`, so that those spaces are not text."""
    header, *others = (re.sub(r'"[^"]*("|$)', '"', line).split(delimiter)[1:] for line in head)
    if not header or not all(cell.startswith(" ") for cell in header):
        return False
    if not all(cell.startswith((" ", '"')) for cells in others for cell in cells):
        return False
    if len(header) == 1 and f'{delimiter} "' not in head[-1]:
        warn_once(f"In {name}, the space after each delimiter is kept, since a response may begin with one.")
        return False
    return True


def _records(
    lines: Iterator[str], delimiter: str, skipped: int, name: str, is_spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record that is not blank, with the line on which it begins."""
    row, size = skipped + 1, 0

    def within_limit(line: str) -> str:
        nonlocal size
        if (size := size + len(line)) > rows.MAX_ROW_CHARACTERS:
            raise PadlessError(f"{name}, row {row}: {rows.TOO_LARGE} Or close the quote that is left open.")
        return line

    reader = csv.reader(map(within_limit, lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield row, cells
            row, size = skipped + reader.line_num + 1, 0
    except csv.Error as error:
        quotes = f"A quote is out of place or never closed ({error}). Quote the whole cell, and double those within."
        raise PadlessError(f"{name}, row {row}: {quotes}") from None


def _header(row: int, cells: list[str], name: str) -> list[str]:
    header = [cell.strip().strip('"') for cell in cells]
    seen = set()
    for column in filter(None, header):
        if plain_name(column) in seen:
            raise PadlessError(f"{name}, row {row}: The header has two columns named `{column}`. Rename one.")
        seen.add(plain_name(column))
    return header


def _parse_records(records: list[tuple[int, list[str]]], header: list[str], encoding: str) -> list[Row]:
    return [(row, rows.attempt(_parse_record, cells, header, encoding)) for row, cells in records]


def _parse_record(cells: list[str], header: list[str], encoding: str) -> Fields:
    rows.check_decoded("".join(cells), encoding)
    columns = max((place for place, name in enumerate(header, 1) if name), default=0)
    if len(cells) < columns or any(cell.strip() for cell in cells[columns:]):
        raise BadRow(
            f"The row has {counted(len(cells), 'cell')}, but the header names {counted(columns, 'column')}. Put "
            "quotes around a cell that holds the delimiter or a line break. Check `delimiter`, "
            "and that no title stands above the header."
        )
    return Cells((name, cell) for name, cell in zip(header, cells, strict=False) if name)
