"""Finds the inputs that `path`, `hf_name` or `rows` names."""

import contextlib
import dataclasses
import glob
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from padless.config.options import Location
from padless.data.sources.arrow import LoadedDataset
from padless.data.sources.document_lists import megatron_index_of
from padless.data.sources.downloads import download, download_split
from padless.data.sources.files import FORMATS, DataFile, format_of
from padless.data.sources.folders import (
    SPLIT_WORDS,
    all_data_files,
    data_among_matches,
    default_split,
    files_of_split,
    files_without_split,
)
from padless.data.sources.mds import MdsFolder, is_mds_folder
from padless.data.sources.memory import input_in_memory
from padless.data.sources.rows import Input
from padless.data.sources.slices import parse_split, take_slice
from padless.data.sources.token_arrays import TokenArray
from padless.data.sources.versions import is_address
from padless.util.errors import PadlessError, briefly, suggest
from padless.util.json_value import JsonValue
from padless.util.secrets import name_without_secrets

# As `hf_name`, these name a file format, and not a data set.
FILE_BUILDERS = ("json", "csv", "text", "parquet", "arrow")

# Arguments of `load_dataset` that do not change the rows of local files.
_HARMLESS_KWARGS = {"cache_dir", "keep_in_memory", "num_proc", "token", "trust_remote_code", "download_mode"}

_Entry = TypeVar("_Entry")
_LONGEST_FILE_NAME = 255  # In bytes, on Linux.


def locate(location: Location) -> list[Input]:
    """Return the inputs that a location names, in the order of their rows. Remote files are downloaded."""
    if location.rows is not None:
        return [input_in_memory(location.rows)]
    if location.hf_name and not is_address(location.hf_name):
        inputs = _from_hf_name(location.hf_name, location)
    else:
        inputs = _from_split(location)
    seen = set()
    for source in inputs:
        real_path = os.path.realpath(source.name)
        if real_path in seen:
            raise PadlessError(f"{source.name} is named twice. To train on it twice, use `sources` with `repeat`.")
        seen.add(real_path)
    return inputs


def _from_split(location: Location) -> list[Input]:
    """Find the inputs under `path`, or under an `hf_name` that is an address, and apply `split` to them."""
    given = location.hf_name or location.path
    paths = [str(path) for path in given] if isinstance(given, list) else [str(given)]
    split = location.split or ("train" if location.hf_name else None)
    if split is None:
        return _from_paths(paths, dataclasses.replace(location, split=None))
    split_name, bounds = parse_split(split)
    inputs = _from_paths(paths, dataclasses.replace(location, split=split_name))
    if not _holds_split(inputs, paths, split_name):
        raise PadlessError(
            f"`split: {split}` names nothing in {inputs[0].name}. Remove it, or name that split's files."
        )
    if bounds is None:
        return inputs
    return take_slice(inputs, bounds, split, location.cache)


def _holds_split(inputs: Sequence[Input], paths: Sequence[str], split: str) -> bool:
    """Return whether the inputs that were found under `paths` can be taken for this split."""
    if split == "train":  # Files that are named one by one are the split `train`, as in `datasets`.
        return True
    input_names = {source.name for source in inputs}
    for name in paths:
        path = Path(name).expanduser()
        if path.is_dir() and str(path) not in input_names:  # The split has chosen among this folder's files.
            return True
    return any(_is_named_for_split(name, split) for name in input_names)


def _is_named_for_split(file: str, split: str) -> bool:
    """Return whether the split, or a synonym of it, is a word in the file's name or is the name of its folder."""
    words: tuple[str, ...] = (split,)
    for synonyms in SPLIT_WORDS.values():
        if split in synonyms:
            words = synonyms
    any_word = "|".join(map(re.escape, words))
    in_file_name = rf"(?<![a-z])({any_word})(?![a-z])[^/]*$"
    as_folder_name = rf"(^|/)({any_word})/[^/]*$"
    return re.search(f"{in_file_name}|{as_folder_name}", file, re.IGNORECASE) is not None


def _from_paths(names: Sequence[str], location: Location) -> list[Input]:
    if not names:
        raise PadlessError("The list of data files is empty.")
    inputs = []
    for name in names:
        inputs += _from_path(name, location)
    return inputs


