"""Reads CSV and TSV files. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Iterator
from functools import partial
from typing import TextIO

from padless.config.options import ReadOptions
from padless.data.sources import rows
from padless.data.sources.rows import Block, Fields, Row
from padless.util.corrections import note_correction
from padless.util.errors import BadRow, PadlessError, counted, warn_once
from padless.util.json_value import JsonValue

_Record = tuple[int, list[str]]  # The line on which a record begins, and its cells.
_MAX_TITLE_LINES = 12


def plain_name(header: str) -> str:
    """Return a column's name in lower case, with an underscore for each run of spaces."""
    return "_".join(header.casefold().split())


class Cells(dict[str, JsonValue]):
    """A row whose columns can be looked up in any letter case and spacing."""

    def key_for(self, name: str) -> str:
        """Return the column that `name` stands for, or `name` itself if there is none."""
        if super().__contains__(name) or not isinstance(name, str):  # A user's function may pass any key.
            return name
        wanted = plain_name(name)
        for column in self:
            if plain_name(column) == wanted:
                return column
        return name

    def __contains__(self, name: object) -> bool:
        return super().__contains__(self.key_for(name) if isinstance(name, str) else name)

    def __getitem__(self, name: str) -> JsonValue:
        return super().__getitem__(self.key_for(name))

    def __setitem__(self, name: str, value: JsonValue) -> None:
        super().__setitem__(self.key_for(name), value)

    def get(self, name: str, default: JsonValue = None) -> JsonValue:
        return super().get(self.key_for(name), default)


class _CellsWithSpaces(list[str]):
    """A record in which a cell begins with a space of its own, after the one that follows each delimiter."""


def read_table(file: TextIO, options: ReadOptions, usual_delimiter: str) -> Iterator[Block]:
    """Read a table with a header. Unless the options or the file name its delimiter, it is guessed from the header."""
    csv.field_size_limit(max(csv.field_size_limit(), rows.MAX_ROW_CHARACTERS))
    lines: Iterator[str] = iter(partial(file.readline, rows.MAX_ROW_CHARACTERS + 1), "")
    header_line, skipped_lines, declared_delimiter = _skip_to_header(lines)
    if header_line is None:
        return
    try:
        rows.check_decoded(header_line, options.encoding)
    except BadRow as fault:
        raise PadlessError(f"{file.name}, row {skipped_lines + 1}: {fault}") from None
    given_delimiter = options.delimiter or declared_delimiter
    top = [header_line, *itertools.islice(lines, _MAX_TITLE_LINES)]
    title_lines = _count_title_lines(top, options, given_delimiter, usual_delimiter)
    header_line = top[title_lines]
    skipped_lines += title_lines
    lines = itertools.chain(top[title_lines + 1 :], lines)
    delimiter = given_delimiter or _guess_delimiter(header_line, usual_delimiter)

    head = [header_line, *itertools.islice(lines, 1)]
    is_spaced = _has_spaced_delimiters(head, delimiter, file.name)
    records = _records(itertools.chain(head, lines), delimiter, skipped_lines, file.name, is_spaced)
    header_row, header_cells = next(records, (0, []))
    header = _header(header_row, header_cells, file.name)
    block_records: list[_Record] = []
    size = 0
    for row, cells in records:
        block_records.append((row, cells))
        size += sum(map(len, cells))
        if size >= rows.BLOCK_SIZE:
            yield Block(size, partial(_parse_records, block_records, header, options.encoding))
            block_records, size = [], 0
    yield Block(size, partial(_parse_records, block_records, header, options.encoding))


def _skip_to_header(lines: Iterator[str]) -> tuple[str | None, int, str | None]:
    """Return the header's line if there is one, the number of lines above it, and any delimiter that they declare."""
    skipped_lines = 0
    delimiter = None
    for line in lines:
        if declaration := re.fullmatch(r"sep=(.)\n", line):  # This is Excel's way to name the delimiter.
            delimiter = delimiter or declaration[1]
        elif line.strip(" \t\n,;"):
            return line, skipped_lines, delimiter
        skipped_lines += 1
    return None, skipped_lines, delimiter


def _count_title_lines(top: list[str], options: ReadOptions, given_delimiter: str | None, usual_delimiter: str) -> int:
    """Return how many of a table's first lines stand above one that names the known columns, or 0 if none does."""
    known = set(map(plain_name, options.known_columns))

    def names_in(line: str) -> list[str]:
        cells = line.split(given_delimiter or _guess_delimiter(line, usual_delimiter))
        return [name for cell in cells if (name := plain_name(cell.strip().strip('"')))]

    first_names = names_in(top[0])
    known_in_first = len(known.intersection(first_names))
    may_first_be_header = known_in_first > 0 or options.may_read_any_column
    if may_first_be_header and len(first_names) > 1:
        return 0
    is_within_quotes = False
    for index, line in enumerate(top):
        names = [] if is_within_quotes else names_in(line)
        known_count = len(known.intersection(names))
        # Under a header of one column, a row may happen to be a column's name, but hardly two of them.
        if known_count >= (2 if may_first_be_header else 1):
            return index
        has_odd_quotes = line.count('"') % 2 == 1
        if has_odd_quotes and (is_within_quotes or re.search(r'(^|[,;\t|])"', line)):
            is_within_quotes = not is_within_quotes
    return 0


