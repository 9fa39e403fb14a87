"""Finds the inputs that `path` or `hf_name` names."""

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
from padless.data.sources.downloads import download, download_split
from padless.data.sources.files import FORMATS, DataFile, format_of
from padless.data.sources.mds import MdsFolder, is_mds_folder
from padless.data.sources.rows import Input
from padless.data.sources.slices import parse_split, take_slice
from padless.data.sources.token_arrays import TokenArray, sidecar_of
from padless.data.sources.versions import is_address
from padless.util.errors import PadlessError, counted, suggest, warn_once
from padless.util.json_value import JsonValue

# As `hf_name`, these name a file format, and not a data set.
FILE_BUILDERS = ("json", "csv", "text", "parquet", "arrow")

# Arguments of `load_dataset` that do not change the rows of local files.
_HARMLESS_KWARGS = {"cache_dir", "keep_in_memory", "num_proc", "token", "trust_remote_code", "download_mode"}
_SPLIT_SYNONYMS = (("validation", "valid", "val", "dev"), ("test", "testing", "eval", "evaluation"))
_NOT_DATA = re.compile(r"[._]|~\$|(readme|licen[cs]e)(\.md|\.txt)?$", re.IGNORECASE)

_Entry = TypeVar("_Entry")


def locate(location: Location) -> list[Input]:
    """Return the inputs that a location names, in the order of their rows. Remote files are downloaded."""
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
    for synonyms in _SPLIT_SYNONYMS:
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
    if path.is_dir():
        return _from_folder(path, location)
    if path.exists():
        return [_from_file(str(path), path, location)]
    matches = _glob(str(path))
    if not matches:
        raise PadlessError(f"No file matches {name} (looking from {Path.cwd()}). Check the path.")
    return _from_paths([str(match) for match in matches], location)


def _glob(pattern: str) -> list[Path]:
    # Brackets are more often part of a name than a pattern, so that reading comes first.
    matches = glob.glob(pattern.replace("[", "[[]"), recursive=True) or glob.glob(pattern, recursive=True)
    if "**" in pattern:  # It matches both a folder and the files in it.
        matches = [match for match in matches if os.path.isfile(match)]
    return _without_sidecars([Path(match) for match in sorted(matches)])


def _from_file(name: str, path: Path, location: Location) -> Input:
    builder_format = "jsonl" if location.hf_name == "json" else location.hf_name
    file_format = location.format or format_of(path) or builder_format
    if file_format is None and location.dtype:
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
    if (folder / "dataset_dict.json").exists():
        splits = _read_manifest(folder / "dataset_dict.json", lambda manifest: list(manifest["splits"]))
        if location.split not in splits:
            raise PadlessError(f"Set `split` to one of the splits in {folder}. {suggest(location.split, splits)}")
    if location.split and (folder / location.split).is_dir():
        folder = folder / location.split
        location = dataclasses.replace(location, split=None)
    if is_mds_folder(folder):
        return [MdsFolder(None, str(folder), location.cache, is_hashed=True)]
    if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
        files = _read_manifest(
            folder / "state.json", lambda state: [folder / entry["filename"] for entry in state["_data_files"]]
        )
    elif location.split:
        files = _files_of_split(folder, location.split)
    else:
        files = _data_files_in(folder, location)
    if not files:
        raise PadlessError(f"{folder} holds no data file. Set `format`, or use one of {', '.join(FORMATS)}.")
    return [_from_file(str(file), file, location) for file in files]


def _read_manifest(manifest: Path, read: Callable[[JsonValue], list[_Entry]]) -> list[_Entry]:
    """Return what `read` takes from a JSON file that `datasets` has saved."""
    try:
        return read(json.loads(manifest.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise PadlessError(f"{manifest} is damaged: {error!r}. Save the data set again.") from None


def _data_files_in(folder: Path, location: Location) -> list[Path]:
    """Return the data files under a folder, at any depth, and warn of the other files."""
    files = []
    for root, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        files += [Path(root, name) for name in names if not name.startswith(".")]
    files = _without_sidecars(sorted(files))
    data_files = [file for file in files if _is_data(file, location.format)]
    if left_out := sorted(set(files) - set(data_files)):
        warn_once(f"Not read as data: {counted(len(left_out), 'file')} in {folder}, such as {left_out[0].name}.")
    return data_files


def _is_data(file: Path, given_format: str | None = None) -> bool:
    has_format = bool(given_format or format_of(file))
    return has_format and not _NOT_DATA.match(file.name)


def _without_sidecars(files: list[Path]) -> list[Path]:
    sidecars = {sidecar_of(file) for file in files if file.suffix.lower() in (".npy", ".bin")}
    return [file for file in files if file not in sidecars]


def _files_of_split(folder: Path, split: str) -> list[Path]:
    """Return the files that `load_dataset` would take for this split."""
    from datasets.data_files import DataFilesList, get_data_patterns

    base = str(folder.resolve())
    try:
        patterns = get_data_patterns(base)
    except FileNotFoundError:
        return []
    if split not in patterns:
        raise PadlessError(f"{folder} has no split `{split}`. {suggest(split, map(str, patterns))}")
    files = [folder / os.path.relpath(file, base) for file in DataFilesList.from_patterns(patterns[split], base)]
    return [file for file in files if _is_data(file)]


def _from_hf_name(name: str, location: Location) -> list[Input]:
    """Find the inputs that `load_dataset` would read.

    Where they can, local files go to padless's readers, which keep line numbers and infer no types.
    """
    split = location.split or "train"
    location = dataclasses.replace(location, split=split)
    if name in FILE_BUILDERS or _is_plain_local_path(name):
        is_plain_split = re.fullmatch(r"[\w.-]+", split) is not None
        has_plain_kwargs = location.hf_kwargs.keys() <= {*_HARMLESS_KWARGS, "data_files", "data_dir"}
        if is_plain_split and has_plain_kwargs:
            paths = _paths_in_hf_kwargs(name, split, location.hf_kwargs)
            if paths is not None:
                return _from_paths(paths, location)
        warn_once(
            f"With this `split` or `hf_kwargs`, `datasets` reads {name} and infers types. `path` keeps cells text."
        )
    return [_load_dataset(name, split, location)]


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
