"""From `path` or `hf_name` to the inputs that it names."""

import dataclasses
import glob
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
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

FILE_BUILDERS = ("json", "csv", "text", "parquet", "arrow")

# Arguments of `load_dataset` that do not change the rows of local files.
_HARMLESS_KWARGS = {"cache_dir", "keep_in_memory", "num_proc", "token", "trust_remote_code", "download_mode"}
_SPLIT_WORDS = (("validation", "valid", "val", "dev"), ("test", "testing", "eval", "evaluation"))
_NOT_DATA = re.compile(r"[._]|~\$|(readme|licen[cs]e)(\.md|\.txt)?$", re.IGNORECASE)


def locate(location: Location) -> list[Input]:
    if location.hf_name and not is_address(location.hf_name):
        inputs = _from_hf_name(location.hf_name, location)
    else:
        inputs = _from_split(location)
    seen = set()
    for each in inputs:
        real = os.path.realpath(each.name)
        if real in seen:
            raise PadlessError(f"{each.name} is named twice. To train on it twice, use `sources` with `repeat`.")
        seen.add(real)
    return inputs


def _from_split(location: Location) -> list[Input]:
    split = location.split or ("train" if location.hf_name else None)
    name, bounds = parse_split(split) if split else (None, None)
    given = location.hf_name or location.path
    inputs = _from_paths(given, dataclasses.replace(location, split=name))
    paths = (Path(each).expanduser() for each in (given if isinstance(given, list) else [str(given)]))
    has_chosen = any(each.is_dir() and str(each) not in {own.name for own in inputs} for each in paths)
    # Files that are named one by one are the split `train`, as in `datasets`.
    if name not in (None, "train") and not (
        has_chosen or any(_may_be_of_split(each.name, str(name)) for each in inputs)
    ):
        raise PadlessError(
            f"`split: {split}` names nothing in {inputs[0].name}. Remove it, or name that split's files."
        )
    return take_slice(inputs, bounds, str(split), location.cache) if bounds else inputs


def _may_be_of_split(file: str, split: str) -> bool:
    words = next((each for each in _SPLIT_WORDS if split in each), (split,))
    patterns = (rf"(?<![a-z]){re.escape(word)}(?![a-z])[^/]*$|(^|/){re.escape(word)}/[^/]*$" for word in words)
    return any(re.search(each, file, re.IGNORECASE) for each in patterns)


def _from_paths(paths: Any, location: Location) -> list[Input]:
    names = [str(path) for path in (paths if isinstance(paths, list) else [paths])]
    if not names:
        raise PadlessError("The list of data files is empty.")
    return [each for name in names for each in _from_path(name, location)]


def _from_path(name: str, location: Location) -> list[Input]:
    if is_address(name):
        if location.split and not format_of(Path(urlsplit(name).path)):
            return [_file(*download_split(name, location.split, location.cache), location)]
        return [_file(name, download(name, location.cache), location)]
    path = Path(name).expanduser()
    if path.is_dir():
        return _from_folder(path, location)
    if path.exists():
        return [_file(str(path), path, location)]
    # Brackets are more often part of a name than a pattern, so that reading comes first.
    matches = glob.glob(str(path).replace("[", "[[]"), recursive=True) or glob.glob(str(path), recursive=True)
    found = _without_sidecars([Path(match) for match in sorted(matches) if "**" not in name or os.path.isfile(match)])
    if not found:
        raise PadlessError(f"No file matches {name} (looking from {Path.cwd()}). Check the path.")
    return [each for match in found for each in _from_path(str(match), location)]


def _file(name: str, path: Path, location: Location) -> Input:
    kind = location.format or format_of(path) or {"json": "jsonl"}.get(location.hf_name or "", location.hf_name)
    if kind == "tokens" or (kind is None and location.dtype):
        return TokenArray(name, path, location.dtype)
    if kind is None or kind not in FORMATS.values():
        raise PadlessError(f"Cannot tell the format of {name}. Set `format`, or use one of {', '.join(FORMATS)}.")
    if not path.is_file():
        raise PadlessError(f"{name} is not a regular file, and must be read more than once. Save it to a file.")
    return DataFile(name, path, kind, location.reading)


