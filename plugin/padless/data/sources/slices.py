"""Some of the rows of some files, chosen as `datasets` does: `train[:90%]`, `train[100:]`."""

import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from padless.data.sources.rows import Block, Input, Row
from padless.data.sources.token_arrays import TokenArray
from padless.util.disk import digest, digest_files, remembered
from padless.util.errors import PadlessError

_SPLIT = re.compile(r"([^\[\]+]+?)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")

Bounds = tuple[str | None, str | None]


@dataclass(frozen=True)
class Sliced:
    """Rows keep their numbers."""

    whole: Input
    first: int
    last: int

    @property
    def name(self) -> str:
        return self.whole.name

    @property
    def identity(self) -> Any:
        return [self.whole.identity, self.first, self.last]

    @property
    def paths(self) -> Sequence[Path]:
        return self.whole.paths

    @property
    def size(self) -> int | None:
        return self.whole.size

    def blocks(self) -> Iterator[Block]:
        return (Block(each.size, partial(_within, each, self.first, self.last)) for each in self.whole.blocks())


def _within(block: Block, first: int, last: int) -> Iterator[Row]:
    return (row for row in block.rows() if first <= row[0] <= last)


def parse_split(split: str) -> tuple[str, Bounds | None]:
    found = _SPLIT.fullmatch(re.sub(r"\s+(?=[^\[]*\])", "", split.strip()))
    if not found:
        raise PadlessError(
            f"`split: {split}` must be a name with at most one slice, such as train[:90%] or train[100:]."
        )
    return found[1], (found[2], found[3]) if found[2] or found[3] else None


def take_slice(inputs: list[Input], bounds: Bounds, split: str, cache: Path) -> list[Input]:
    """The rows are counted once, and the answer is kept."""
    if isinstance(inputs[0], TokenArray):
        raise PadlessError(f"`split: {split}` cannot slice the token array {inputs[0].name}. Name some of the files.")
    key = digest([bounds, [[each.identity, digest_files(each.paths, cache)] for each in inputs]])
    if not (runs := remembered(cache / "slices" / f"{key}.json", lambda: _runs(inputs, bounds))):
        raise PadlessError(f"`split: {split}` leaves no row of {inputs[0].name}. Widen the slice.")
    return [Sliced(inputs[file], first, last) for file, first, last in runs]


def _runs(inputs: list[Input], bounds: Bounds) -> list[tuple[int, int, int]]:
    """Each input that the slice reaches, with its first and last row in it."""
    numbers = [array("q", (row for block in each.blocks() for row, _ in block.rows())) for each in inputs]
    total = sum(map(len, numbers))

    def place(bound: str | None) -> int | None:
        return None if bound is None else round(int(bound[:-1]) * total / 100) if "%" in bound else int(bound)

    start, end, _ = slice(*map(place, bounds)).indices(total)
    runs = []
    for file, own in enumerate(numbers):
        if taken := range(len(own))[max(start, 0) : max(end, 0)]:
            runs.append((file, own[taken[0]], own[taken[-1]]))
        start, end = start - len(own), end - len(own)
    return runs
