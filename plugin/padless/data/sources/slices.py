"""Takes a slice of the rows of some files, in the syntax of `datasets`: `train[:90%]`, `train[100:]`."""

import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from padless.data.sources.files import DataFile
from padless.data.sources.rows import Block, Input, Row
from padless.data.sources.token_arrays import TokenArray
from padless.util.disk import digest, digest_files, remembered
from padless.util.errors import PadlessError


class Bounds(NamedTuple):
    """The ends of a slice as the user wrote them, such as "90%" or "-500". None is an open end."""

    start: str | None
    stop: str | None


@dataclass(frozen=True)
class Sliced:
    """An `Input` that has the rows of `whole` from `first` to `last`, both included. Rows keep their numbers."""

    whole: Input
    first: int
    last: int

    @property
    def name(self) -> str:
        return self.whole.name

    @property
    def identity(self) -> object:
        return [self.whole.identity, self.first, self.last]

    @property
    def paths(self) -> Sequence[Path]:
        return self.whole.paths

    @property
    def size(self) -> int | None:
        return self.whole.size

    def blocks(self) -> Iterator[Block]:
        for block in self.whole.blocks():
            yield Block(block.size, partial(_rows_between, block, self.first, self.last))


def _rows_between(block: Block, first: int, last: int) -> Iterator[Row]:
    for row, fields in block.rows():
        if first <= row <= last:
            yield row, fields


def parse_split(split: str) -> tuple[str, Bounds | None]:
    """Return the name of a split, and its slice if it has one."""
    malformed = PadlessError(
        f"`split: {split}` must be a name with at most one slice, such as train[:90%] or train[100:]."
    )
    name, bracket, after_bracket = split.strip().partition("[")
    if not name or "]" in name or "+" in split:
        raise malformed
    if not bracket:
        return name, None
    if not after_bracket.endswith("]") or ":" not in after_bracket:
        raise malformed
    start, stop = "".join(after_bracket[:-1].split()).split(":", 1)
    if not start and not stop:
        return name, None
    bounds = Bounds(start or None, stop or None)
    try:
        _resolve(bounds, row_count=0)  # A mistake is reported before any file is downloaded or counted.
    except ValueError:
        raise malformed from None
    return name, bounds


def _resolve(bounds: Bounds, row_count: int) -> range:
    """Return the indices that a slice takes from this many rows."""
    start = 0 if bounds.start is None else _index_of(bounds.start, row_count)
    stop = row_count if bounds.stop is None else _index_of(bounds.stop, row_count)
    return range(start, stop)


def _index_of(bound: str, row_count: int) -> int:
    """Return the index that one end of a slice stands for.

    Each end is read alone, since `datasets` would take both ends of `[10:50%]` for percentages.
    """
    from datasets import ReadInstruction  # It is slow to import.

    # A slice may reach past the rows, but `datasets` refuses a percentage over 100.
    bound = re.sub(r"\d+(?=%)", lambda percent: str(min(int(percent[0]), 100)), bound)
    (instruction,) = ReadInstruction.from_spec(f"rows[{bound}:]").to_absolute({"rows": row_count})
    return instruction.from_


def take_slice(inputs: list[Input], bounds: Bounds, split: str, cache: Path) -> list[Input]:
    """Return the parts of the inputs that a slice takes. The rows are counted once, and the result is cached."""
    if isinstance(inputs[0], TokenArray):
        raise PadlessError(f"`split: {split}` cannot slice the token array {inputs[0].name}. Name some of the files.")
    contents = [[source.identity, digest_files(source.paths, cache)] for source in inputs]
    # The known columns decide which line of a table is its header.
    columns = [source.options.known_columns for source in inputs if isinstance(source, DataFile)]
    memo = cache / "slices" / f"{digest([bounds, contents, columns[:1]])}.json"
    runs = remembered(memo, lambda: _find_runs(inputs, bounds))
    if not runs:
        raise PadlessError(f"`split: {split}` leaves no row of {inputs[0].name}. Widen the slice.")
    return [Sliced(inputs[file], first, last) for file, first, last in runs]


def _find_runs(inputs: list[Input], bounds: Bounds) -> list[tuple[int, int, int]]:
    """Return the index of each input that the slice reaches, with the first and last row that it takes there."""
    rows_per_input = [_row_numbers(source) for source in inputs]
    wanted = _resolve(bounds, sum(map(len, rows_per_input)))
    runs = []
    rows_before = 0
    for file, row_numbers in enumerate(rows_per_input):
        start = max(wanted.start - rows_before, 0)
        stop = min(wanted.stop - rows_before, len(row_numbers))
        if start < stop:
            runs.append((file, row_numbers[start], row_numbers[stop - 1]))
        rows_before += len(row_numbers)
    return runs


def _row_numbers(source: Input) -> Sequence[int]:
    """Return the numbers of an input's rows, which have gaps where it has blank lines."""
    numbers = array("q")
    for block in source.blocks():
        numbers.extend(row for row, _ in block.rows())
    return numbers
