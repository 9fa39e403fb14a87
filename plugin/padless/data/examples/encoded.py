"""Examples laid end to end in arrays, with an account of every token that was read to make them.

A row of a file becomes an example, which is a group of one or more sequences. A long document becomes several.
"""

import bisect
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

import numpy as np
import numpy.typing as npt
import xxhash

from padless.data.examples.columns import SequenceColumns, from_bytes

# One record for each example. Stores hold these bytes: see `STORE_VERSION`.
RECORD = np.dtype(
    [("offset", "<i8"), ("row", "<i8"), ("start", "<i8"), ("length", "<i4"), ("trained", "<i4"), ("file", "<i4")]
)
# Where a later sequence of a tree begins in the tokens, and how many it takes from the one before.
FORK = np.dtype([("offset", "<i8"), ("common", "<i4")])
# A run of trained tokens whose weight is not 1.
WEIGHT = np.dtype([("offset", "<i8"), ("length", "<i4"), ("weight", "<f4")])
# The lead that an example's first sequence should have over the others, where that is not 0.
MARGIN = np.dtype([("offset", "<i8"), ("margin", "<f4")])
# The counts of tokens. The first is the sum of the others.
TOKEN_ENTRIES = ("read", "trained", "context", "truncated", "dropped")


class Example(NamedTuple):
    """One sequence, or with `forks` a tree of them, whose tokens are in depth-first order."""

    tokens: np.ndarray
    mask: np.ndarray | None  # True where a token is trained. None stands for all but the first.
    weights: np.ndarray | None = None  # The weight of each token's loss. None stands for 1.
    # For each sequence after the first: where it begins in `tokens`, and how many tokens it takes from the one before.
    forks: tuple[tuple[int, int], ...] = ()
    margin: float = 0.0  # By how much its first sequence should score above the others.
    columns: tuple[SequenceColumns, ...] = ()  # Those of each sequence, if `columns` names any.

    def trained(self) -> np.ndarray:
        """Returns a flag for each token, which is true where it is trained."""
        return np.arange(len(self.tokens)) > 0 if self.mask is None else self.mask

    def key(self) -> int:
        """Returns a checksum of the tokens, and of which are trained. Cached log-probabilities are stored under it."""
        return xxhash.xxh3_64_intdigest(self.tokens.astype("<i8").tobytes() + self.trained().tobytes())

    def sequences(self) -> list["Example"]:
        """Returns each sequence as an example of its own. A token is trained in the first sequence that holds it."""
        if not self.forks:
            return [self]
        starts, commons = zip((0, 0), *self.forks, strict=True)
        ends = (*starts[1:], len(self.tokens))
        is_trained = self.trained()
        sequences = []
        path = np.empty(0, np.int64)  # The indices of a sequence's tokens.
        for start, end, common in zip(starts, ends, commons, strict=True):
            path = np.concatenate([path[:common], np.arange(start, end)])
            weights = None if self.weights is None else self.weights[path]
            sequences.append(Example(self.tokens[path], is_trained[path] & (path >= start), weights))
        return sequences


class Tokens(NamedTuple):
    """The arrays that records point into."""

    ids: np.ndarray
    mask: np.ndarray | None
    forks: np.ndarray
    weights: np.ndarray
    margins: np.ndarray

    def sequences(self, records: np.ndarray) -> list[Example]:
        """Returns the example that each record points to. Its tokens are a view, not a copy."""
        ids, mask, starts = self.ids, self.mask, records["offset"]
        spans = list(map(slice, starts.tolist(), (starts + records["length"]).tolist()))
        examples = [Example(ids[span], None if mask is None else mask[span]) for span in spans]
        if len(self.forks) == 0 and len(self.weights) == 0:  # Only a tree has a margin.
            return examples
        return [
            self._with_forks_and_weights(example, span.start, span.stop)
            for example, span in zip(examples, spans, strict=True)
        ]

    def _with_forks_and_weights(self, example: Example, start: int, end: int) -> Example:
        forks = tuple((offset - start, common) for offset, common in _within(self.forks, start, end).tolist())
        weights = None
        if runs := _within(self.weights, start, end).tolist():
            weights = np.ones(end - start, np.float32)
            for offset, length, weight in runs:
                weights[offset - start : offset - start + length] = weight
        margin = float(_within(self.margins, start, end)["margin"].sum()) if len(self.margins) else 0.0
        return example._replace(weights=weights, forks=forks, margin=margin)