def _from_folder(folder: Path, location: Location) -> list[Input]:
    if (folder / "dataset_dict.json").exists():
        splits = _read_manifest(folder / "dataset_dict.json", lambda manifest: list(manifest["splits"]))
        if location.split not in splits:
            raise PadlessError(f"Set `split` to one of the splits in {folder}. {suggest(location.split, splits)}")
    if location.split and (folder / location.split).is_dir():
        folder, location = folder / location.split, dataclasses.replace(location, split=None)
    if is_mds_folder(folder):
        return [MdsFolder(None, str(folder), location.cache, is_hashed=True)]
    if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
        files = _read_manifest(
            folder / "state.json", lambda state: [folder / each["filename"] for each in state["_data_files"]]
        )
    else:
        files = _files_of_split(folder, location.split) if location.split else _data_files_in(folder, location)
    if not files:
        raise PadlessError(f"{folder} holds no data file. Set `format`, or use one of {', '.join(FORMATS)}.")
    return [_file(str(file), file, location) for file in files]


def _read_manifest(manifest: Path, read: Callable[[Any], list[Any]]) -> list[Any]:
    try:
        return read(json.loads(manifest.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise PadlessError(f"{manifest} is damaged: {error!r}. Save the data set again.") from None


def _data_files_in(folder: Path, location: Location) -> list[Path]:
    files = []
    for root, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        files += [Path(root, name) for name in names if not name.startswith(".")]
    files = _without_sidecars(sorted(files))
    data = [file for file in files if not _NOT_DATA.match(file.name) and (location.format or format_of(file))]
    if left_out := sorted(set(files) - set(data)):
        warn_once(f"Not read as data: {counted(len(left_out), 'file')} in {folder}, such as {left_out[0].name}.")
    return data


def _without_sidecars(files: list[Path]) -> list[Path]:
    sidecars = {sidecar_of(file) for file in files if file.suffix.lower() in (".npy", ".bin")}
    return [file for file in files if file not in sidecars]


def _files_of_split(folder: Path, split: str) -> list[Path]:
    """The files that `load_dataset` would take for this split."""
    from datasets.data_files import DataFilesList, get_data_patterns

    base = str(folder.resolve())
    try:
        patterns = get_data_patterns(base)
    except FileNotFoundError:
        return []
    if split not in patterns:
        raise PadlessError(f"{folder} has no split `{split}`. {suggest(split, map(str, patterns))}")
    files = [folder / os.path.relpath(file, base) for file in DataFilesList.from_patterns(patterns[split], base)]
    return [file for file in files if format_of(file) and not _NOT_DATA.match(file.name)]


def _from_hf_name(name: str, location: Location) -> list[Input]:
    """Local files go to our own readers, which keep line numbers and infer no types."""
    split, kwargs = location.split or "train", location.hf_kwargs
    location = dataclasses.replace(location, split=split)
    is_local = name in FILE_BUILDERS or (os.path.exists(name) and not _describes_itself(Path(name)))
    if is_local and re.fullmatch(r"[\w.-]+", split) and kwargs.keys() <= {*_HARMLESS_KWARGS, "data_files", "data_dir"}:
        base = os.path.join("" if name in FILE_BUILDERS else name, kwargs.get("data_dir") or "")
        files = kwargs.get("data_files")
        if files is None and not base:
            raise PadlessError(f"`hf_name: {name}` needs `hf_kwargs.data_files`. Or name the files with `path`.")
        if files is None:
            return _from_path(base.rstrip("/"), location)
        by_split = files if isinstance(files, dict) else {"train": files}
        if split not in by_split:
            raise PadlessError(f"`hf_kwargs.data_files` has no split `{split}`. {suggest(split, by_split)}")
        names = by_split[split] if isinstance(by_split[split], list) else [by_split[split]]
        if not any(str(each).startswith("hf://") for each in names):
            return _from_paths(
                [each if is_address(str(each)) else os.path.join(base, each) for each in names], location
            )
    if is_local:
        warn_once(
            f"With this `split` or `hf_kwargs`, `datasets` reads {name} and infers types. `path` keeps cells text."
        )
    return [_load_dataset(name, split, location)]


def _describes_itself(folder: Path) -> bool:
    """Whether a loading script or a data set card says how to read the folder."""
    card = folder / "README.md"
    return (folder / f"{folder.name}.py").exists() or (card.is_file() and b"\nconfigs:" in card.read_bytes())


def _load_dataset(name: str, split: str, location: Location) -> LoadedDataset:
    import datasets

    kwargs = {**location.hf_kwargs, **({"trust_remote_code": False} if location.safe_load else {})}
    if kwargs.get("streaming"):
        raise PadlessError("Remove `hf_kwargs.streaming`: an order needs a known length. Stream MDS with `remote`.")
    try:
        return LoadedDataset(f"{name}:{split}", datasets.load_dataset(name, split=split, **kwargs))
    except Exception as error:
        raise PadlessError(f"`datasets` cannot load split `{split}` of {name}: {error.__cause__ or error}") from error
