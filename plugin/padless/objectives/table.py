"""The log-probabilities of one reference, by a checksum of each sequence, in the cache and in memory."""

import uuid
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from padless.util.disk import explain_cache_errors

REFERENCE_VERSION = 1
ENTRY = np.dtype([("key", "<u8"), ("log_prob", "<f4")])  # The cache's files hold these bytes.


class Table:
    """Maps a sequence's checksum to its log-probability.

    Each process appends to a file of its own, so nothing is locked, and a kill loses at most a torn last entry.
    """

    def __init__(self) -> None:
        self._keys = np.empty(0, np.uint64)  # Sorted.
        self._log_probs = np.empty(0, np.float32)
        self._file_name = f"{uuid.uuid4().hex}.bin"

    def read(self, folder: Path) -> None:
        """Add the entries of every file in a folder of the cache."""
        paths = sorted(folder.glob("*.bin"))
        self.add([np.fromfile(path, ENTRY, path.stat().st_size // ENTRY.itemsize) for path in paths])

    def write(self, folder: Path, entries: np.ndarray) -> None:
        """Append entries to this process's file in a folder of the cache."""
        with explain_cache_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / self._file_name).open("ab") as file:
                file.write(entries.tobytes())

    def add(self, parts: list[np.ndarray]) -> None:
        """Add arrays of entries in memory. An entry that is already known keeps its value."""
        keys = np.concatenate([self._keys, *(entries["key"] for entries in parts)])
        log_probs = np.concatenate([self._log_probs, *(entries["log_prob"] for entries in parts)])
        self._keys, first_index = np.unique(keys, return_index=True)
        self._log_probs = log_probs[first_index]

    def look_up(self, keys: Sequence[int]) -> np.ndarray:
        """Return the log-probability for each key, or NaN where there is none."""
        wanted = np.array(keys, np.uint64)
        if not len(self._keys):
            return np.full(len(wanted), np.nan, np.float32)
        index = np.minimum(self._keys.searchsorted(wanted), len(self._keys) - 1)
        return np.where(self._keys[index] == wanted, self._log_probs[index], np.float32("nan"))


def entries_of(keys: Sequence[int], log_probs: np.ndarray) -> np.ndarray:
    """Return an array of `ENTRY` from its two columns."""
    entries = np.empty(len(keys), ENTRY)
    entries["key"], entries["log_prob"] = np.array(keys, np.uint64), log_probs
    return entries
