"""Refusing an evaluation that `holdout` was meant to keep apart from training, and does not."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from padless.config.dataset import DatasetConfig
from padless.config.loader import LoaderConfig
from padless.data.concat import ConcatDataset
from padless.data.examples.holdout import fields_hashed
from padless.data.examples.preprocessing import Preprocessing
from padless.data.sources import memory
from padless.data.sources.rows import Input
from padless.data.sources.slices import Sliced
from padless.util.errors import PadlessError


class ReadFiles(NamedTuple):
    """The files of one source, with the keys that it reads them by."""

    keys: DatasetConfig
    inputs: Sequence[Input]


def files_of(config: LoaderConfig, dataset: ConcatDataset) -> list[ReadFiles]:
    """Return the files of each of a loader's present sources. Its streams all have the same keys."""
    keys = (
        [config.dataset] * len(dataset.inputs)
        if config.dataset.is_streamed
        else [source.dataset for source in config.sources]
    )
    return [ReadFiles(source_keys, inputs) for source_keys, inputs in zip(keys, dataset.inputs, strict=False)]


def check_holdout(training: Sequence[ReadFiles], evaluation: Sequence[ReadFiles], name: str) -> None:
    """Refuse the evaluation with this name if its `holdout` does not match that of training on the same rows."""
    for trained in training:
        for evaluated in evaluation:
            if trained.keys.holdout is None and evaluated.keys.holdout is None:
                continue
            file = next(common_files(trained.inputs, evaluated.inputs), None)
            if file and (fault := _mismatch(trained.keys, evaluated.keys)):
                raise PadlessError(f"{name} would be evaluated on training rows, since both read {file} and {fault}")


def common_files(first: Sequence[Input], second: Sequence[Input]) -> Iterator[str]:
    """Yield the names of the files of which both read some of the same rows."""
    rows_by_path = {_place_of(file): _rows_read(file) for file in first}
    for file in second:
        if other_rows := rows_by_path.get(_place_of(file)):
            rows = _rows_read(file)
            if max(rows[0], other_rows[0]) <= min(rows[1], other_rows[1]):
                yield file.name


def _place_of(file: Input) -> object:
    """Rows in memory all have one name, so their content tells them apart."""
    return file.identity if file.name == memory.NAME and not file.paths else os.path.realpath(file.name)


def _rows_read(file: Input) -> tuple[float, float]:
    return (file.first, file.last) if isinstance(file, Sliced) else (1, math.inf)


def _mismatch(trained: DatasetConfig, evaluated: DatasetConfig) -> str | None:
    if trained.holdout is None or evaluated.holdout is None:
        side = "evaluation" if trained.holdout is None else "training"
        return f"only {side} has `holdout`. Give both `holdout: {trained.holdout or evaluated.holdout}`."
    if evaluated.holdout > trained.holdout:
        return f"its `holdout` is larger than that of training. Give both `holdout: {trained.holdout}`."
    if _what_is_hashed(trained) != _what_is_hashed(evaluated):
        return "they hash different fields for `holdout`. Name the same fields in `holdout_by`, for both."
    return None


def _what_is_hashed(keys: DatasetConfig) -> object:
    if keys.holdout_by:
        return keys.holdout_by if keys.holdout_by == "all" else sorted(keys.holdout_by)
    return fields_hashed(keys), Preprocessing(keys.preprocessing_fn).own_digest()
