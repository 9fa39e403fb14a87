"""Data that is tokenised ahead into a store, so that every length is known."""

import numpy as np

from padless.data.dataset import Dataset, Fingerprint, Lengths, Reading
from padless.data.store.reader import Store


class PreparedDataset(Dataset):
    """The examples of a store."""

    is_tokenised = True

    def __init__(self, store: Store, *, keeps_groups_whole: bool) -> None:
        self.inputs, self.keeps_groups_whole = store.inputs, keeps_groups_whole
        self._store, self._lengths = store, Lengths(store)

    def __len__(self) -> int:
        return len(self._store)

    def read(self, indices: np.ndarray) -> Reading:
        records, per_index = self._lengths.at(indices)
        return Reading(self._store.with_columns(self._store.sequences_of(records), indices), records, per_index)

    def locate(self, file: int, first_row: int, last_row: int) -> range:
        return self._store.numbers_of(file, first_row, last_row)

    def fingerprint(self) -> Fingerprint:
        return Fingerprint("prepared", [self._store.digest])

    def lengths(self, *, measure: bool = False) -> Lengths:
        return self._lengths
