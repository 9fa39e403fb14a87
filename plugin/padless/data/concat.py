"""The datasets of a loader's sources, end to end."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from padless.data.dataset import Dataset, Lengths, Reading
from padless.data.examples.encoded import RECORD, RowLog
from padless.data.sources.rows import Input
from padless.data.store.reader import Store
from padless.util.errors import PadlessError
from padless.util.ranges import bounds_of, find_in_runs

_INDICES_IN_A_SCAN = 1024


class ConcatDataset:
    """Named datasets, indexed through them all. An order picks such indices."""

    def __init__(self, names: Sequence[str], sources: Sequence[Dataset]) -> None:
        self.names, self.sources = list(names), list(sources)
        self.bounds = bounds_of([len(source) for source in sources])
        self.inputs: list[Sequence[Input]] = [source.inputs for source in sources]
        self.is_tokenised = all(source.is_tokenised for source in sources)
        self.keeps_groups_whole = any(source.keeps_groups_whole for source in sources)

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def start(self, role: str) -> None:
        """Get ready to serve `training` or `evaluation`. All ranks call this together. Local data needs nothing."""

    def prefetch(self, upcoming: Callable[[], np.ndarray]) -> None:
        """Begin to download what lies at the indices that will soon be read. Local data does not ask for them."""

    def read(self, indices: np.ndarray) -> tuple[list[int], Reading]:
        """Return the source of each example at these indices, and the examples."""
        if len(self.sources) == 1:
            reading = self.sources[0].read(indices)
            return [0] * len(reading.examples), reading
        source_of_index, local = find_in_runs(self.bounds, indices)
        readings = {
            source: self.sources[source].read(local[source_of_index == source])
            for source in np.unique(source_of_index).tolist()
        }
        parts = {source: (reading.records, reading.per_index) for source, reading in readings.items()}
        sources, records, per_index = _interleave(source_of_index, parts)
        queues = {source: iter(reading.examples) for source, reading in readings.items()}
        row_log = None
        for reading in readings.values():
            if reading.row_log:
                row_log = row_log or RowLog()
                row_log.add(reading.row_log)
        examples = [next(queues[source]) for source in sources.tolist()]
        return sources.tolist(), Reading(examples, records, per_index, row_log)

    def scan(self) -> Iterator[np.ndarray]:
        """Yield every index once, in the order of the files, some at a time."""
        for first in range(0, len(self), _INDICES_IN_A_SCAN):
            yield np.arange(first, min(first + _INDICES_IN_A_SCAN, len(self)))

    def locate(self, source: int, file: int, first_row: int, last_row: int) -> np.ndarray:
        """Return the indices that hold these rows of a source's file."""
        local = self.sources[source].locate(file, first_row, last_row)
        return self.bounds[source] + np.arange(local.start, local.stop)

    def known_stores(self) -> list[Store] | None:
        """Return the store of each source, if all lengths are known."""
        lengths = [source.lengths() for source in self.sources]
        stores = [known.store for known in lengths if known]
        return stores if len(stores) == len(lengths) else None

    def stores(self) -> list[Store]:
        """Return the store of each source, after a pass over the data where that is needed."""
        return [self._lengths(source).store for source in range(len(self.sources))]

    def records(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the sources, `records` and `per_index` that reading these indices would give, from the lengths."""
        if len(self.sources) == 1:
            records, per_index = self._lengths(0).at(indices)
            return np.zeros(len(records), np.int64), records, per_index
        source_of_index, local = find_in_runs(self.bounds, indices)
        parts = {
            source: self._lengths(source).at(local[source_of_index == source])
            for source in np.unique(source_of_index).tolist()
        }
        return _interleave(source_of_index, parts)

    def tokens(self, sources: np.ndarray, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return an array that holds these examples, and where each starts in it. The stores must hold the tokens."""
        starts = records["offset"].astype(np.int64)
        if len(self.sources) == 1:
            return self._lengths(0).store.tokens_for(records), starts
        arrays = [store.tokens_for(records[sources == source]) for source, store in enumerate(self.stores())]
        spans = zip(sources.tolist(), starts.tolist(), (starts + records["length"]).tolist(), strict=True)
        pieces = [arrays[source][start:end] for source, start, end in spans]
        return np.concatenate([arrays[0][:0], *pieces]), bounds_of(records["length"])[:-1]

    def _lengths(self, source: int) -> Lengths:
        lengths = self.sources[source].lengths(measure=True)
        if lengths is None:
            raise PadlessError(f"This needs the lengths of `{self.names[source]}`, which its dataset does not give.")
        return lengths


def _interleave(
    source_of_index: np.ndarray, parts: dict[int, tuple[np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Put each source's `records` and `per_index` back in the order of the indices, and add each record's source."""
    per_index = np.empty(len(source_of_index), np.int64)
    for source, (_, counts) in parts.items():
        per_index[source_of_index == source] = counts
    sources = np.repeat(source_of_index, per_index)
    records = np.empty(len(sources), RECORD)
    for source, (part, _) in parts.items():
        records[sources == source] = part
    return sources, records, per_index
