"""The log-probabilities of one reference, by a checksum of each sequence, in the cache and in memory."""

import uuid
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from padless.objectives.probe import are_close
from padless.order.permutation import scramble
from padless.util.disk import digest, explain_cache_errors, recall, remember

# The cache's files hold these bytes. Version 1 lies in `KEY/*.bin`, and version 2 in `KEY/PROBE/*.v2`.
_ENTRY_OF_VERSION_1 = np.dtype([("key", "<u8"), ("log_prob", "<f4")])
ENTRY = np.dtype([("key", "<u8"), ("log_prob", "<f4"), ("check", "<u4")])
_SAME_PROBE = 2e-6  # Rounding on one kind of device. A probe that is further off only costs another pass.


class Table:
    """Maps a sequence's checksum to its log-probability.

    Each process appends to a file of its own, so nothing is locked, and a kill loses at most a torn last entry.
    """

    def __init__(self) -> None:
        self._keys = np.empty(0, np.uint64)  # Sorted.
        self._log_probs = np.empty(0, np.float32)
        self._file_name = f"{uuid.uuid4().hex}.v2"

    def read(self, folder: Path) -> None:
        """Add the entries of a folder of the cache, without any that are damaged."""
        files = [_read_file(path, ENTRY) for path in sorted(folder.glob("*.v2"))]
        self.add([entries[entries["check"] == _checks(entries)] for entries in files])

    def read_version_1(self, folder: Path) -> None:
        """Add the entries that an earlier release cached. They have no checksums, and may be of another model."""
        files = [_read_file(path, _ENTRY_OF_VERSION_1) for path in sorted(folder.glob("*.bin"))]
        self.add([entries[np.isfinite(entries["log_prob"]) & (entries["log_prob"] <= 0)] for entries in files])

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


def folder_for_probe(parent: Path, probe: list[float]) -> Path:
    """Return the folder of the model that gives this probe, among those of models with the same weights and config."""
    for path in sorted(parent.glob("*/probe.json")):
        if are_close(recall(path) or [], probe, _SAME_PROBE):
            return path.parent
    folder = parent / digest(probe)
    remember(folder / "probe.json", probe)
    return folder


def drop(folder: Path) -> None:
    """Delete the entries of a folder of the cache."""
    with explain_cache_errors(folder):
        for path in folder.glob("*.v2"):
            path.unlink(missing_ok=True)


def entries_of(keys: Sequence[int], log_probs: np.ndarray) -> np.ndarray:
    """Return an array of `ENTRY` from its two columns."""
    entries = np.empty(len(keys), ENTRY)
    entries["key"], entries["log_prob"] = np.array(keys, np.uint64), log_probs
    entries["check"] = _checks(entries)
    return entries


def _checks(entries: np.ndarray) -> np.ndarray:
    bits = entries["log_prob"].view("<u4").astype(np.uint64)
    return scramble(scramble(entries["key"] + np.uint64(1)) ^ bits).astype(np.uint32)


def _read_file(path: Path, dtype: np.dtype) -> np.ndarray:
    data = path.read_bytes()
    return np.frombuffer(data, dtype, len(data) // dtype.itemsize)
