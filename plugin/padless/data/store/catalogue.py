"""The sequences of several stores, numbered through them all."""

from collections.abc import Iterable, Sequence

import numpy as np

from padless.data.examples.encoded import RECORD, Example
from padless.data.sources.rows import Input
from padless.data.store.reader import Store
from padless.util.ranges import bounds_of, find_in_runs


class Catalogue:
    def __init__(self, stores: Sequence[Store]) -> None:
        self.stores = stores
        self.bounds = bounds_of([len(store) for store in stores])

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def records(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The source and the record of each."""
        sources, own = find_in_runs(self.bounds, numbers)
        if len(self.stores) == 1:
            return sources, self.stores[0].records_of(own)
        records = np.empty(len(numbers), RECORD)
        for source in np.unique(sources).tolist():
            records[sources == source] = self.stores[source].records_of(own[sources == source])
        return sources, records

    def lengths(self, numbers: np.ndarray) -> np.ndarray:
        return self.records(numbers)[1]["length"].astype(np.int64)

    def read(self, numbers: np.ndarray) -> tuple[list[Example], list[int], np.ndarray]:
        """The tokens, the source and the record of each."""
        if len(self.stores) == 1:
            records = self.stores[0].records_of(numbers)
            return self.stores[0].sequences_of(records), [0] * len(numbers), records
        sources, records = self.records(numbers)
        found = {each: iter(self.stores[each].sequences_of(records[sources == each])) for each in set(sources.tolist())}
        return [next(found[source]) for source in sources.tolist()], sources.tolist(), records

    def tokens(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An array that holds these sequences, and where each starts. For stores that hold their own tokens."""
        sources, records = self.records(numbers)
        arrays = [store.tokens_for(records[sources == source]) for source, store in enumerate(self.stores)]
        starts = records["offset"].astype(np.int64)
        if len(arrays) == 1:
            return arrays[0], starts
        spans = zip(sources.tolist(), starts.tolist(), (starts + records["length"]).tolist(), strict=True)
        pieces = [arrays[source][start:end] for source, start, end in spans]
        return np.concatenate([arrays[0][:0], *pieces]), bounds_of(records["length"])[:-1]

    def numbers_of(self, wanted: Iterable[tuple[int, Input, int, int]]) -> np.ndarray:
        """The sequences made from runs of rows, each given by its source, input, first row and last row."""
        found = [np.empty(0, np.int64)]
        for source, file, first, last in wanted:
            store = self.stores[source]
            own = store.numbers_of(store.inputs.index(file), first, last)
            found.append(self.bounds[source] + np.arange(own.start, own.stop))
        return np.concatenate(found)
