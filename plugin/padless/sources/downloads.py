"""Files at object-store and https addresses."""

import filecmp
import time
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from filelock import FileLock

from padless.util.disk import digest
from padless.util.errors import PadlessError
from padless.util.extensions import is_installed

_SPLIT_EXTENSIONS = (".csv", ".json", ".jsonl", ".parquet")  # In the order that Foundry tries them.


def is_address(name: str) -> bool:
    return "://" in name or name.startswith("dbfs:")


def _fetch(address: str, destination: Path) -> None:
    """Where Composer is installed, an address means what it does there, with the same credentials."""
    if is_installed("composer"):
        from padless.composer.object_stores import fetch

        fetch(address, destination)
    else:
        import fsspec

        file_system, name = fsspec.url_to_fs(address)
        file_system.get_file(name, str(destination))


def download(address: str, cache: Path) -> Path:
    """Fetch the file afresh, as it may have changed. Ranks that ask at the same time share one download."""
    asked = time.time()
    path = cache / "downloads" / digest(address) / (PurePosixPath(urlsplit(address).path).name or "data")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.parent / ".lock"):
        fetched = path.parent / ".fetched"
        if not (path.exists() and fetched.exists()) or fetched.stat().st_ctime < asked:
            draft = path.parent / ".draft"
            try:
                _fetch(address, draft)
            except Exception as error:  # Each cloud client has errors of its own.
                raise PadlessError(f"Cannot fetch {address}: {error}. Check the address and credentials.") from error
            # A run may be reading the old copy, and takes a new time on it for a change.
            if path.exists() and filecmp.cmp(draft, path, shallow=False):
                draft.unlink()
            else:
                draft.replace(path)
            fetched.touch()
    return path


def download_split(folder: str, split: str, cache: Path) -> tuple[str, Path]:
    """The address and the local copy of `<folder>/<split>.<extension>`, as Foundry's `hf_name` means it."""
    for extension in _SPLIT_EXTENSIONS:
        address = f"{folder.rstrip('/')}/{split}{extension}"
        try:
            return address, download(address, cache)
        except PadlessError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
    raise PadlessError(f"{folder} has no file `{split}` with any of {', '.join(_SPLIT_EXTENSIONS)}. Check `split`.")
