"""Checking a loader's data before the model loads: its stores, or else its first rows."""

import numpy as np

from padless.batching.schedule import Schedule
from padless.config.dataset import DatasetConfig, FinetuningConfig
from padless.config.loader import LoaderConfig
from padless.data.examples.encoded import Example, RowLog
from padless.data.warnings import check_weight_fields, missing_weight_field, store_warnings
from padless.util.errors import PadlessError, counted, warn_once

_PLACES_TO_TRY = 1000
_PLACES_TO_FIND_WEIGHT = 20_000


def check_data(schedule: Schedule, config: LoaderConfig) -> list[str]:
    """Refuse data that cannot be trained as the keys say, and return what the user should know of it."""
    dataset, keys = schedule.dataset, config.dataset
    warnings: list[str] = []
    if not dataset.is_tokenised:
        _check_first_rows(schedule, keys, is_evaluation=config.keys.evaluation)
    if dataset.is_tokenised or keys.packing:  # Otherwise rows are met only as they are read.
        check_weight_fields(dataset.stores(), [source.dataset for source in config.sources])
        for store in dataset.stores():
            warnings += store_warnings(store, keys)
            if config.is_padded and store.counts["weighted_replies"]:
                raise weights_need_flat_rows()
    return warnings


def weights_need_flat_rows() -> PadlessError:
    """Return the error for weighted rows in a padded batch."""
    return PadlessError(
        "Some rows or turns have a weight other than 0 and 1, which a padded batch cannot carry to the loss. Use "
        "`collator: padding_free`, or remove those weights."
    )


def _check_first_rows(schedule: Schedule, keys: DatasetConfig, *, is_evaluation: bool) -> None:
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
    if are_left_out and tried < epoch_size:
        return
    cause = f" One was {row_log.notes[0]['fate']}: {row_log.notes[0]['reason']}." if row_log.notes else ""
    rows = f"{counted(tried, 'row')} of {dataset.inputs[0][0].name}"
    if row_log.counts["rows_of_other_side"]:
        side, remedy = ("for training", "Raise") if is_evaluation else ("aside", "Lower")
        cause += f" `holdout` keeps {row_log.counts['rows_of_other_side']:,} of them {side}. {remedy} it, or add rows."
    raise PadlessError(f"There is nothing to {'evaluate' if is_evaluation else 'train on'} in the first {rows}.{cause}")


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
