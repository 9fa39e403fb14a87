"""Sequences laid end to end, with an account of every token that was read to make them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from padless.util.ranges import bounds_of

# One record for each sequence. Stores hold these bytes: see `STORE_VERSION`.
RECORD = np.dtype(
    [("offset", "<i8"), ("row", "<i8"), ("start", "<i8"), ("length", "<i4"), ("trained", "<i4"), ("file", "<i4")]
)
TOKEN_ENTRIES = ("read", "trained", "context", "truncated", "dropped")


class Seq(NamedTuple):
    """One sequence, as a collator gets it."""

    tokens: np.ndarray
    mask: np.ndarray | None  # True where a token is trained. None stands for all but the first.

    def trained(self) -> np.ndarray:
        return np.arange(len(self.tokens)) > 0 if self.mask is None else self.mask


@dataclass
class Account:
    ledger: Counter[str] = field(default_factory=Counter)
    notes: list[dict[str, Any]] = field(default_factory=list)

    def add(self, other: "Account") -> None:
        self.ledger.update(other.ledger)
        self.notes += other.notes

    def note(self, file: int, row: int, fate: str, tokens: int, reason: str) -> None:
        """Record that a row was `truncated`, `dropped` or `skipped`."""
        self.ledger[f"{fate}_rows"] += 1
        if tokens:
            self.ledger[fate] += tokens
        self.notes.append({"file": file, "row": row, "fate": fate, "tokens": tokens, "reason": reason})


@dataclass
class Encoded:
    records: np.ndarray
    tokens: np.ndarray | None  # None when the offsets point into the input itself.
    mask: np.ndarray | None
    account: Account

    def sequences(self) -> Iterator[Seq]:
        assert self.tokens is not None
        for offset, length in self.records[["offset", "length"]].tolist():
            own = slice(offset, offset + length)
            yield Seq(self.tokens[own], None if self.mask is None else self.mask[own])


def make_records(account: Account, **columns: Any) -> np.ndarray:
    """Records from their columns, entered in the ledger."""
    records = np.zeros(len(columns["length"]), RECORD)
    for name, values in columns.items():
        records[name] = values
    trained = int(records["trained"].sum(dtype=np.int64))
    context = int(records["length"].sum(dtype=np.int64)) - trained
    account.ledger.update(sequences=len(records), trained=trained, context=context)
    return records


def join(parts: Sequence[Encoded]) -> Encoded:
    account = Account()
    for part in parts:
        account.add(part.account)
    records = np.concatenate([np.empty(0, RECORD), *(part.records for part in parts)])
    tokens = [part.tokens for part in parts if part.tokens is not None]
    masks = [part.mask for part in parts if part.mask is not None]
    if tokens:
        records["offset"] += np.repeat(bounds_of([len(each) for each in tokens])[:-1], [len(p.records) for p in parts])
    return Encoded(
        records, np.concatenate(tokens) if tokens else None, np.concatenate(masks) if masks else None, account
    )