def _from_path(name: str, location: Location) -> list[Input]:
    """Find the inputs that one address, folder, file or glob pattern names."""
    if is_address(name):
        if location.split and not format_of(Path(urlsplit(name).path)):
            address, local_copy = download_split(name, location.split, location.cache)
            return [_from_file(address, local_copy, location)]
        return [_from_file(name, download(name, location.cache), location)]
    path = Path(name).expanduser()
    if any(len(os.fsencode(part)) > _LONGEST_FILE_NAME for part in path.parts):
        raise PadlessError(f"{briefly(name)} is too long for a path. Save the data in a file, and name that.")
    if path.is_dir():
        return _from_folder(path, location)
    if path.exists():
        return [_from_file(str(path), path, location)]
    if megatron_index_of(Path(f"{path}.bin")):  # Megatron names both of its files by their prefix.
        return _from_path(f"{path}.bin", location)
    matches = data_among_matches(_glob(str(path)), str(path), location)
    if not matches:
        raise PadlessError(f"No file matches {name} (looking from {Path.cwd()}). Check the path.")
    return _from_paths([str(match) for match in matches], location)


def _glob(pattern: str) -> list[Path]:
    # Brackets are more often part of a name than a pattern, so that reading comes first.
    matches = glob.glob(pattern.replace("[", "[[]"), recursive=True) or glob.glob(pattern, recursive=True)
    if "**" in pattern:  # It matches both a folder and the files in it.
        matches = [match for match in matches if os.path.isfile(match)]
    return [Path(match) for match in sorted(matches)]


def _from_file(name: str, path: Path, location: Location) -> Input:
    name = name_without_secrets(name)
    builder_format = "jsonl" if location.hf_name == "json" else location.hf_name
    file_format = location.format or format_of(path) or builder_format
    if file_format is None and (location.dtype or megatron_index_of(path)):
        file_format = "tokens"
    if file_format == "tokens":
        return TokenArray(name, path, location.dtype)
    if file_format is None or file_format not in FORMATS.values():
        raise PadlessError(f"Cannot tell the format of {name}. Set `format`, or use one of {', '.join(FORMATS)}.")
    if not path.is_file():
        raise PadlessError(f"{name} is not a regular file, and must be read more than once. Save it to a file.")
    return DataFile(name, path, file_format, location.reading)


def _from_folder(folder: Path, location: Location) -> list[Input]:
    """Find the inputs in a folder of MDS shards, one that `datasets` has saved, or one of data files."""
    split = None if location.avoids_train_split else location.split
    if (folder / "dataset_dict.json").exists():
        splits = _read_manifest(folder / "dataset_dict.json", lambda manifest: list(manifest["splits"]))
        split = split or default_split(folder, splits, location)
        if split not in splits:
            raise PadlessError(f"Set `split` to one of the splits in {folder}. {suggest(split, splits)}")
    elif not split and not is_mds_folder(folder) and is_mds_folder(folder / "train"):
        splits = sorted(child.name for child in folder.iterdir() if is_mds_folder(child))
        split = default_split(folder, splits, location)
    is_folder_of_split = False
    if split and (folder / split).is_dir():
        folder, is_folder_of_split = folder / split, True
    if is_mds_folder(folder):
        return [MdsFolder(None, str(folder), location.cache, is_hashed=True)]
    if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
        files = _read_manifest(
            folder / "state.json", lambda state: [folder / entry["filename"] for entry in state["_data_files"]]
        )
    elif is_folder_of_split:
        files = all_data_files(folder, location)
    elif split:
        files = files_of_split(folder, split, location)
    else:
        files = files_without_split(folder, location)
    if not files:
        raise PadlessError(f"{folder} holds no data file. Set `format`, or use one of {', '.join(FORMATS)}.")
    return [_from_file(str(file), file, location) for file in files]


