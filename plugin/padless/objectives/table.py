"""The log-probabilities of one reference, by a checksum of each sequence, in the cache and in memory."""

import uuid
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from padless.util.disk import explain_cache_errors

REFERENCE_VERSION = 1
ENTRY = np.dtype([("key", "<u8"), ("log_prob", "<f4")])


class Table:
    """Each process appends to a file of its own, so nothing is locked, and a kill loses at most a torn last entry."""

    def __init__(self) -> None:
        self._keys, self._log_probs = np.empty(0, np.uint64), np.empty(0, np.float32)
        self._file_name = f"{uuid.uuid4().hex}.bin"

    def read(self, folder: Path) -> None:
        paths = sorted(folder.glob("*.bin"))
        self.add([np.fromfile(path, ENTRY, path.stat().st_size // ENTRY.itemsize) for path in paths])

    def write(self, folder: Path, entries: np.ndarray) -> None:
        with explain_cache_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / self._file_name).open("ab") as file:
                file.write(entries.tobytes())

    def add(self, parts: list[np.ndarray]) -> None:
        """An entry that is already known keeps its value."""
        self._keys, first = np.unique(np.concatenate([self._keys, *(each["key"] for each in parts)]), return_index=True)
        self._log_probs = np.concatenate([self._log_probs, *(each["log_prob"] for each in parts)])[first]

    def look_up(self, keys: Sequence[int]) -> np.ndarray:
        """NaN where there is none."""
        wanted = np.array(keys, np.uint64)
        if not len(self._keys):
            return np.full(len(wanted), np.nan, np.float32)
        places = np.minimum(self._keys.searchsorted(wanted), len(self._keys) - 1)
        return np.where(self._keys[places] == wanted, self._log_probs[places], np.float32("nan"))


def entries_of(keys: Sequence[int], log_probs: np.ndarray) -> np.ndarray:
    entries = np.empty(len(keys), ENTRY)
    entries["key"], entries["log_prob"] = np.array(keys, np.uint64), log_probs
    return entries
