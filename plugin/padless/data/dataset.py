"""The dataset: what example i is, how long it is, and which row it is from. It knows no order and no steps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from padless.data.examples.encoded import Example, RowLog
from padless.data.sources.rows import Input
from padless.data.store.reader import Store


class Reading(NamedTuple):
    """The examples at some indices of a dataset, in the order of those indices."""

    examples: list[Example]
    records: np.ndarray  # A `RECORD` for each example, with its `file`, `row` and `start`.
    per_index: np.ndarray  # How many examples each index gave.
    row_log: RowLog | None = None  # What was lost of rows that were tokenised only now.


class Fingerprint(NamedTuple):
    """What must stay the same for a checkpoint to resume on a dataset. Checkpoints hold it, so it is all JSON."""

    way_of_reading: str
    content: Sequence[object]  # Checksums of the data.
    settings: dict[str, object] | None = None  # What else decides the tokens, under the names that messages use.
    shards: dict[str, str] | None = None  # Checksums of streamed shards, which may be only a sample of them.


class Lengths:
    """The lengths of a dataset's examples, and the totals of its `store`, which are read without tokenising."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def at(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the `records` and `per_index` that reading these indices would give."""
        return self.store.records_of(indices), np.ones(len(indices), np.int64)


class Dataset(ABC):
    """One source of data. An index is an example or, where data is tokenised as it is read, a row.

    A row gives no example if it is dropped, and several if it is split.
    """

    inputs: Sequence[Input]  # The files, as a record's `file` numbers them.
    keeps_groups_whole = False  # Whether the sequences of an example must stay in one microbatch.
    # Whether all its examples lie tokenised in a store. Only then can they be packed, mixed and assigned by cost.
    is_tokenised = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: np.ndarray) -> Reading:
        """Return the examples at these indices, which may come in any order and more than once."""

    @abstractmethod
    def locate(self, file: int, first_row: int, last_row: int) -> range:
        """Return the indices that hold these rows of a file. Rows count from 1, and both ends are included."""

    @abstractmethod
    def fingerprint(self) -> Fingerprint: ...

    def lengths(self, *, measure: bool = False) -> Lengths | None:
        """Return the lengths, or None while they are not known. `measure` allows a pass over the data to learn them."""
        return None
