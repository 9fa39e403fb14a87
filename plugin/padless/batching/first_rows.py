"""Trying the first rows of data that is tokenised as it is read, so that a fault shows before the model loads."""

import numpy as np

from padless.batching.schedule import Schedule
from padless.config.dataset import DatasetConfig, FinetuningConfig
from padless.data.examples.encoded import Example, RowLog
from padless.data.warnings import missing_weight_field
from padless.util.errors import PadlessError, counted, warn_once

_PLACES_TO_TRY = 1000
_PLACES_TO_FIND_WEIGHT = 20_000


def check_first_rows(schedule: Schedule, keys: DatasetConfig) -> None:
    """Read up to the first row that gives an example. Refuse data that has a wrong field, or nothing to train on."""
    dataset, epoch_size, row_log = schedule.dataset, schedule.order.size(0), RowLog()
    tried = min(_PLACES_TO_TRY, epoch_size)
    for place in range(tried):
        sources, reading = dataset.read(schedule.order.at(0, np.array([place])).indices)
        if reading.examples:
            if keys.is_streamed and not keys.packing:
                name = dataset.inputs[sources[0]][0].name
                _warn_of_long_row(reading.examples, name, schedule.batch_size, keys.max_seq_len)
            _check_weight_field(schedule, keys)
            return
        row_log.add(reading.row_log or RowLog())
    are_left_out = row_log.counts["rows_of_other_side"] or row_log.counts["filtered_rows"]
    if are_left_out and not row_log.notes and tried < epoch_size:
        return
    cause = f" One was {row_log.notes[0]['fate']}: {row_log.notes[0]['reason']}." if row_log.notes else ""
    rows = f"{counted(tried, 'row')} of {dataset.inputs[0][0].name}"
    raise PadlessError(f"There is nothing to train on in the first {rows}.{cause}")


def _check_weight_field(schedule: Schedule, keys: DatasetConfig) -> None:
    """Read up to the first row that has `weight_field`, and refuse data in which none turns up."""
    if not isinstance(keys, FinetuningConfig) or not keys.weight_field or keys.packing:  # Packed data has a store.
        return
    dataset, epoch_size = schedule.dataset, schedule.order.size(0)
    end, first = min(_PLACES_TO_FIND_WEIGHT, epoch_size), 0
    while first < end:
        places = np.arange(first, min(2 * first + 1, first + _PLACES_TO_TRY, end))
        _, reading = dataset.read(schedule.order.at(0, places).indices)
        if reading.row_log and reading.row_log.counts["rows_with_weight"]:
            return
        first += len(places)
    name = dataset.inputs[0][0].name
    raise missing_weight_field(keys.weight_field, name if end == epoch_size else f"the first {end:,} rows of {name}")


def _warn_of_long_row(examples: list[Example], name: str, batch_size: int, max_seq_len: int) -> None:
    tokens = sum(len(example.tokens) for example in examples)
    if len(examples) > 1 and tokens > max_seq_len:
        warn_once(
            f"A row of {name} has {tokens:,} tokens, which are all trained. A step of such rows has "
            f"{batch_size * tokens:,}, where Foundry cuts each to `max_seq_len` and has {batch_size * max_seq_len:,}. "
            "Set `packing: true` for steps of that size."
        )
