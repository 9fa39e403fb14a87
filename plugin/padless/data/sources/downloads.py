"""Files at object-store and https addresses."""

import time
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from filelock import FileLock

from padless.data.sources.versions import is_address, version_of
from padless.util.disk import digest, digest_files, explain_cache_errors, recall, remember
from padless.util.errors import PadlessError
from padless.util.extensions import is_installed

_SPLIT_EXTENSIONS = (".csv", ".json", ".jsonl", ".parquet")  # In the order that Foundry tries them.


def _fetch(address: str, destination: Path) -> None:
    """Where Composer is installed, an address means what it does there, with the same credentials."""
    if is_installed("composer"):
        from padless.integrations.composer.object_stores import fetch

        fetch(address, destination)
    else:
        import fsspec

        file_system, name = fsspec.url_to_fs(address)
        file_system.get_file(name, str(destination))


def download(address: str, cache: Path) -> Path:
    """Each content has a copy of its own, so that a new one disturbs no run that reads the old."""
    asked, version = time.time(), version_of(address)
    folder, name = cache / "downloads" / digest(address), PurePosixPath(urlsplit(address).path).name or "data"

    def current_copy() -> Path | None:
        """Without a version, only ranks that ask at the same time share a download."""
        if not (latest := recall(folder / "latest.json")):
            return None
        path = folder / latest["content"] / name
        is_current = latest["version"] == version if version else latest["time"] > asked
        return path if is_current and _holds(path, latest["content"], cache) else None

    if path := current_copy():
        return path
    with explain_cache_errors(cache), FileLock(folder / ".lock"):
        if path := current_copy():
            return path
        draft = folder / ".draft"
        try:
            _fetch(address, draft)
        except Exception as error:  # Each cloud client has errors of its own.
            raise PadlessError(f"Cannot fetch {address}: {error}. Check the address and credentials.") from error
        content = digest_files([draft], cache)
        path = folder / content / name
        if _holds(path, content, cache):
            draft.unlink()
        else:
            path.parent.mkdir(exist_ok=True)
            draft.replace(path)
        remember(folder / "latest.json", {"version": version, "content": content, "time": time.time()})
    return path


def _holds(path: Path, content: str, cache: Path) -> bool:
    return path.exists() and digest_files([path], cache) == content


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


def local_copy(name: str, cache: Path) -> Path:
    return download(name, cache) if is_address(name) else Path(name).expanduser()


def names_in(folder: str) -> list[str]:
    """Of a local or a remote folder, which need not exist."""
    if not is_address(folder):
        return [each.name for each in Path(folder).expanduser().glob("*")]
    try:
        if is_installed("composer"):
            from padless.integrations.composer.object_stores import list_folder

            return list_folder(folder)
        import fsspec

        file_system, name = fsspec.url_to_fs(folder)
        return [PurePosixPath(each).name for each in file_system.glob(f"{name}/*")]
    except Exception as error:
        raise PadlessError(f"Cannot list {folder}: {error}. Check the address and credentials.") from error