def _within(table: np.ndarray, start: int, end: int) -> np.ndarray:
    offsets = table["offset"]  # numpy's own search would copy the whole column.
    return table[bisect.bisect_left(offsets, start) : bisect.bisect_left(offsets, end)]


class RowNote(TypedDict):
    """Why a row was not trained as it stands. Stores hold these keys."""

    file: int
    row: int
    fate: str  # truncated, dropped or skipped.
    tokens: int  # How many were lost.
    reason: str


@dataclass
class RowLog:
    """Counts what became of rows and their tokens, with a note for each row that was not trained as it stands.

    Stores hold the keys of `counts`, so those never change.
    """

    counts: Counter[str] = field(default_factory=Counter)
    notes: list[RowNote] = field(default_factory=list)

    def add(self, other: "RowLog") -> None:
        """Adds the counts and notes of another log to this one."""
        self.counts.update(other.counts)
        self.notes += other.notes

    def note(self, file: int, row: int, fate: str, tokens: int, reason: str) -> None:
        """Records that a row was `truncated`, `dropped` or `skipped`."""
        self.counts[f"{fate}_rows"] += 1
        if tokens:
            self.counts[fate] += tokens
        self.notes.append({"file": file, "row": row, "fate": fate, "tokens": tokens, "reason": reason})


@dataclass
class Encoded:
    """The examples that an encoder made of some rows: a record for each, and the arrays that records point into."""

    records: np.ndarray
    tokens: np.ndarray | None  # None when the offsets point into the input itself.
    mask: np.ndarray | None
    row_log: RowLog
    forks: np.ndarray = field(default_factory=lambda: np.empty(0, FORK))
    weights: np.ndarray = field(default_factory=lambda: np.empty(0, WEIGHT))
    margins: np.ndarray = field(default_factory=lambda: np.empty(0, MARGIN))
    columns: list[bytes] = field(default_factory=list)  # Those of each example, if `columns` names any.

    def move(self, offset: int) -> None:
        """Shifts all offsets, for when these tokens come to follow `offset` others."""
        for table in (self.records, self.forks, self.weights, self.margins):
            table["offset"] += offset

    def sequences(self) -> list[Example]:
        """Returns every example. The tokens must be held here, not in the input."""
        assert self.tokens is not None
        examples = Tokens(self.tokens, self.mask, self.forks, self.weights, self.margins).sequences(self.records)
        return with_columns(examples, self.columns) if self.columns else examples


def with_columns(examples: Sequence[Example], columns: Iterable[bytes]) -> list[Example]:
    """Returns the examples, each with the columns that a store holds for it."""
    return [example._replace(columns=from_bytes(own)) for example, own in zip(examples, columns, strict=True)]


def make_records(row_log: RowLog, *, length: np.ndarray, **columns: npt.ArrayLike) -> np.ndarray:
    """Makes records from their columns, and adds their tokens to the counts."""
    records = np.zeros(len(length), RECORD)
    records["length"] = length
    for name, values in columns.items():
        records[name] = values
    trained = int(records["trained"].sum(dtype=np.int64))
    context = int(records["length"].sum(dtype=np.int64)) - trained
    row_log.counts.update(sequences=len(records), trained=trained, context=context)
    return records


def join(parts: Sequence[Encoded]) -> Encoded:
    """Lays parts end to end. Their own offsets are moved, so they cannot be used afterwards."""
    row_log, offset = RowLog(), 0
    for part in parts:
        row_log.add(part.row_log)
        if part.tokens is not None:
            part.move(offset)
            offset += len(part.tokens)
    tokens = [part.tokens for part in parts if part.tokens is not None]
    masks = [part.mask for part in parts if part.mask is not None]
    return Encoded(
        records=np.concatenate([np.empty(0, RECORD), *(part.records for part in parts)]),
        tokens=np.concatenate(tokens) if tokens else None,
        mask=np.concatenate(masks) if masks else None,
        row_log=row_log,
        forks=np.concatenate([np.empty(0, FORK), *(part.forks for part in parts)]),
        weights=np.concatenate([np.empty(0, WEIGHT), *(part.weights for part in parts)]),
        margins=np.concatenate([np.empty(0, MARGIN), *(part.margins for part in parts)]),
        columns=[columns for part in parts for columns in part.columns],
    )