def _read_manifest(manifest: Path, read: Callable[[JsonValue], list[_Entry]]) -> list[_Entry]:
    """Return what `read` takes from a JSON file that `datasets` has saved."""
    try:
        return read(json.loads(manifest.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise PadlessError(f"{manifest} is damaged: {error!r}. Save the data set again.") from None


def _from_hf_name(name: str, location: Location) -> list[Input]:
    """Find the inputs that `load_dataset` would read.

    Where they can, local files go to padless's readers, which keep line numbers and infer no types.
    """
    split = location.split or "train"
    if name not in FILE_BUILDERS and not _is_plain_local_path(name):
        return [_load_dataset(name, split, location)]
    split_name, bounds = split, None
    if name not in ("text", "parquet", "arrow"):  # `datasets` infers no types in these, and counts blank lines.
        with contextlib.suppress(PadlessError):  # It also takes more forms, such as a sum of slices.
            split_name, bounds = parse_split(split)
    is_plain_split = re.fullmatch(r"[\w.-]+", split_name) is not None
    has_plain_kwargs = location.hf_kwargs.keys() <= {*_HARMLESS_KWARGS, "data_files", "data_dir"}
    if is_plain_split and has_plain_kwargs:
        paths = _paths_in_hf_kwargs(name, split_name, location.hf_kwargs)
        if paths is not None:
            inputs = _from_paths(paths, dataclasses.replace(location, split=split_name))
            return inputs if bounds is None else take_slice(inputs, bounds, split, location.cache)
    return [_load_without_inferred_types(name, split, location)]


def _load_without_inferred_types(name: str, split: str, location: Location) -> LoadedDataset:
    """Load files with `datasets`, which would turn a cell `007` into 7, and a JSON string `2020-01-01` into a time."""
    import datasets

    loaded = _load_dataset(name, split, location)
    features, builder = loaded.dataset.features, loaded.dataset.info.builder_name
    if "features" in location.hf_kwargs:
        return loaded
    if builder == "csv":
        as_text = datasets.Features({column: datasets.Value("string") for column in features})
        kwargs = {"keep_default_na": False, **location.hf_kwargs, "features": as_text}
        return _load_dataset(name, split, dataclasses.replace(location, hf_kwargs=kwargs))
    if builder == "json":
        for column in location.reading.known_columns:
            if getattr(features.get(column), "dtype", "").startswith(("timestamp", "float")):
                raise PadlessError(
                    f"With this `split` or `hf_kwargs`, `datasets` reads {name}, and rewrites the values of `{column}` "
                    f"as {features[column].dtype}. Name the files with `path`, which keeps values as they are written."
                )
    return loaded


def _paths_in_hf_kwargs(name: str, split: str, kwargs: dict[str, JsonValue]) -> list[str] | None:
    """Return the paths that `data_dir` and `data_files` give for a split, or None if any is on the hub."""
    root = "" if name in FILE_BUILDERS else name
    base = os.path.join(root, kwargs.get("data_dir") or "")
    data_files = kwargs.get("data_files")
    if data_files is None:
        if not base:
            raise PadlessError(f"`hf_name: {name}` needs `hf_kwargs.data_files`. Or name the files with `path`.")
        return [base.rstrip("/")]
    files_by_split = data_files if isinstance(data_files, dict) else {"train": data_files}
    if split not in files_by_split:
        raise PadlessError(f"`hf_kwargs.data_files` has no split `{split}`. {suggest(split, files_by_split)}")
    given = files_by_split[split]
    files = [str(file) for file in given] if isinstance(given, list) else [str(given)]
    if any(file.startswith("hf://") for file in files):
        return None
    return [file if is_address(file) else os.path.join(base, file) for file in files]


def _is_plain_local_path(name: str) -> bool:
    return os.path.exists(name) and not _describes_itself(Path(name))


def _describes_itself(folder: Path) -> bool:
    """Return whether a loading script or a data set card says how to read the folder."""
    if (folder / f"{folder.name}.py").exists():
        return True
    card = folder / "README.md"
    return card.is_file() and b"\nconfigs:" in card.read_bytes()


def _load_dataset(name: str, split: str, location: Location) -> LoadedDataset:
    import datasets

    kwargs = dict(location.hf_kwargs)
    if location.safe_load:
        kwargs["trust_remote_code"] = False
    if kwargs.get("streaming"):
        raise PadlessError("Remove `hf_kwargs.streaming`: an order needs a known length. Stream MDS with `remote`.")
    try:
        return LoadedDataset(f"{name}:{split}", datasets.load_dataset(name, split=split, **kwargs))
    except Exception as error:
        raise PadlessError(f"`datasets` cannot load split `{split}` of {name}: {error.__cause__ or error}") from error
