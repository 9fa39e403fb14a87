"""MDS streams, which share one cache of shards."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from padless.config.dataset import DatasetConfig
from padless.data.concat import ConcatDataset
from padless.data.dataset import Dataset, Fingerprint, Lengths, Reading
from padless.data.examples.encoder import Encoder
from padless.data.lazy import LazyDataset
from padless.data.sources.streams import StreamRows
from padless.util.errors import PadlessError
from padless.util.ranges import bounds_of

_SHARDS_SAMPLED, _ROWS_SAMPLED = 4, 1000


class MeasuredStream(Dataset):
    """A stream whose lengths are known, so that its indices are examples, which can be packed."""

    def __init__(self, rows: LazyDataset) -> None:
        lengths = rows.lengths(measure=True)
        assert lengths is not None
        self._rows, self._store = rows, lengths.store
        self.inputs, self.keeps_groups_whole = rows.inputs, rows.keeps_groups_whole

    def __len__(self) -> int:
        return len(self._store)

    def read(self, indices: np.ndarray) -> Reading:
        records, per_index = self.lengths().at(indices)
        rows = self._rows.read(records["row"] - 1)
        span = ["row", "start", "length"]
        by_span = dict(zip(rows.records[span].tolist(), rows.examples, strict=True))
        try:
            return Reading([by_span[wanted] for wanted in records[span].tolist()], records, per_index)
        except KeyError as error:
            raise PadlessError(
                f"{self.inputs[0].name}, row {error.args[0][0]}: It has changed since its length was measured. Delete "
                f"{self._store.folder}, and run `padless prepare` again."
            ) from None

    def locate(self, file: int, first_row: int, last_row: int) -> range:
        return self._store.numbers_of(file, first_row, last_row)

    def fingerprint(self) -> Fingerprint:
        return self._rows.fingerprint()

    def lengths(self, *, measure: bool = False) -> Lengths:
        return Lengths(self._store)


class Streams(ConcatDataset):
    """The streams of a loader. `may_download` allows a pass over remote data, for the lengths that packing needs."""

    def __init__(
        self, names: Sequence[str], config: DatasetConfig, rows: StreamRows, encoder: Encoder, *, may_download: bool
    ) -> None:
        self._config, self.rows = config, rows
        datasets = [LazyDataset(reader, encoder) for reader in rows.readers()]
        remote = [folder.name for folder in rows.inputs if folder.remote]
        if config.packing and remote and not may_download and not all(dataset.lengths() for dataset in datasets):
            raise PadlessError(
                f"`packing: true` needs the lengths of {remote[0]}, and {config.cache} does not have them. "
                "Run `padless prepare CONFIG` once, which gets them in one pass, or turn packing off."
            )
        self._rows_of_streams = datasets
        super().__init__(names, [MeasuredStream(dataset) for dataset in datasets] if config.packing else datasets)
        self._first_rows = bounds_of([len(dataset) for dataset in datasets])

    @cached_property
    def tokens_per_row(self) -> list[float]:
        """An estimate of each stream's mean tokens in a row. It is the same whether or not all lengths are known."""
        return [dataset.tokens_per_row(_SHARDS_SAMPLED, _ROWS_SAMPLED) for dataset in self._rows_of_streams]

    def start(self, role: str) -> None:
        self.rows.use_cache(self._config.cache, self._config.cache_limit, role)

    def prefetch(self, upcoming: Callable[[], np.ndarray]) -> None:
        indices = upcoming()
        if self._config.packing:
            streams, records, _ = self.records(indices)
            indices = self._first_rows[streams] + records["row"] - 1
        self.rows.prefetch(indices)
