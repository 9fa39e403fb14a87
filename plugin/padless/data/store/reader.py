"""Reads a store, through memory-mapped pages that ranks and workers share."""

import bisect
import functools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np
import numpy.typing as npt

from padless.data.examples.encoded import FORK, MARGIN, RECORD, WEIGHT, Example, Tokens, with_columns
from padless.data.sources.rows import Input
from padless.data.sources.token_arrays import TokenArray
from padless.data.store.lengths import LengthIndex
from padless.util.checked import ArrayInMemory, CheckedArray
from padless.util.disk import Stamp, check_unchanged, digest, stamp
from padless.util.errors import PadlessError
from padless.util.json_value import JsonValue

# The layout is in docs/architecture.md. To change it, add a version and go on reading this one.
STORE_VERSION = 4

MANIFEST = "manifest.json"
RECORDS = "sequences.bin"
TOKENS = "tokens.bin"
MASK = "mask.bin"
NOTES = "notes.jsonl"
BY_LENGTH = "by_length.bin"
FORKS = "forks.bin"  # From version 2.
WEIGHTS = "weights.bin"  # From version 2.
MARGINS = "margins.bin"  # From version 3.
COLUMNS = "columns.bin"  # From version 4.
COLUMN_ENDS = "column_ends.bin"  # From version 4.

_CHECKED_AT_ONCE = 1 << 24  # Checking a file this small takes milliseconds, and then each read costs nothing.
_MOST_MAPPED_ARRAYS = 4096  # For all stores together. Linux gives a process 65,530 memory maps.
_REBUILD = "Delete that folder to rebuild it."


class Manifest(TypedDict):
    """The content of a store's manifest, without its checksum. These keys are stored, so they never change."""

    version: int
    dtype: str  # The type of the token ids.
    digest: str  # A hash of the sequences.
    ledger: dict[str, int]  # The counts of rows and tokens.
    histogram: list[int]  # How many sequences have each length.
    bytes: dict[str, int]  # The size of each file.
    made_from: list[str]  # The names of the first few inputs.


