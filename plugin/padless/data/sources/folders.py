"""Tells which files of a folder are data, and which split each belongs to."""

import os
import re
from collections import defaultdict
from pathlib import Path

from padless.config.options import Location
from padless.data.sources.document_lists import megatron_index_of, sidecar_of
from padless.data.sources.files import FORMATS, format_of
from padless.util.errors import PadlessError, counted, suggest, warn_once

SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}

# The names of files that describe data, or that other programs leave beside it.
_NOT_DATA = re.compile(
    r"""
      ([._]|~\$).*
    | .*(~|\.(md5|sha\d*|crc|sig|asc|lock|bak|orig|dvc|idx))
    | (readme|licen[cs]e|change_?log)([-_.][\w.-]*)?\.(md|txt)
    | (readme|licen[cs]e|change_?log|changes|release[-_]?notes|copying|copyright|notice|authors|contributors
        |contributing|citation|code_of_conduct|data_?sheet|data(set)?[-_]?card|requirements|manifest)(\.md|\.txt)?
    | (.*[-_.])?((md5|sha\d*|b2|check)[-_]?sums?|md5|sha\d+|hashes)(\.txt)?
    | (dataset_infos?|dataset_dict|manifest|meta(data)?|stats|statistics|config|croissant|checksums?
        |tokenizer(_config)?|special_tokens_map)\.json
    | cache-[0-9a-f]{16}.*\.arrow
    """,
    re.IGNORECASE | re.VERBOSE,
)
# A file that has no reader may still hold rows, if it has any of these extensions.
_DATA_LIKE_EXTENSIONS = {
    *FORMATS,
    *(".gz", ".zst", ".bz2", ".xz", ".lz4", ".br", ".snappy", ".zip", ".tar", ".tgz", ".7z", ".rar"),
    *(".jl", ".jsonlines", ".pq", ".avro", ".orc", ".xls", ".xlsx", ".ods", ".sqlite", ".pkl", ".pickle"),
    *(".bin", ".npz", ".mds", ".tfrecord", ".h5", ".warc"),
}
_CACHE_ENTRY = re.compile(r"(^|/)(stores|digests|downloads|lines|slices|copies|shards(-node\d+)?)/[0-9a-f]{32}")


def files_without_split(folder: Path, location: Location) -> list[Path]:
    """Return the data files of a folder when no split is named: those of `train`, if the names tell splits apart."""
    files = _files_under(folder, location)
    files_by_split: dict[str | None, list[Path]] = defaultdict(list)
    for file in files:
        if _is_data(file, location) or _is_data_like(file):
            files_by_split[_split_of(file.relative_to(folder))].append(file)
    splits = sorted(filter(None, files_by_split))
    unnamed = files_by_split.get(None)
    if unnamed and set(splits) - {"train"}:
        named = next(files_by_split[split][0] for split in splits if split != "train")
        raise PadlessError(
            f"In {folder}, {named.relative_to(folder)} is named for a split, and {unnamed[0].relative_to(folder)} for "
            f"none, so it is unclear what to read. Set `split`, or give `path` a list, or a pattern like {folder}/**."
        )
    if not splits:
        return only_data(files, folder, location)
    chosen = default_split(folder, splits, location)
    other_splits = {file for split in splits if split != chosen for file in files_by_split[split]}
    return only_data([file for file in files if file not in other_splits], folder, location)


def default_split(folder: Path, splits: list[str], location: Location) -> str:
    """Return the split to read where none is named. An evaluation never gets `train` without asking for it."""
    if location.avoids_train_split:
        if len(splits) == 1 and splits != ["train"]:
            return splits[0]
    elif "train" in splits:
        return "train"
    purpose = "evaluate" if location.avoids_train_split else "train"
    raise PadlessError(f"Set `split` to the split of {folder} to {purpose} on. It has {', '.join(splits)}.")


def files_of_split(folder: Path, split: str, location: Location) -> list[Path]:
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
    files = [file for file in files if not _is_in_cache(file, folder, location)]
    return only_data(_without_sidecars(files), folder, location)


def all_data_files(folder: Path, location: Location) -> list[Path]:
    """Return the data files under a folder, at any depth, whatever split their names suggest."""
    return only_data(_files_under(folder, location), folder, location)


