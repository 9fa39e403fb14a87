"""A prepared source, read through pages that ranks and workers share."""

import bisect
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from padless.data.examples.encoded import FORK, RECORD, WEIGHT, Example, Tokens
from padless.data.sources.rows import Input
from padless.data.sources.token_arrays import TokenArray
from padless.data.store.lengths import LengthIndex
from padless.util.checked import CheckedArray
from padless.util.disk import check_unchanged, digest, stamp
from padless.util.errors import PadlessError

# The layout is in docs/architecture.md. To change it, add a version and go on reading this one.
STORE_VERSION = 2

MANIFEST = "manifest.json"
RECORDS, TOKENS, MASK, NOTES, BY_LENGTH = "sequences.bin", "tokens.bin", "mask.bin", "notes.jsonl", "by_length.bin"
FORKS, WEIGHTS = "forks.bin", "weights.bin"  # From version 2.
_CHECKED_AT_ONCE = 1 << 24  # A file this small takes milliseconds, and then costs nothing for each read.
_REBUILD = "Delete that folder to rebuild it."


class Store:
    def __init__(self, folder: Path, inputs: Sequence[Input]) -> None:
        self.folder, self.inputs = folder, inputs
        manifest = _read_manifest(folder)
        self.counts: Counter[str] = Counter(manifest["ledger"])
        self.digest: str = manifest["digest"]

        def checked(name: str, dtype: Any) -> CheckedArray:
            array = CheckedArray(folder / name, dtype, _REBUILD, has_sums=manifest["version"] > 1)
            if array.unchecked.nbytes <= _CHECKED_AT_ONCE:
                array.whole()
            return array

        self._records, self._ids = checked(RECORDS, RECORD), checked(TOKENS, manifest["dtype"])
        self._mask = checked(MASK, bool) if manifest["bytes"][MASK] else None
        self._notes = checked(NOTES, np.uint8)
        forks, weights = (  # Copies, since they are searched at every read.
            checked(name, dtype).whole().copy() if name in manifest["bytes"] else np.empty(0, dtype)
            for name, dtype in ((FORKS, FORK), (WEIGHTS, WEIGHT))
        )
        self._tokens = Tokens(self._ids.unchecked, self._mask.unchecked if self._mask else None, forks, weights)
        self._arrays: dict[int, np.ndarray] = {}
        self._is_in_place = isinstance(inputs[0], TokenArray)
        self._stamps = [stamp(each.paths[0].stat()) for each in inputs] if self._is_in_place else []
        # A mix shares out all the tokens of text, and the trained tokens of fine-tuning data.
        self._weighed = "length" if self._mask is None else "trained"
        weights = self._records.unchecked[self._weighed]
        self.fed_tokens = self.counts["trained"] + self.counts["context"]
        self.weighed_tokens = self.fed_tokens if self._mask is None else self.counts["trained"]
        self.lengths = LengthIndex(np.array(manifest["histogram"]), checked(BY_LENGTH, "<i8"), weights)

    def __len__(self) -> int:
        return len(self._records)

    @property
    def records(self) -> np.ndarray:
        """All of them, which takes a pass over their file."""
        return self._records.whole()

    @property
    def tokens(self) -> np.ndarray:
        """Likewise."""
        return self._ids.whole()

    def records_of(self, numbers: np.ndarray | int) -> np.ndarray:
        return self._records[numbers]

    def weights_of(self, numbers: np.ndarray) -> np.ndarray:
        return self._records[numbers][self._weighed]

    def tokens_for(self, records: np.ndarray) -> np.ndarray:
        """All the tokens, of which only those of these records may be read."""
        self._ids.check(records["offset"], records["length"])
        return self._ids.unchecked

    def sequences_of(self, records: np.ndarray) -> list[Example]:
        if self._is_in_place:
            spans = zip(records["offset"].tolist(), (records["offset"] + records["length"]).tolist(), strict=True)
            files = records["file"].tolist()
            for file in set(files):  # A map of a file that has shrunk kills the process.
                check_unchanged(self.inputs[file].paths[0], self._stamps[file])
            return [Example(self._array(file)[a:b], None) for file, (a, b) in zip(files, spans, strict=True)]
        for array in filter(None, (self._ids, self._mask)):
            array.check(records["offset"], records["length"])
        return self._tokens.sequences(records)

    def numbers_of(self, file: int, first_row: int, last_row: int) -> range:
        """The sequences made from these rows."""

        def place(number: int) -> tuple[int, int]:
            record = self._records[number]
            return int(record["file"]), int(record["row"])

        every = range(len(self))
        first = bisect.bisect_left(every, (file, first_row), key=place)
        return range(first, bisect.bisect_right(every, (file, last_row), first, key=place))

    def notes(self) -> Iterator[dict[str, Any]]:
        """The rows that were truncated, dropped or skipped."""
        for line in re.finditer(b".+", self._notes.whole().data):
            note = json.loads(line[0])
            yield {**note, "file": self.inputs[note["file"]].name}

    def _array(self, file: int) -> np.ndarray:
        if file not in self._arrays:
            if len(self._arrays) >= 256:  # Each map holds a file descriptor, and a corpus has thousands of files.
                del self._arrays[next(iter(self._arrays))]
            source = self.inputs[file]
            assert isinstance(source, TokenArray)
            self._arrays[file] = source.open().reshape(-1)
        return self._arrays[file]


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] <= STORE_VERSION:
            if (manifest["version"] > 1 or "sum" in manifest) and manifest.pop("sum") != digest(manifest):
                raise ValueError("the checksum of its manifest does not match")
            for name, size in manifest["bytes"].items():
                if (folder / name).stat().st_size != size:
                    raise ValueError(f"{name} should have {size} bytes")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise PadlessError(f"The store in {folder} is damaged, by its {MANIFEST}: {error}. {_REBUILD}") from None
    if manifest["version"] > STORE_VERSION:
        raise PadlessError(f"The store in {folder} was written by a later padless. Upgrade, or delete that folder.")
    return manifest
