"""Estimating the figures of data that is tokenised as it is read, from some of its rows."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from padless.batching.schedule import Schedule
from padless.batching.timeline import Position
from padless.data.dataset import Dataset
from padless.data.examples.encoded import RowLog
from padless.data.lazy import sample_of
from padless.util.json_value import JsonValue
from padless.util.ranges import find_in_runs

ROWS_SAMPLED = 2000  # Of each source. One that has no more is counted exactly.
_STRETCHES_OF_A_STREAM = 40  # Each may need a shard to be read and checked.
_PLACES_AT_ONCE = 1 << 16


class Sample:
    """Some rows of a source, spread through it.

    Attributes:
        counts: What a store of these rows would have.
        estimated_counts: The same, scaled up to the whole source.
        histogram: An estimate of how many of the source's sequences have each length.
        per_row: The mean examples, tokens and trained tokens of a row.
    """

    def __init__(self, dataset: Dataset, *, is_streamed: bool) -> None:
        indices = sample_of(len(dataset), _STRETCHES_OF_A_STREAM if is_streamed else ROWS_SAMPLED, ROWS_SAMPLED)
        row_log, parts = RowLog(), []
        for some in np.array_split(indices, _STRETCHES_OF_A_STREAM):  # A row may be a whole book.
            reading = dataset.read(some)
            row_log.add(reading.row_log or RowLog())
            parts.append(reading.records)
        records, scale = np.concatenate(parts), len(dataset) / len(indices)
        self.inputs, self.counts, self._notes = dataset.inputs, row_log.counts, row_log.notes
        self.estimated_counts = Counter({entry: round(count * scale) for entry, count in self.counts.items()})
        self.histogram = np.bincount(records["length"], minlength=2) * scale
        self.per_row = np.array([len(records), records["length"].sum(), records["trained"].sum()]) / len(indices)

    def notes(self) -> Iterator[dict[str, JsonValue]]:
        """Yield a note on each of these rows that was truncated, dropped or skipped."""
        return ({**note, "file": self.inputs[note["file"]].name} for note in self._notes)


def rows_of_steps(schedule: Schedule, epoch: int) -> Iterator[np.ndarray]:
    """Yield how many rows each step of an epoch takes of each source, as `[steps, sources]`, some steps at a time."""
    source_count = len(schedule.dataset.sources)
    for steps in schedule.timeline.step_ranges(Position(epoch, 0), _PLACES_AT_ONCE):
        places = steps.places[steps.places < schedule.order.filled_places(epoch)]
        sources = np.zeros_like(places)
        if source_count > 1:
            indices, places = schedule.order.at(epoch, places)
            sources = find_in_runs(schedule.dataset.bounds, indices)[0]
        cells = (np.searchsorted(steps.edges, places, "right") - 1) * source_count + sources
        yield np.bincount(cells, minlength=(len(steps.edges) - 1) * source_count).reshape(-1, source_count)


def estimated_step_sizes(schedule: Schedule, samples: Sequence[Sample], epoch: int) -> Iterator[np.ndarray]:
    """Yield a row of 1, samples and tokens for each step of an epoch, some steps at a time."""
    per_row = np.array([sample.per_row[:2] for sample in samples])
    for rows in rows_of_steps(schedule, epoch):
        # The running sums are rounded, so that the errors of rounding do not add up.
        sizes = np.diff(np.cumsum(rows @ per_row, axis=0).round().astype(np.int64), axis=0, prepend=0)
        yield np.column_stack([np.ones(len(sizes), np.int64), sizes])
