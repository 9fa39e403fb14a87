"""Seeing which files the user's `preprocessing_fn` opens, so that an edit to one of them rebuilds the store."""

import contextlib
import functools
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path

from padless.util.disk import digest_file

INSTALLED_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_NOT_THE_USERS = (*INSTALLED_FOLDERS, "/proc/", "/sys/", "/dev/")
_ENTRY = "reads:"  # A store's counts have `reads:CHECKSUM:PATH` for each file.
_opened: ContextVar[set[str] | None] = ContextVar("opened", default=None)


@contextlib.contextmanager
def recording_opened_files(paths: set[str]) -> Iterator[None]:
    """Add to `paths` each file of the user's that Python opens for reading within the block."""
    _listen()
    token = _opened.set(paths)
    try:
        yield
    finally:
        _opened.reset(token)


def entry_for(path: str) -> str:
    """Return the entry of a store's counts which says that it was made with this file as it is now."""
    return f"{_ENTRY}{digest_file(Path(path)) if os.path.isfile(path) else 'missing'}:{path}"


def changed_files(counts: Mapping[str, int]) -> list[str]:
    """Return today's entries for the files that a store was made with, and that have changed since."""
    present = (entry_for(entry.split(":", 2)[2]) for entry in counts if entry.startswith(_ENTRY))
    return sorted({entry for entry in present if entry not in counts})


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[object, ...]) -> None:
    if event != "open" or (paths := _opened.get()) is None:
        return
    name, _, flags = arguments
    is_read_only = isinstance(flags, int) and not flags & (os.O_WRONLY | os.O_RDWR)
    if is_read_only and isinstance(name, str | bytes | os.PathLike):
        path = os.path.abspath(os.fsdecode(name))
        if not path.startswith(_NOT_THE_USERS) and not path.endswith(".pyc") and not os.path.isdir(path):
            paths.add(path)
