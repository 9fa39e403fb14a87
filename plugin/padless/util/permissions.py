"""Keeps what the cache holds from users who cannot read its source."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from padless.util.secrets import without_secrets


class Readers(NamedTuple):
    """Who may read some data, beside the present user: everyone, the members of one group, or nobody."""

    is_everyone: bool = False
    group: int | None = None


def readers_of(sources: Iterable[str | Path], cache: Path) -> Readers:
    """Return who can read all of these local paths and addresses.

    Only a web address without secrets is known to be public. An object store answers to the user's credentials.
    """
    groups = set()
    cache = cache.resolve()
    # A folder that also holds the cache keeps the same users out of both.
    checked = {cache, *cache.parents}
    for source in sources:
        name = str(source)
        if name.startswith(("http://", "https://")) and without_secrets(name) == name:
            continue
        if "://" in name or not os.path.exists(name):
            return Readers()
        for status, group_bit, other_bit in _gates(Path(name).resolve(), checked):
            if not status.st_mode & group_bit:
                return Readers()
            if not status.st_mode & other_bit:
                groups.add(status.st_gid)
    if not groups:
        return Readers(is_everyone=True)
    return Readers(group=groups.pop()) if len(groups) == 1 else Readers()


def _gates(path: Path, checked: set[Path]) -> Iterator[tuple[os.stat_result, int, int]]:
    """Yield the status of a file and of each new folder above it, with the bits that let group and others through."""
    yield path.stat(), stat.S_IRGRP, stat.S_IROTH
    for folder in path.parents:
        if folder in checked:
            return
        checked.add(folder)
        yield folder.stat(), stat.S_IXGRP, stat.S_IXOTH


def restrict(path: Path, readers: Readers) -> None:
    """Close a file, or a folder and the files in it, to all but these readers. It never grants a permission."""
    if readers.is_everyone:
        return
    with contextlib.suppress(OSError):  # It may be gone, another user's, or on a disk that has no permissions.
        status = path.stat()
        forbidden = stat.S_IRWXO if _give_to_group(path, status, readers.group) else stat.S_IRWXO | stat.S_IRWXG
        if status.st_mode & forbidden:
            path.chmod(stat.S_IMODE(status.st_mode) & ~forbidden)
            if path.is_dir():
                for child in path.iterdir():
                    if not child.is_symlink():
                        restrict(child, readers)


def _give_to_group(path: Path, status: os.stat_result, group: int | None) -> bool:
    """Make a path belong to a group, and return whether it now does."""
    if group is None:
        return False
    try:
        if status.st_gid != group:
            os.chown(path, -1, group)
    except OSError:
        return False
    return True


def make_folder(folder: Path, readers: Readers) -> None:
    """Make a folder of the cache, if it is not there, that only these readers can enter."""
    folder.mkdir(parents=True, exist_ok=True)
    restrict(folder, readers)


def readable_or_own(path: Path, *companions: Path) -> Path:
    """Return a path of the cache, or one for this user alone if another has closed it or one of its `companions`."""
    for candidate in (path, *companions):
        if os.path.exists(candidate) and not os.access(candidate, os.R_OK):
            return path.with_name(f"user{os.getuid()}-{path.name}")
    return path