def _guess_delimiter(header_line: str, usual_delimiter: str) -> str:
    """Return the delimiter that is most common outside quotes. The usual one wins a tie."""
    unquoted = re.sub(r'"[^"]*"', "", header_line)
    return max([usual_delimiter, ",", ";", "\t", "|"], key=unquoted.count)


def _has_spaced_delimiters(head: list[str], delimiter: str, name: str) -> bool:
    """Return whether the header and the first row were typed as `a, b, c`, so that those spaces are not text."""
    header_cells = _cells_after_delimiters(head[0], delimiter)
    if not header_cells or not all(cell.startswith(" ") for cell in header_cells):
        return False
    row_cells = _cells_after_delimiters(head[1], delimiter) if len(head) > 1 else []
    if not all(cell.startswith((" ", '"')) for cell in row_cells):
        return False
    has_two_columns = len(header_cells) == 1
    has_space_before_quote = f'{delimiter} "' in head[-1]
    if has_two_columns and not has_space_before_quote:
        warn_once(f"In {name}, the space after each delimiter is kept, since a response may begin with one.")
        return False
    return True


def _cells_after_delimiters(line: str, delimiter: str) -> list[str]:
    """Return all of a line's cells but the first, with one quote in the place of each quoted text."""
    return re.sub(r'"[^"]*("|$)', '"', line).split(delimiter)[1:]


def _records(lines: Iterator[str], delimiter: str, skipped_lines: int, name: str, is_spaced: bool) -> Iterator[_Record]:
    """Yield the records that are not blank. One may span several lines."""
    row = skipped_lines + 1
    record_size = 0
    record_lines: list[str] = []
    has_single_spaces: bool | None = None  # Whether the header has, so that more spaces align no columns.

    def within_limit(line: str) -> str:
        nonlocal record_size
        record_size += len(line)
        if record_size > rows.MAX_ROW_CHARACTERS:
            raise PadlessError(f"{name}, row {row}: {rows.TOO_LARGE} Or close the quote that is left open.")
        record_lines.append(line)
        return line

    reader = csv.reader(map(within_limit, lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    try:
        for cells in reader:
            if is_spaced:
                text = "".join(record_lines)
                has_more_spaces = f"{delimiter}  " in text
                if has_single_spaces is None:
                    has_single_spaces = not has_more_spaces
                elif has_single_spaces and has_more_spaces:
                    cells = _with_leading_spaces(cells, text, delimiter)
            record_lines.clear()
            if any(cell.strip() for cell in cells):
                yield row, cells
            row = skipped_lines + reader.line_num + 1
            record_size = 0
    except csv.Error as error:
        cause = f"A quote is out of place or never closed ({error}). Quote the whole cell, and double those within."
        raise PadlessError(f"{name}, row {row}: {cause}") from None


def _with_leading_spaces(cells: list[str], text: str, delimiter: str) -> list[str]:
    """Give unquoted cells back all leading spaces but the delimiter's own. `csv` skips all of them or none."""
    mark = re.escape(delimiter)
    typed_cells = re.findall(rf'(?:^ *|{mark} ?)( *"[^"]*(?:""[^"]*)*"|[^{mark}\n]*)', text)
    if len(typed_cells) != len(cells):
        return cells
    restored = [
        typed if cell and typed.lstrip(" ") == cell else cell for typed, cell in zip(typed_cells, cells, strict=True)
    ]
    return cells if restored == cells else _CellsWithSpaces(restored)


def _header(row: int, cells: list[str], name: str) -> list[str]:
    """Return the names of the columns. A column without a name has ""."""
    header = [cell.strip().strip('"') for cell in cells]
    seen = set()
    for column in filter(None, header):
        if plain_name(column) in seen:
            raise PadlessError(f"{name}, row {row}: The header has two columns named `{column}`. Rename one.")
        seen.add(plain_name(column))
    return header


def _parse_records(records: list[_Record], header: list[str], encoding: str) -> list[Row]:
    return [(row, rows.attempt(_parse_record, cells, header, encoding)) for row, cells in records]


def _parse_record(cells: list[str], header: list[str], encoding: str) -> Fields:
    rows.check_decoded("".join(cells), encoding)
    if isinstance(cells, _CellsWithSpaces):
        note_correction("only one space after a delimiter is left out")
    columns = len(header)
    while columns and not header[columns - 1]:  # Delimiters at the end of the header make no columns.
        columns -= 1
    has_extra_cells = any(cell.strip() for cell in cells[columns:])
    if len(cells) < columns or has_extra_cells:
        raise BadRow(
            f"The row has {counted(len(cells), 'cell')}, but the header names {counted(columns, 'column')}. Put "
            "quotes around a cell that holds the delimiter or a line break. Check `delimiter`, "
            "and that no title stands above the header."
        )
    return Cells((name, cell) for name, cell in zip(header, cells, strict=False) if name)
