"""An index on disk of where the lines of files begin, for reading any row at once."""

import bisect
import codecs
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from tqdm import tqdm

from padless.data.sources.files import DataFile
from padless.data.sources.json_rows import parse_json_row
from padless.data.sources.lines import BLANK, parse_text
from padless.data.sources.rows import MAX_ROW_BYTES, TOO_LARGE, Fields, Input, Row, attempt
from padless.data.sources.slices import Sliced
from padless.util.checked import CheckedArray, make_once, sums_of
from padless.util.disk import check_unchanged, digest_files, stamp
from padless.util.errors import BadRow, PadlessError
from padless.util.memory_maps import map_array
from padless.util.permissions import readable_or_own, readers_of, restrict
from padless.util.ranges import bounds_of, find_in_runs

_VERSION = 1
_LINE = np.dtype([("start", "<i8"), ("end", "<i8"), ("row", "<i8")])
_BLOCK = 1 << 22
_OPEN_INDEXES = 1024  # Each has up to two memory maps, of which a process may have only so many.
_IS_BLANK = np.isin(np.arange(256), list(BLANK.encode()))
_LF, _CR = 10, 13


class LineIndex:
    """The `RowReader` of some files of lines."""

    def __init__(self, inputs: Sequence[Input], cache: Path) -> None:
        self.inputs = list(inputs)
        self._files = [_indexable(given.whole if isinstance(given, Sliced) else given) for given in inputs]
        self._stamps = [stamp(file.path.stat()) for file in self._files]
        digests = [digest_files(file.paths, cache) for file in self._files]
        slices = [[given.first, given.last] for given in inputs if isinstance(given, Sliced)]
        self.content: list[object] = [*digests, *slices]
        self._indexes = [
            _make_index(file, content, before, cache)
            for file, content, before in zip(self._files, digests, self._stamps, strict=True)
        ]
        self._lines = functools.lru_cache(_OPEN_INDEXES)(self._open_index)
        self._taken = [self._lines_taken(file, given) for file, given in enumerate(inputs)]
        self._bounds = bounds_of([len(lines) for lines in self._taken])
        if not len(self):
            raise PadlessError(f"{self.inputs[0].name} has no rows.")

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def shard_content(self) -> dict[str, str]:
        return {}  # `content` covers every byte.

    def locate(self, file: int, first_row: int, last_row: int) -> range:
        wanted, taken = self._lines_between(file, first_row, last_row), self._taken[file]
        shift = int(self._bounds[file]) - taken.start
        return range(max(wanted.start, taken.start) + shift, min(wanted.stop, taken.stop) + shift)

    def files_and_rows(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        files, offsets = find_in_runs(self._bounds, indices)
        rows = np.empty_like(offsets)
        for file in np.unique(files).tolist():
            rows[files == file] = self._lines(file)[offsets[files == file] + self._taken[file].start]["row"]
        return files, rows

    def fetch(self, indices: np.ndarray) -> list[tuple[int, Row]]:
        files, offsets = find_in_runs(self._bounds, indices)
        rows = {file: iter(self._read(file, offsets[files == file])) for file in set(files.tolist())}
        return [(file, next(rows[file])) for file in files.tolist()]

    def _open_index(self, file: int) -> CheckedArray:
        return CheckedArray(self._indexes[file], _LINE, "Delete both to index the file again.")

    def _lines_taken(self, file: int, given: Input) -> range:
        if isinstance(given, Sliced):
            return self._lines_between(file, given.first, given.last)
        return range(len(self._lines(file)))

    def _lines_between(self, file: int, first_row: int, last_row: int) -> range:
        """Return the entries of a file's index that hold these rows. Blank lines have none."""
        lines = self._lines(file)

        def row_of(line: int) -> int:
            return int(lines[line]["row"])

        first = bisect.bisect_left(range(len(lines)), first_row, key=row_of)
        return range(first, bisect.bisect_right(range(len(lines)), last_row, key=row_of))

    def _read(self, index: int, offsets: np.ndarray) -> list[Row]:
        file, lines = self._files[index], self._lines(index)[offsets + self._taken[index].start]
        try:
            with file.path.open("rb", buffering=0) as stream:
                return [(row, _parse(file, stream, start, end)) for start, end, row in lines.tolist()]
        except OSError as error:
            raise PadlessError(f"Cannot read {file.name}: {error.strerror}.") from error
        finally:
            check_unchanged(file.path, self._stamps[index])


def _parse(file: DataFile, stream: BinaryIO, start: int, end: int) -> Fields | BadRow:
    if end - start > MAX_ROW_BYTES:
        return BadRow(TOO_LARGE)
    text = os.pread(stream.fileno(), end - start, start).decode(file.options.encoding, "surrogateescape")
    return attempt(parse_text if file.format == "text" else parse_json_row, text, file.options)


def _indexable(file: Input) -> DataFile:
    is_plain = isinstance(file, DataFile) and not file.compression and file.format in ("text", "jsonl", "json")
    if not isinstance(file, DataFile) or not is_plain or file.options.encoding.startswith(("utf-16", "utf-32")):
        raise PadlessError(
            f"`lazy: true` reads uncompressed text or JSON Lines, in an encoding such as UTF-8, and {file.name} is "
            "not that. Remove `lazy`."
        )
    if file.format == "json":
        with file.path.open("rb") as stream:
            if stream.read(256).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
                raise PadlessError(f"`lazy: true` reads lines, and {file.name} is a JSON array. Remove `lazy`.")
    return file


def _make_index(file: DataFile, content: str, before: tuple[int, int], cache: Path) -> Path:
    path = readable_or_own(cache / "lines" / f"{content}.v{_VERSION}")
    readers = readers_of(file.paths, cache)

    def write(output: BinaryIO) -> None:
        restrict(Path(output.name), readers)
        output.writelines(lines.data for lines in _scan(file))
        check_unchanged(file.path, before)  # The index of other content must not be saved under this name.

    make_once(path, cache, write)
    for made in (path, sums_of(path)):
        restrict(made, readers)
    return path


def _scan(file: DataFile) -> Iterator[np.ndarray]:
    """Yield the lines that are not blank, as the prepared reader counts them: LF, CRLF and CR each end one."""
    data = map_array(file.path, np.uint8)
    start, row = len(codecs.BOM_UTF8) if data[:3].tobytes() == codecs.BOM_UTF8 else 0, 1
    with tqdm(desc="Indexing", total=len(data), unit="B", unit_scale=True, delay=1) as bar:
        for first in range(0, len(data), _BLOCK):
            controls = np.flatnonzero(data[first : first + _BLOCK] <= _CR) + first
            characters, following = data[controls], data[np.minimum(controls + 1, len(data) - 1)]
            breaks = controls[(characters == _LF) | ((characters == _CR) & (following != _LF))]
            if first + _BLOCK >= len(data) and data[-1] not in (_LF, _CR):
                breaks = np.append(breaks, len(data))
            if len(breaks):
                yield _lines(data, np.append(start, breaks[:-1] + 1), breaks, row)
                start, row = int(breaks[-1]) + 1, row + len(breaks)
            bar.update(min(_BLOCK, len(data) - first))


def _lines(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, first_row: int) -> np.ndarray:
    ends = ends - (data[ends - 1] == _CR)
    kept = np.flatnonzero(ends > starts)
    doubtful = kept[_IS_BLANK[data[starts[kept]]] & _IS_BLANK[data[ends[kept] - 1]]]
    if blank := [line for line in doubtful if not data[starts[line] : ends[line]].tobytes().strip()]:
        kept = np.setdiff1d(kept, blank)
    lines = np.empty(len(kept), _LINE)
    lines["start"], lines["end"], lines["row"] = starts[kept], ends[kept], kept + first_row
    return lines