def data_among_matches(matches: list[Path], pattern: str, location: Location) -> list[Path]:
    """Return a pattern's matches without caches and sidecars. One that ends in `*` also leaves out a README's kind."""
    root = Path(os.path.dirname(re.split(r"[*?]", pattern)[0]))
    matches = [match for match in _without_sidecars(matches) if not _is_in_cache(match, root, location)]
    if pattern.endswith("*"):
        return [match for match in matches if not _NOT_DATA.fullmatch(match.name)]
    return matches


def only_data(files: list[Path], folder: Path, location: Location) -> list[Path]:
    """Return the files that are data, and refuse any other that may hold some."""
    data_files = [file for file in files if _is_data(file, location)]
    has_rows = any(format_of(file) not in ("text", None) for file in data_files)
    if has_rows:  # Beside files of rows, `NOTES.md` and its kind describe them.
        data_files = [file for file in data_files if not (format_of(file) == "text" and _is_in_capitals(file))]
        for file in data_files:
            if file.suffix.lower() == ".md":
                raise PadlessError(
                    f"{file} may be data, or may describe the data beside it. Name the files to read with `path`, "
                    "as a list or a pattern."
                )
    left_out = sorted(set(files) - set(data_files))
    for file in left_out:
        if _is_data_like(file) and not format_of(file):
            raise PadlessError(
                f"{file} looks like data, and would be left out, since its extension is none of {', '.join(FORMATS)}. "
                "Unpack or convert it, or name the files to read with `path`, as a list or a pattern."
            )
    if left_out:
        warn_once(f"Not read as data: {counted(len(left_out), 'file')} in {folder}, such as {left_out[0].name}.")
    return data_files


def _files_under(folder: Path, location: Location) -> list[Path]:
    files = []
    for root, folders, names in os.walk(folder, followlinks=True):
        visible = [name for name in folders if not name.startswith((".", "__")) and name.lower() != "licenses"]
        folders[:] = [name for name in visible if not _is_in_cache(Path(root, name), folder, location)]
        files += [Path(root, name) for name in names if not name.startswith(".")]
    return _without_sidecars(sorted(file for file in files if not _is_cache_entry(file, folder)))


def _is_in_cache(path: Path, folder: Path, location: Location) -> bool:
    """Return whether a path belongs to a cache that lies inside `folder`."""
    for cache in filter(None, (location.cache, location.hf_kwargs.get("cache_dir"))):
        real_cache = Path(cache).expanduser().resolve()
        if path.resolve().is_relative_to(real_cache) and not folder.resolve().is_relative_to(real_cache):
            return True
    return _is_cache_entry(path, folder)


def _is_cache_entry(path: Path, folder: Path) -> bool:
    """Return whether a path is named as padless's cache names its entries. Another run may have left it there."""
    return _CACHE_ENTRY.search(str(path).removeprefix(f"{folder}/")) is not None


def _without_sidecars(files: list[Path]) -> list[Path]:
    arrays = [file for file in files if file.suffix.lower() in (".npy", ".bin")]
    sidecars = {*map(sidecar_of, arrays), *map(megatron_index_of, arrays)}
    return [file for file in files if file not in sidecars]


def _is_data(file: Path, location: Location) -> bool:
    if _NOT_DATA.fullmatch(file.name):
        return False
    if file.suffix.lower() == ".bin" and (location.dtype or megatron_index_of(file)):
        return True
    return bool(location.format or format_of(file))


def _is_data_like(file: Path) -> bool:
    if _NOT_DATA.fullmatch(file.name):
        return False
    is_numbered_shard = not file.suffix and file.name[-1].isdigit()
    return is_numbered_shard or any(suffix.lower() in _DATA_LIKE_EXTENSIONS for suffix in file.suffixes)


def _is_in_capitals(file: Path) -> bool:
    return re.fullmatch(r"[A-Z_-]{4,}", file.stem) is not None and file.suffix.islower()


def _split_of(file: Path) -> str | None:
    """Return the split that a relative path is named for, by the words that `datasets` knows. A folder's name wins."""
    for part in file.parts:
        words = re.findall(r"[a-z]+", part.lower())
        splits = [split for split, synonyms in SPLIT_WORDS.items() if set(synonyms) & set(words)]
        if not splits:
            continue
        hub_shard = re.match(r"data/(\w+)-\d{5}-of-\d{5}", file.as_posix())  # It spells its split, such as `train_sft`.
        return hub_shard[1] if hub_shard else " and ".join(splits)
    return None
