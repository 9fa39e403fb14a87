"""Saving and fetching a whole file, through Composer's object stores."""

import os
import tempfile
from pathlib import Path, PurePosixPath

from composer.utils import (
    MLFlowObjectStore,
    ObjectStore,
    ObjectStoreTransientError,
    dist,
    get_file,
    maybe_create_object_store_from_uri,
    parse_uri,
    retry,
)
from composer.utils.object_store.mlflow_object_store import MLFLOW_DBFS_PATH_PREFIX

from padless.util.disk import atomic_write
from padless.util.errors import PadlessError

_UPLOAD_ATTEMPTS = 4


def fetch(address: str, destination: Path) -> None:
    """Download one file. Any one rank may call this by itself."""
    backend, _, name = parse_uri(address)
    if backend == "dbfs" and name.startswith(MLFLOW_DBFS_PATH_PREFIX):
        # Left to make this store itself, Composer would wait for all the other ranks.
        get_file(name, str(destination), MLFlowObjectStore(name), overwrite=True, progress_bar=False)
    else:
        get_file(address, str(destination), overwrite=True, progress_bar=False)


def list_folder(address: str) -> list[str]:
    """Return the names of the files that lie directly in a folder of an object store."""
    prefix = f"{_object_name(address).rstrip('/')}/"
    return _names_under(maybe_create_object_store_from_uri(address), prefix)


def _object_name(address: str) -> str:
    """Return the part of an address that follows its bucket."""
    _, _, name = parse_uri(address)
    return name


def _names_under(store: ObjectStore, prefix: str) -> list[str]:
    paths = [PurePosixPath(name) for name in store.list_objects(prefix.lstrip("/"))]
    folder = f"/{prefix.strip('/')}/"
    return [path.name for path in paths if f"/{path.parent}/".endswith(folder)]


class Destination:
    """A destination is a local or remote folder. All ranks make one together, and rank 0 saves to it."""

    def __init__(self, folder: str | Path, run_name: str | None) -> None:
        self.folder = str(folder).replace("{run_name}", run_name or "").replace("{rank}", "0")
        try:
            self._store = maybe_create_object_store_from_uri(self.folder)
            self.local_folder = Path(self.folder).expanduser() if self._store is None else None
            if self.local_folder and dist.get_global_rank() == 0:
                self.local_folder.mkdir(parents=True, exist_ok=True)
        except (OSError, NotImplementedError) as error:
            raise PadlessError(f"Cannot save to {self.folder}: {error}. Name another folder.") from error

    def save(self, name: str, content: bytes) -> str:
        """Write a file whole on rank 0, and return its address on every rank."""
        address = os.path.join(self.folder, name)
        if dist.get_global_rank() != 0:
            return address
        if self.local_folder:
            with atomic_write(self.local_folder / name) as output:
                output.write(content)
            return address
        with tempfile.TemporaryDirectory(prefix="padless-") as scratch:
            file = Path(scratch, "file")
            file.write_bytes(content)
            self.move(file, name)
        return address

    def read(self, name: str) -> bytes | None:
        """Return the content of a file, or None if there is none."""
        with tempfile.TemporaryDirectory(prefix="padless-") as scratch:
            try:
                if self.local_folder:
                    return (self.local_folder / name).read_bytes()
                file = Path(scratch, "file")
                self._store.download_object(_object_name(os.path.join(self.folder, name)), file)
                return file.read_bytes()
            except FileNotFoundError:
                return None

    def names_in(self, subfolder: str) -> list[str]:
        """Return the names of the files in a subfolder."""
        if self.local_folder:
            return [path.name for path in (self.local_folder / subfolder).glob("*")]
        try:
            return _names_under(self._store, _object_name(os.path.join(self.folder, subfolder, "")))
        except NotImplementedError:
            raise PadlessError(f"The files in {self.folder} cannot be listed. Name another folder.") from None

    def remove(self, name: str, empty: bytes) -> None:
        """Delete a file. Composer's object stores cannot, so there its content is replaced by `empty`."""
        if self.local_folder:
            (self.local_folder / name).unlink()
        else:
            self.save(name, empty)

    def move(self, file: Path, name: str) -> None:
        """Move a file here, on rank 0. It must be on the disk of `local_folder`, if there is one."""
        if self.local_folder:
            (self.local_folder / name).parent.mkdir(parents=True, exist_ok=True)
            file.replace(self.local_folder / name)
        else:
            upload = retry(ObjectStoreTransientError, num_attempts=_UPLOAD_ATTEMPTS)(self._store.upload_object)
            upload(_object_name(os.path.join(self.folder, name)), file)
