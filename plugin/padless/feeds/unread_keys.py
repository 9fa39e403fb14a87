"""Keys that only some kinds of input read. One that is set where none does gets a notice."""

from collections.abc import Callable, Sequence

from padless.config.dataset import DatasetConfig
from padless.data.sources.arrow import LoadedDataset
from padless.data.sources.files import DataFile
from padless.data.sources.rows import Input
from padless.data.sources.slices import Sliced
from padless.data.sources.token_arrays import TokenArray
from padless.util.errors import warn_once

_TEXT_FORMATS = ("jsonl", "json", "csv", "tsv", "text")


def _has_format(*formats: str) -> Callable[[Input], bool]:
    return lambda each: isinstance(each, DataFile) and each.format in formats


_READERS: dict[str, Callable[[Input], bool]] = {
    "format": lambda each: isinstance(each, DataFile | TokenArray),
    "encoding": _has_format(*_TEXT_FORMATS),
    "delimiter": _has_format("csv", "tsv"),
    "document": _has_format("text"),
    "lazy": _has_format(*_TEXT_FORMATS),
    "dtype": lambda each: isinstance(each, TokenArray) and not (each.has_header and each.open().dtype != each.dtype),
    "text_field": lambda each: not (isinstance(each, TokenArray) or _has_format("text")(each)),
    "on_bad_row": lambda each: not isinstance(each, TokenArray),
    "token_encoding_type": lambda each: not (isinstance(each, TokenArray) or _has_format(*_TEXT_FORMATS)(each)),
    "safe_load": lambda each: isinstance(each, LoadedDataset),
}


def notice_unread_keys(sources: Sequence[tuple[DatasetConfig, Sequence[Input]]]) -> None:
    """A value that several sources have need only be read by one."""
    for key, reads in _READERS.items():
        inputs_by_value: dict[object, list[Input]] = {}
        for dataset, inputs in sources:
            field = type(dataset).model_fields.get(key)
            is_for_the_user = key == "text_field" and dataset.preprocessing_fn  # It names the field of plain text.
            if field and not is_for_the_user and (value := getattr(dataset, key)) != field.default:
                inputs_by_value.setdefault(value, []).extend(inputs)
        for inputs in inputs_by_value.values():
            if not any(reads(each.whole if isinstance(each, Sliced) else each) for each in inputs):
                warn_once(f"`{key}` has no effect on {inputs[0].name}.")
