"""The sequences of several stores, numbered through them all."""

from collections.abc import Iterable, Sequence

import numpy as np

from padless.examples.encoded import RECORD, Seq
from padless.sources.rows import Input
from padless.store.reader import Store
from padless.util.ranges import bounds_of, find_in_runs


class Catalogue:
    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores = stores
        self.bounds = bounds_of([len(store) for store in stores])

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def records(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The source and the record of each."""
        sources, own = find_in_runs(self.bounds, numbers)
        if len(self._stores) == 1:
            return sources, self._stores[0].records_of(own)
        records = np.empty(len(numbers), RECORD)
        for source in np.unique(sources).tolist():
            records[sources == source] = self._stores[source].records_of(own[sources == source])
        return sources, records

    def lengths(self, numbers: np.ndarray) -> np.ndarray:
        return self.records(numbers)[1]["length"].astype(np.int64)

    def sequences(self, numbers: np.ndarray) -> tuple[list[Seq], list[int]]:
        """The tokens and the source of each."""
        if len(self._stores) == 1:
            return self._stores[0].sequences(numbers), [0] * len(numbers)
        sources, own = find_in_runs(self.bounds, numbers)
        found = {each: iter(self._stores[each].sequences(own[sources == each])) for each in set(sources.tolist())}
        return [next(found[source]) for source in sources.tolist()], sources.tolist()

    def tokens(self, numbers: np.ndarray) -> list[np.ndarray]:
        """Of stores that hold their own. It is quicker than `sequences`."""
        sources, records = self.records(numbers)
        arrays = [store.tokens_for(records[sources == source]) for source, store in enumerate(self._stores)]
        starts = records["offset"]
        spans = zip(sources.tolist(), starts.tolist(), (starts + records["length"]).tolist(), strict=True)
        return [arrays[source][start:end] for source, start, end in spans]

    def numbers_of(self, wanted: Iterable[tuple[int, Input, int, int]]) -> np.ndarray:
        """The sequences made from runs of rows, each given by its source, input, first row and last row."""
        found = [np.empty(0, np.int64)]
        for source, file, first, last in wanted:
            store = self._stores[source]
            own = store.numbers_of(store.inputs.index(file), first, last)
            found.append(self.bounds[source] + np.arange(own.start, own.stop))
        return np.concatenate(found)