class Store:
    """The tokenised sequences of one source. Each has a `RECORD` of where its tokens lie and which row it is from.

    Attributes:
        counts: The counts of rows and tokens, by what became of them.
        digest: A hash of the sequences, by which a checkpoint knows its data.
        fed_tokens: How many tokens the sequences have in all.
        weighed_tokens: How many of them count toward the source's share of a mixture.
        lengths: The index of the sequences' lengths.
    """

    def __init__(
        self, folder: Path | None, inputs: Sequence[Input], in_memory: tuple[Manifest, dict[str, bytes]] | None = None
    ) -> None:
        """Open the store in a folder or, without one, that whose manifest and files' contents are `in_memory`."""
        self.folder = folder = folder or Path("(in memory)")
        self.inputs = inputs
        manifest, contents = in_memory or (_read_manifest(folder), {})
        self.counts = Counter(manifest["ledger"])
        self.digest = manifest["digest"]

        def open_array(name: str, dtype: npt.DTypeLike) -> CheckedArray:
            if in_memory:
                return ArrayInMemory(np.frombuffer(contents[name], dtype))
            array = CheckedArray(folder / name, dtype, _REBUILD, has_sums=manifest["version"] > 1)
            if array.unchecked.nbytes <= _CHECKED_AT_ONCE:
                array.whole()
            return array

        def load_table(name: str, dtype: npt.DTypeLike) -> np.ndarray:
            if name not in manifest["bytes"]:
                return np.empty(0, dtype)
            return open_array(name, dtype).whole().copy()  # It is copied, since it is searched at every read.

        self._records = open_array(RECORDS, RECORD)
        self._ids = open_array(TOKENS, manifest["dtype"])
        self._mask = open_array(MASK, bool) if manifest["bytes"][MASK] else None
        self._notes = open_array(NOTES, np.uint8)
        has_columns = manifest["bytes"].get(COLUMNS)
        self._columns = (open_array(COLUMNS, np.uint8), open_array(COLUMN_ENDS, "<i8")) if has_columns else None
        mask = None if self._mask is None else self._mask.unchecked
        tables = load_table(FORKS, FORK), load_table(WEIGHTS, WEIGHT), load_table(MARGINS, MARGIN)
        self._tokens = Tokens(self._ids.unchecked, mask, *tables)

        # The tokens of a `TokenArray` stay in the user's file, and the records point into that.
        self._is_in_place = isinstance(inputs[0], TokenArray)
        self._input_stamps = [stamp(source.paths[0].stat()) for source in inputs] if self._is_in_place else []

        # A mixture shares out all the tokens of text, and the trained tokens of fine-tuning data.
        is_text = self._mask is None
        self._weight_field = "length" if is_text else "trained"
        self.fed_tokens = self.counts["trained"] + self.counts["context"]
        self.weighed_tokens = self.fed_tokens if is_text else self.counts["trained"]
        weights = self._records.unchecked[self._weight_field]
        self.lengths = LengthIndex(np.array(manifest["histogram"]), open_array(BY_LENGTH, "<i8"), weights)

    def __len__(self) -> int:
        return len(self._records)

    @property
    def records(self) -> np.ndarray:
        """All the records. Checking them takes a pass over their file."""
        return self._records.whole()

    @property
    def tokens(self) -> np.ndarray:
        """All the token ids. Checking them takes a pass over their file."""
        return self._ids.whole()

    def records_of(self, numbers: np.ndarray | int) -> np.ndarray:
        """Return the records of the sequences at these indices."""
        return self._records[numbers]

    def weights_of(self, numbers: np.ndarray) -> np.ndarray:
        """Return how many tokens of each of these sequences count toward the source's share of a mixture."""
        return self._records[numbers][self._weight_field]

    def tokens_for(self, records: np.ndarray) -> np.ndarray:
        """Return the array of all token ids, in which only those of these records are checked and may be read."""
        self._ids.check(records["offset"], records["length"])
        return self._ids.unchecked

    def sequences_of(self, records: np.ndarray) -> list[Example]:
        """Return the examples that these records describe."""
        if self._is_in_place:
            return self._read_in_place(records)
        starts, lengths = records["offset"], records["length"]
        if self._ids:
            self._ids.check(starts, lengths)
        if self._mask:
            self._mask.check(starts, lengths)
        return self._tokens.sequences(records)

    def with_columns(self, examples: list[Example], numbers: np.ndarray) -> list[Example]:
        """Return the examples at these indices with their columns, if the store has any."""
        if self._columns is None or not examples:
            return examples
        content, all_ends = self._columns
        ends, starts = all_ends[numbers], all_ends[np.maximum(numbers - 1, 0)] * (numbers > 0)
        content.check(starts, ends - starts)
        spans = zip(starts.tolist(), ends.tolist(), strict=True)
        return with_columns(examples, (content.unchecked[start:end].tobytes() for start, end in spans))

    def numbers_of(self, file: int, first_row: int, last_row: int) -> range:
        """Return the indices of the sequences made from an input's rows `first_row` to `last_row`, both included."""

        def origin_of(index: int) -> tuple[int, int]:
            record = self._records[index]
            return int(record["file"]), int(record["row"])

        indices = range(len(self))
        start = bisect.bisect_left(indices, (file, first_row), key=origin_of)
        stop = bisect.bisect_right(indices, (file, last_row), start, key=origin_of)
        return range(start, stop)

    def notes(self) -> Iterator[dict[str, JsonValue]]:
        """Yield a note on each row that was truncated, dropped or skipped."""
        for line in re.finditer(b".+", self._notes.whole().data):
            note = json.loads(line[0])
            yield {**note, "file": self.inputs[note["file"]].name}

    def _read_in_place(self, records: np.ndarray) -> list[Example]:
        files = records["file"].tolist()
        for file in set(files):  # A memory map of a file that has shrunk kills the process.
            check_unchanged(self.inputs[file].paths[0], self._input_stamps[file])
        arrays = {file: _mapped_tokens(self.inputs[file], self._input_stamps[file], self.folder) for file in set(files)}
        starts = records["offset"]
        spans = zip(files, starts.tolist(), (starts + records["length"]).tolist(), strict=True)
        return [Example(arrays[file][start:end], None) for file, start, end in spans]


@functools.lru_cache(_MOST_MAPPED_ARRAYS)
def _mapped_tokens(source: Input, file_stamp: Stamp, store: Path) -> np.ndarray:
    """The stamp and the store's folder are part of the cache's key, so that a new content is mapped anew."""
    assert isinstance(source, TokenArray)
    return source.open().reshape(-1)


def _read_manifest(folder: Path) -> Manifest:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        is_known_version = manifest["version"] <= STORE_VERSION
        if is_known_version:
            _verify_manifest(manifest, folder)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise PadlessError(f"The store in {folder} is damaged, by its {MANIFEST}: {error}. {_REBUILD}") from None
    if not is_known_version:
        raise PadlessError(f"The store in {folder} was written by a later padless. Upgrade, or delete that folder.")
    return manifest


def _verify_manifest(manifest: dict[str, JsonValue], folder: Path) -> None:
    """Take the checksum out of a manifest, and raise `ValueError` if the manifest or the files' sizes are wrong."""
    has_checksum = manifest["version"] > 1 or "sum" in manifest
    if has_checksum:
        checksum = manifest.pop("sum")
        if checksum != digest(manifest):
            raise ValueError("the checksum of its manifest does not match")
    if unknown_fields := sorted(manifest.keys() - Manifest.__annotations__.keys()):
        raise ValueError(f"version {manifest['version']} has no field `{unknown_fields[0]}`")
    for name, size in manifest["bytes"].items():
        if (folder / name).stat().st_size != size:
            raise ValueError(f"{name} should have {size} bytes")
