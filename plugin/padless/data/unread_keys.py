"""Keys that only some kinds of input read. One that is set where none does gets a warning."""

from collections.abc import Callable, Sequence

from padless.config.dataset import DatasetConfig
from padless.data.sources.arrow import LoadedDataset
from padless.data.sources.files import DataFile
from padless.data.sources.rows import Input
from padless.data.sources.slices import Sliced
from padless.data.sources.token_arrays import TokenArray
from padless.util.errors import warn_once

_TEXT_FORMATS = ("jsonl", "json", "csv", "tsv", "text")


def _has_format(file: Input, *formats: str) -> bool:
    return isinstance(file, DataFile) and file.format in formats


def _reads_dtype(file: Input) -> bool:
    return isinstance(file, TokenArray) and not (file.has_header and file.open().dtype != file.dtype)


_READS_KEY: dict[str, Callable[[Input], bool]] = {
    "format": lambda file: isinstance(file, DataFile | TokenArray),
    "encoding": lambda file: _has_format(file, *_TEXT_FORMATS),
    "delimiter": lambda file: _has_format(file, "csv", "tsv"),
    "document": lambda file: _has_format(file, "text"),
    "lazy": lambda file: _has_format(file, *_TEXT_FORMATS),
    "dtype": _reads_dtype,
    "text_field": lambda file: not (isinstance(file, TokenArray) or _has_format(file, "text")),
    "on_bad_row": lambda file: not isinstance(file, TokenArray),
    "token_encoding_type": lambda file: not (isinstance(file, TokenArray) or _has_format(file, *_TEXT_FORMATS)),
    "safe_load": lambda file: isinstance(file, LoadedDataset),
}


def warn_of_unread_keys(sources: Sequence[tuple[DatasetConfig, Sequence[Input]]]) -> None:
    """Warn of each key that is set to no effect. A value that several sources have need only be read by one."""
    for key, reads_key in _READS_KEY.items():
        inputs_by_value: dict[object, list[Input]] = {}
        for dataset, inputs in sources:
            field = type(dataset).model_fields.get(key)
            if field is None or getattr(dataset, key) == field.default:
                continue
            if key == "text_field" and dataset.preprocessing_fn:  # It names the field that the user's function gets.
                continue
            inputs_by_value.setdefault(getattr(dataset, key), []).extend(inputs)
        for inputs in inputs_by_value.values():
            if not any(reads_key(given.whole if isinstance(given, Sliced) else given) for given in inputs):
                warn_once(f"`{key}` has no effect on {inputs[0].name}.")
