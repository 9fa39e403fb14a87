"""Data that is tokenised as it is read: files with `lazy: true`, and streams."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from padless.data.dataset import Dataset, Fingerprint, Lengths, Reading
from padless.data.examples.encoded import RECORD, Example, RowLog
from padless.data.examples.encoder import Encoder
from padless.data.sources.mds import is_same_content
from padless.data.sources.rows import Input, Row
from padless.data.store.prepare import Preparation
from padless.data.store.reader import Store
from padless.util.disk import digest, remembered
from padless.util.ranges import expand

PREPROCESSING_VALUES = "arguments and values of `preprocessing_fn`"
_ROW_BITS = 40  # A file and a row make one number that sorts as the two do.


def sample_of(size: int, stretches: int, rows: int) -> np.ndarray:
    """Return about `rows` indices below `size`, or all if that is no more. They lie in stretches, as shards do."""
    if size <= rows:
        return np.arange(size)
    length, edges = rows // stretches, np.arange(stretches + 1) * size // stretches
    # Steps of the golden ratio spread the stretches evenly, and fall in with no pattern of the data.
    phases = (np.arange(stretches) * 0.6180339887 + 0.5) % 1
    starts = edges[:-1] + (phases * (np.diff(edges) - length + 1)).astype(np.int64)
    return (starts[:, None] + np.arange(length)).ravel()


class RowReader(Protocol):
    """Random access to the rows of one source, which are indexed from 0 through all its files."""

    @property
    def inputs(self) -> Sequence[Input]: ...

    @property
    def content(self) -> Sequence[object]:
        """Checksums of the data."""

    def shard_content(self) -> dict[str, str]:
        """Return checksums of the shards, where `content` covers only their index."""

    def __len__(self) -> int: ...

    def locate(self, file: int, first_row: int, last_row: int) -> range:
        """Return the indices of these rows of a file."""

    def files_and_rows(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the file and the row number of each index."""

    def fetch(self, indices: np.ndarray) -> list[tuple[int, Row]]:
        """Return the file and the row of each index."""


class LazyDataset(Dataset):
    """A dataset whose indices are rows."""

    def __init__(self, reader: RowReader, encoder: Encoder) -> None:
        self._reader, self._encoder = reader, encoder
        self.inputs, self.keeps_groups_whole = reader.inputs, encoder.config.keeps_groups_whole
        self._lengths: Lengths | None = None

    def __len__(self) -> int:
        return len(self._reader)

    def read(self, indices: np.ndarray) -> Reading:
        fetched = self._reader.fetch(indices)
        rows_by_file: dict[int, dict[int, Row]] = defaultdict(dict)
        for file, row in fetched:
            rows_by_file[file][row[0]] = row
        row_log = RowLog()
        pieces: dict[tuple[int, int], list[tuple[Example, tuple[int, ...]]]] = defaultdict(list)
        for file in sorted(rows_by_file):
            encoded = self._encoder.encode_and_trace(list(rows_by_file[file].values()), file, self.inputs[file].name)
            row_log.add(encoded.row_log)
            row_numbers, records = encoded.records["row"].tolist(), encoded.records.tolist()
            for row_number, example, record in zip(row_numbers, encoded.sequences(), records, strict=True):
                pieces[file, row_number].append((example, record))
        by_index = [pieces[file, row[0]] for file, row in fetched]
        return Reading(
            [example for row_pieces in by_index for example, _ in row_pieces],
            np.array([record for row_pieces in by_index for _, record in row_pieces], RECORD),
            np.array([len(row_pieces) for row_pieces in by_index], np.int64),
            row_log,
        )

    def locate(self, file: int, first_row: int, last_row: int) -> range:
        return self._reader.locate(file, first_row, last_row)

    def tokens_per_row(self, stretches: int, rows: int) -> float:
        """Estimate the mean tokens of a row from a `sample_of` so many rows. The cache keeps the answer."""

        def measure() -> float:
            indices = sample_of(len(self), stretches, rows)
            return float(self.read(indices).records["length"].sum() / len(indices))

        rules = [self._encoder.tokenizer.digest, self._encoder.rules_version, self._encoder.config.token_options()]
        name = digest([self.fingerprint(), rules, stretches, rows])
        return remembered(self._encoder.config.cache / "samples" / f"{name}.json", measure)

    def fingerprint(self) -> Fingerprint:
        config = self._encoder.config
        options = config.token_options()
        options.pop("on_bad_row", None)  # It may be set at a resume, to get past a bad row.
        options.pop("chat_template", None)  # It may be a path, and the template's text is counted below.
        # An earlier checkpoint has none of these, and may need them to resume.
        later_options = {name: getattr(config, name) for name in ("ignore_fields", "special_tokens")}
        for name in (*later_options, "holdout_by"):
            options.pop(name, None)
        rules = [options, self._encoder.chat_template_text, self._encoder.preprocessing.own_digest()]
        if self._encoder.preprocessing.is_code:
            later_options[PREPROCESSING_VALUES] = self._encoder.preprocessing.values_digest()
        return Fingerprint(
            "streamed" if config.is_streamed else "lazy",
            self._reader.content,
            {"templates and options": digest(rules), **later_options},
            self._reader.shard_content(),
        )

    def lengths(self, *, measure: bool = False) -> Lengths | None:
        if self._lengths is None and (measure or self._preparation.is_done()):
            store = self._preparation.open()
            self._is_of_present_shards(self._preparation)
            self._lengths = _RowLengths(store, self._reader)
        return self._lengths

    @cached_property
    def _preparation(self) -> Preparation:
        """The maker of a store that has the lengths, but not the tokens."""
        preparation = Preparation(self.inputs, self._encoder, keeps_tokens=False)
        if preparation.is_done() and not self._is_of_present_shards(preparation):
            return Preparation(self.inputs, self._encoder, keeps_tokens=False, variant=self._reader.shard_content())
        return preparation

    def _is_of_present_shards(self, preparation: Preparation) -> bool:
        """A store of lengths is named by the index of its shards, so the first content that it meets is noted."""
        content = self._reader.shard_content()
        if not content:
            return True
        return is_same_content(remembered(preparation.folder.with_suffix(".of"), lambda: content), content)


class _RowLengths(Lengths):
    """Finds the examples of a row in a store of lengths."""

    def __init__(self, store: Store, reader: RowReader) -> None:
        super().__init__(store)
        self._reader = reader

    @cached_property
    def _row_keys(self) -> np.ndarray:
        records = self.store.records
        return (records["file"].astype(np.int64) << _ROW_BITS) + records["row"]

    def at(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        files, rows = self._reader.files_and_rows(indices)
        keys = (files << _ROW_BITS) + rows
        first = np.searchsorted(self._row_keys, keys, "left")
        per_index = np.searchsorted(self._row_keys, keys, "right") - first
        row_of_example, offsets = expand(per_index)
        return self.store.records_of(first[row_of_example] + offsets), per_index
