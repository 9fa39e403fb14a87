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
    """Any one rank may call this by itself."""
    backend, _, name = parse_uri(address)
    if backend == "dbfs" and name.startswith(MLFLOW_DBFS_PATH_PREFIX):
        # Left to make this store itself, Composer would wait for all the other ranks.
        get_file(name, str(destination), MLFlowObjectStore(name), overwrite=True, progress_bar=False)
    else:
        get_file(address, str(destination), overwrite=True, progress_bar=False)


def list_folder(address: str) -> list[str]:
    prefix = f"{parse_uri(address)[2].rstrip('/')}/"
    return _names_under(maybe_create_object_store_from_uri(address), prefix)


def _names_under(store: ObjectStore, prefix: str) -> list[str]:
    paths = map(PurePosixPath, store.list_objects(prefix.lstrip("/")))
    return [each.name for each in paths if f"/{each.parent}/".endswith(f"/{prefix.strip('/')}/")]


class Destination:
    """All ranks make one together, and rank 0 saves to it."""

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
        """Returns the file's address."""
        address = os.path.join(self.folder, name)
        if dist.get_global_rank() != 0:
            return address
        if self.local_folder:
            with atomic_write(self.local_folder / name) as output:
                output.write(content)
            return address
        with tempfile.TemporaryDirectory(prefix="padless-") as scratch:
            Path(scratch, "file").write_bytes(content)
            self.move(Path(scratch, "file"), name)
        return address

    def names_in(self, subfolder: str) -> list[str]:
        if self.local_folder:
            return [each.name for each in (self.local_folder / subfolder).glob("*")]
        try:
            return _names_under(self._store, parse_uri(os.path.join(self.folder, subfolder, ""))[2])
        except NotImplementedError:
            raise PadlessError(f"The files in {self.folder} cannot be listed. Name another folder.") from None

    def remove(self, name: str, empty: bytes) -> None:
        """Composer's object stores cannot delete, so there the file is replaced by an `empty` one."""
        if self.local_folder:
            (self.local_folder / name).unlink()
        else:
            self.save(name, empty)

    def move(self, file: Path, name: str) -> None:
        """For rank 0. The file is on the disk of `local_folder`, if there is one."""
        if self.local_folder:
            (self.local_folder / name).parent.mkdir(parents=True, exist_ok=True)
            file.replace(self.local_folder / name)
        else:
            upload = retry(ObjectStoreTransientError, num_attempts=_UPLOAD_ATTEMPTS)(self._store.upload_object)
            upload(parse_uri(os.path.join(self.folder, name))[2], file)
