"""Sequences laid end to end, with an account of every token that was read to make them."""

import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

# One record for each unit of the plan. Stores hold these bytes: see `STORE_VERSION`.
RECORD = np.dtype(
    [("offset", "<i8"), ("row", "<i8"), ("start", "<i8"), ("length", "<i4"), ("trained", "<i4"), ("file", "<i4")]
)
# Where a later sequence of a tree begins in the tokens, and how many it takes from the one before.
FORK = np.dtype([("offset", "<i8"), ("common", "<i4")])
# A run of trained tokens whose weight is not 1.
WEIGHT = np.dtype([("offset", "<i8"), ("length", "<i4"), ("weight", "<f4")])
TOKEN_ENTRIES = ("read", "trained", "context", "truncated", "dropped")


class Example(NamedTuple):
    """One unit of the plan: a sequence, or with `forks` a tree of them, with its tokens in depth-first order."""

    tokens: np.ndarray
    mask: np.ndarray | None  # True where a token is trained. None stands for all but the first.
    weights: np.ndarray | None = None  # Of each token's loss. None stands for 1.
    forks: tuple[tuple[int, int], ...] = ()

    def trained(self) -> np.ndarray:
        return np.arange(len(self.tokens)) > 0 if self.mask is None else self.mask

    def key(self) -> int:
        """A checksum of its tokens, and of which are trained. Cached log-probabilities are stored under it."""
        return xxhash.xxh3_64_intdigest(self.tokens.astype("<i8").tobytes() + self.trained().tobytes())

    def sequences(self) -> list["Example"]:
        """Its sequences. A token is trained in the first that holds it."""
        if not self.forks:
            return [self]
        starts, commons = zip((0, 0), *self.forks, strict=True)
        paths, index = [], np.empty(0, np.int64)
        for start, end, common in zip(starts, (*starts[1:], len(self.tokens)), commons, strict=True):
            index = np.concatenate([index[:common], np.arange(start, end)])
            weights = None if self.weights is None else self.weights[index]
            paths.append(Example(self.tokens[index], self.trained()[index] & (index >= start), weights))
        return paths


class Tokens(NamedTuple):
    """The arrays that records point into."""

    ids: np.ndarray
    mask: np.ndarray | None
    forks: np.ndarray
    weights: np.ndarray

    def sequences(self, records: np.ndarray) -> list[Example]:
        ids, mask, starts = self.ids, self.mask, records["offset"]
        spans = list(map(slice, starts.tolist(), (starts + records["length"]).tolist()))
        plain = [Example(ids[span], None if mask is None else mask[span]) for span in spans]
        if not (len(self.forks) or len(self.weights)):
            return plain
        return [self._completed(each, span.start, span.stop) for each, span in zip(plain, spans, strict=True)]

    def _completed(self, plain: Example, start: int, end: int) -> Example:
        forks, runs = (_within(each, start, end) for each in (self.forks, self.weights))
        weights = np.ones(end - start, np.float32) if runs else None
        for offset, length, weight in runs:
            weights[offset - start : offset - start + length] = weight  # type: ignore[index]
        return plain._replace(weights=weights, forks=tuple((offset - start, common) for offset, common in forks))


def _within(table: np.ndarray, start: int, end: int) -> list[tuple[Any, ...]]:
    offsets = table["offset"]  # numpy's own search would copy the whole column.
    return table[bisect.bisect_left(offsets, start) : bisect.bisect_left(offsets, end)].tolist()


@dataclass
class RowLog:
    counts: Counter[str] = field(default_factory=Counter)
    notes: list[dict[str, Any]] = field(default_factory=list)

    def add(self, other: "RowLog") -> None:
        self.counts.update(other.counts)
        self.notes += other.notes

    def note(self, file: int, row: int, fate: str, tokens: int, reason: str) -> None:
        """Record that a row was `truncated`, `dropped`, `skipped` or `flagged`."""
        self.counts[f"{fate}_rows"] += 1
        if tokens:
            self.counts[fate] += tokens
        self.notes.append({"file": file, "row": row, "fate": fate, "tokens": tokens, "reason": reason})


@dataclass
class Encoded:
    records: np.ndarray
    tokens: np.ndarray | None  # None when the offsets point into the input itself.
    mask: np.ndarray | None
    row_log: RowLog
    forks: np.ndarray = field(default_factory=lambda: np.empty(0, FORK))
    weights: np.ndarray = field(default_factory=lambda: np.empty(0, WEIGHT))

    def move(self, offset: int) -> None:
        """Its tokens now follow this many others."""
        for table in (self.records, self.forks, self.weights):
            table["offset"] += offset

    def sequences(self) -> list[Example]:
        assert self.tokens is not None
        return Tokens(self.tokens, self.mask, self.forks, self.weights).sequences(self.records)


def make_records(row_log: RowLog, **columns: Any) -> np.ndarray:
    """Records from their columns, entered in the ledger."""
    records = np.zeros(len(columns["length"]), RECORD)
    for name, values in columns.items():
        records[name] = values
    trained = int(records["trained"].sum(dtype=np.int64))
    context = int(records["length"].sum(dtype=np.int64)) - trained
    row_log.counts.update(sequences=len(records), trained=trained, context=context)
    return records


def join(parts: Sequence[Encoded]) -> Encoded:
    row_log, offset = RowLog(), 0
    for part in parts:
        row_log.add(part.row_log)
        if part.tokens is not None:
            part.move(offset)
            offset += len(part.tokens)

    def joined(name: str, *empty: np.ndarray) -> Any:
        arrays = [*empty, *(getattr(part, name) for part in parts if getattr(part, name) is not None)]
        return np.concatenate(arrays) if arrays else None

    records, forks, weights = (
        joined(name, np.empty(0, dtype)) for name, dtype in (("records", RECORD), ("forks", FORK), ("weights", WEIGHT))
    )
    return Encoded(records, joined("tokens"), joined("mask"), row_log, forks, weights)
