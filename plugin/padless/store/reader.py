"""A prepared source, read through pages that ranks and workers share."""

import bisect
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from padless.examples.encoded import FORK, RECORD, WEIGHT, Seq, Tokens
from padless.sources.rows import Input
from padless.sources.token_arrays import TokenArray
from padless.store.lengths import Lengths
from padless.util.disk import map_array
from padless.util.errors import PadlessError

# The layout is in docs/architecture.md. To change it, add a version and go on reading this one.
STORE_VERSION = 2

MANIFEST = "manifest.json"
RECORDS, TOKENS, MASK, NOTES, BY_LENGTH = "sequences.bin", "tokens.bin", "mask.bin", "notes.jsonl", "by_length.bin"
FORKS, WEIGHTS = "forks.bin", "weights.bin"  # From version 2.


class Store:
    def __init__(self, folder: Path, inputs: Sequence[Input]) -> None:
        self.folder, self.inputs = folder, inputs
        manifest = _read_manifest(folder)
        self.ledger: Counter[str] = Counter(manifest["ledger"])
        self.digest: str = manifest["digest"]
        self.records = map_array(folder / RECORDS, RECORD)
        self.tokens = map_array(folder / TOKENS, manifest["dtype"])
        self._mask = map_array(folder / MASK, bool) if manifest["bytes"][MASK] else None
        forks, weights = (
            map_array(folder / name, dtype) if name in manifest["bytes"] else np.empty(0, dtype)
            for name, dtype in ((FORKS, FORK), (WEIGHTS, WEIGHT))
        )
        self._tokens = Tokens(self.tokens, self._mask, forks, weights)
        self._arrays: dict[int, np.ndarray] = {}
        self._is_in_place = isinstance(inputs[0], TokenArray)
        # A mix shares out all the tokens of text, and the trained tokens of fine-tuning data.
        weights = self.records["length" if self._mask is None else "trained"]
        self.weighed_tokens = self.ledger["trained"] + (self.ledger["context"] if self._mask is None else 0)
        self.lengths = Lengths(np.array(manifest["histogram"]), map_array(folder / BY_LENGTH, "<i8"), weights)

    def __len__(self) -> int:
        return len(self.records)

    def sequences(self, numbers: np.ndarray) -> list[Seq]:
        records = self.records.take(numbers)
        spans = zip(records["offset"].tolist(), (records["offset"] + records["length"]).tolist(), strict=True)
        if self._is_in_place:
            files = records["file"].tolist()
            return [Seq(self._array(file)[a:b], None) for file, (a, b) in zip(files, spans, strict=True)]
        return [self._tokens.sequence(a, b) for a, b in spans]

    def numbers_of(self, file: int, first_row: int, last_row: int) -> range:
        """The sequences made from these rows."""

        def place(number: int) -> tuple[int, int]:
            return self.records["file"][number], self.records["row"][number]

        every = range(len(self))
        first = bisect.bisect_left(every, (file, first_row), key=place)
        return range(first, bisect.bisect_right(every, (file, last_row), first, key=place))

    def notes(self) -> Iterator[dict[str, Any]]:
        """The rows that were truncated, dropped or skipped."""
        with (self.folder / NOTES).open("rb") as lines:
            for note in map(json.loads, lines):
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
            for name, size in manifest["bytes"].items():
                if (folder / name).stat().st_size != size:
                    raise ValueError(f"{name} should have {size} bytes")
    except (OSError, ValueError, KeyError) as error:
        raise PadlessError(f"The store in {folder} is damaged: {error}. Delete that folder to rebuild it.") from None
    if manifest["version"] > STORE_VERSION:
        raise PadlessError(f"The store in {folder} was written by a later padless. Upgrade, or delete that folder.")
    return manifest
