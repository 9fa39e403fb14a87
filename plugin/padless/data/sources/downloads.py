"""Downloads files from object stores and the web into the cache."""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from filelock import FileLock

from padless.data.sources.versions import is_address, version_of
from padless.util.disk import digest, digest_files, explain_cache_errors, recall, remember, remember_digest
from padless.util.errors import PadlessError
from padless.util.extensions import is_installed
from padless.util.permissions import make_folder, readable_or_own, readers_of, restrict
from padless.util.secrets import without_secrets

_SPLIT_EXTENSIONS = (".csv", ".json", ".jsonl", ".parquet")  # In the order that Foundry tries them.
_reads_signed_copies = ContextVar("reads_signed_copies", default=False)


class _NotFound(PadlessError):
    """The server says that there is no file at an address."""


@contextlib.contextmanager
def reading_signed_copies() -> Iterator[None]:
    """Let an address that has lost its signature, as in an order file, stand for what was downloaded with it."""
    token = _reads_signed_copies.set(True)
    try:
        yield
    finally:
        _reads_signed_copies.reset(token)


def _fetch(address: str, destination: Path) -> None:
    """Download one file. Where Composer is installed, it does so, with its own addresses and credentials."""
    if is_installed("composer"):
        from padless.integrations.composer.object_stores import fetch

        fetch(address, destination)
    else:
        import fsspec

        file_system, name = fsspec.core.url_to_fs(address)
        file_system.get_file(name, str(destination))


def download(address: str, cache: Path) -> Path:
    """Return the local copy of a remote file, which is downloaded only if it has changed.

    Each content has a copy of its own, so that a new one disturbs no run that reads the old.
    """
    asked_at = time.time()
    unsigned = without_secrets(address)
    folder = readable_or_own(cache / "downloads" / digest(unsigned))
    name = PurePosixPath(urlsplit(address).path).name or "data"
    if address == unsigned and _reads_signed_copies.get():
        signed = recall(folder / "signed.json")
        if signed and _has_content(folder / signed / name, signed, cache):
            return folder / signed / name
    version = version_of(address)
    readers = readers_of([address], cache)
    restrict(folder, readers)

    def current_copy() -> Path | None:
        latest = recall(folder / "latest.json")
        # What looks like a signature may also choose the object, so another one is downloaded again.
        if not latest or latest.get("address", digest(unsigned)) != digest(address):
            return None
        # Without a version, only ranks that ask at the same time share a download.
        is_current = latest["version"] == version if version else latest["time"] > asked_at
        path = folder / latest["content"] / name
        if is_current and _has_content(path, latest["content"], cache):
            return path
        return None

    if path := current_copy():
        return path
    with explain_cache_errors(cache):
        make_folder(folder, readers)
    with explain_cache_errors(cache), FileLock(folder / ".lock"):
        if path := current_copy():
            return path
        draft = folder / ".draft"
        try:
            _fetch(address, draft)
        except Exception as error:  # Each cloud client has errors of its own.
            kind = _NotFound if isinstance(error, FileNotFoundError) else PadlessError
            # A traceback would show the client's error, which quotes the signature.
            raise kind(f"Cannot fetch {unsigned}: {error}. Check the address and credentials.") from None
        restrict(draft, readers)
        content_digest = digest_files([draft], cache)
        path = folder / content_digest / name
        if _has_content(path, content_digest, cache):  # A run may be reading that copy, so it stays.
            draft.unlink()
        else:
            path.parent.mkdir(exist_ok=True)
            draft.replace(path)
            remember_digest(path, content_digest, cache)  # Its readers then need not hash it again.
        latest = {"version": version, "content": content_digest, "time": time.time(), "address": digest(address)}
        remember(folder / "latest.json", latest)
        if address != unsigned:
            remember(folder / "signed.json", content_digest)
        else:
            (folder / "signed.json").unlink(missing_ok=True)
    return path


def _has_content(path: Path, content_digest: str, cache: Path) -> bool:
    return path.exists() and digest_files([path], cache) == content_digest


def download_split(folder: str, split: str, cache: Path) -> tuple[str, Path]:
    """Return the address and the local copy of `<folder>/<split>.<extension>`, as Foundry's `hf_name` means it."""
    base, separator, query = folder.partition("?")
    for extension in _SPLIT_EXTENSIONS:
        address = f"{base.rstrip('/')}/{split}{extension}{separator}{query}"
        with contextlib.suppress(_NotFound):
            return address, download(address, cache)
    raise PadlessError(f"{folder} has no file `{split}` with any of {', '.join(_SPLIT_EXTENSIONS)}. Check `split`.")


def local_copy(name: str, cache: Path) -> Path:
    """Return the path of a local file, or of the downloaded copy of a remote one."""
    return download(name, cache) if is_address(name) else Path(name).expanduser()


def names_in(folder: str) -> list[str]:
    """List the names in a local or remote folder. A folder that does not exist has none."""
    if not is_address(folder):
        return [entry.name for entry in Path(folder).expanduser().glob("*")]
    try:
        if is_installed("composer"):
            from padless.integrations.composer.object_stores import list_folder

            return list_folder(folder)
        import fsspec

        file_system, name = fsspec.core.url_to_fs(folder)
        return [PurePosixPath(entry).name for entry in file_system.glob(f"{name}/*")]
    except Exception as error:
        raise PadlessError(f"Cannot list {folder}: {error}. Check the address and credentials.") from None
