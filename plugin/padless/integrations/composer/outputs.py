"""Keeping a run from replacing what another run has saved: its exports, predictions and kept losses."""

import glob
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from composer.callbacks import CheckpointSaver
from composer.core import Event, State
from composer.utils import (
    ObjectStore,
    dist,
    format_name_with_dist_and_time,
    maybe_create_object_store_from_uri,
    parse_uri,
)

from padless.batching.distributed import all_finish_together
from padless.integrations.composer.internals import trainer_flags
from padless.util.disk import digest
from padless.util.errors import PadlessError

# This folder lies beside a run's checkpoints, with an empty file for each place that the run saves to. It tells a
# resume of that run from a resume of another.
_CLAIMS = ".padless-outputs"
_PLACEHOLDER = re.compile(r"\{[^{}]*\}")


class OutputGuard:
    """A guard refuses a run that finds another run's files where its own will go.

    The callback that saves the files passes every event to `run_event`, and calls `check` before training.

    Args:
        what: What the files are, for the message.
        callback: The callback's name in a YAML.
        overwrite: The callback's own key. If that is not given, the trainer's `save_overwrite` decides.
    """

    def __init__(self, what: str, callback: str, overwrite: bool | None) -> None:
        self._what, self._callback, self._overwrite = what, callback, overwrite
        self._flags = trainer_flags()
        self._address: str | None = None  # Set once the check has passed.
        self._has_claimed = False

    def run_event(self, event: Event, state: State) -> None:
        """Learn the trainer's flags, and note where this run saves once every guard has let it begin."""
        if event == Event.INIT:
            self._flags = trainer_flags()
            self._address, self._has_claimed = None, False
        elif event == Event.BATCH_START and self._address and not self._has_claimed:
            self._has_claimed = True
            folder = _checkpoint_folder(state)
            if folder and dist.get_global_rank() == 0:
                claim = _claim(folder, self._address)
                claim.parent.mkdir(parents=True, exist_ok=True)
                claim.touch()

    @property
    def overwrites(self) -> bool:
        """Whether the user has said that files may be replaced."""
        return self._flags.save_overwrite if self._overwrite is None else self._overwrite

    def check(self, state: State, address: str, names: Sequence[str], *, only_this_step: bool = False) -> None:
        """Refuse the run if another run's files are in the folder. All ranks call this together.

        Args:
            state: The trainer's state, after any checkpoint is loaded.
            address: A local or remote folder. It may hold Composer's placeholders, such as `{batch}`.
            names: The patterns of the files in that folder, as for `glob`.
            only_this_step: Whether the placeholders stand for the present step, and not for any.
        """
        address = address.replace("{run_name}", state.run_name or "").replace("{rank}", "0")
        if not self.overwrites and "{mlflow_run_id}" not in address:  # MLflow gives each run a folder of its own.
            store = maybe_create_object_store_from_uri(address)
            with all_finish_together():
                if dist.get_global_rank() == 0 and not self._continues(state, address):
                    searched = address
                    if only_this_step:
                        searched = format_name_with_dist_and_time(address, state.run_name, state.timestamp)
                    self._refuse_existing(store, searched, names)
        self._address = address

    def _continues(self, state: State, address: str) -> bool:
        """Tell whether this run goes on from the one that saves to the address."""
        if state.timestamp.batch == 0:
            if not self._flags.autoresume:
                return False
            # The run may have been stopped before its first checkpoint.
            folder = _checkpoint_folder(state)
            return folder is None or _claim(folder, address).exists()
        if self._has_claimed or not state.load_path:
            return True
        loaded = Path(state.load_path.replace("{run_name}", state.run_name or "")).expanduser()
        claim = _claim(loaded.parent, address)
        # A checkpoint without claims beside it is remote, moved or of an earlier release, and is taken on trust.
        return claim.exists() or not claim.parent.is_dir()

    def _refuse_existing(self, store: ObjectStore | None, address: str, names: Sequence[str]) -> None:
        remedy = f"Name another folder, or set `{self._callback}.overwrite: true`."
        try:
            files = _local_files(address, names) if store is None else _remote_files(store, address, names)
        except FileNotFoundError:
            return
        except Exception as error:  # Each object store has errors of its own.
            raise PadlessError(f"The folder for the {self._what} cannot be listed: {error}. {remedy}") from error
        if files:
            also = " `save_overwrite: true` does that for all of a run's files." if self._overwrite is None else ""
            raise PadlessError(
                f"This run would replace the {self._what} of another run, such as {min(files)}. {remedy}{also}"
            )


def _checkpoint_folder(state: State) -> Path | None:
    """Return the folder of the run's checkpoints, if that is local."""
    for callback in state.callbacks:
        if isinstance(callback, CheckpointSaver) and not callback.remote_uploader:
            return Path(callback.folder.replace("{run_name}", state.run_name or "").replace("{rank}", "0"))
    return None


def _claim(checkpoint_folder: Path, address: str) -> Path:
    """Return the file which says that the run of these checkpoints saves to the address."""
    if "://" not in address:  # A relative path stays true when both folders are moved.
        address = os.path.relpath(Path(address).expanduser().resolve(), checkpoint_folder.resolve())
    return checkpoint_folder / _CLAIMS / digest(address)


def _as_pattern(path: str) -> str:
    """Return a pattern for all that a path with placeholders may become. They all stand for numbers."""
    return "[0-9]*".join(glob.escape(part) for part in _PLACEHOLDER.split(path.rstrip("/")))


def _local_files(address: str, names: Sequence[str]) -> list[str]:
    folder = _as_pattern(os.path.expanduser(address))
    return [path for name in names for path in glob.glob(f"{folder}/{name}")]


def _remote_files(store: ObjectStore, address: str, names: Sequence[str]) -> list[str]:
    _, _, path = parse_uri(address)
    path = f"{path.strip('/')}/".lstrip("/")
    fixed_folder, slash, _ = _PLACEHOLDER.split(path)[0].rpartition("/")
    folder = f"{_as_pattern(path)}/" if path else ""
    files = store.list_objects(fixed_folder + slash)
    return [file for file in files if any(fnmatchcase(file, f"*{folder}{name}") for name in names)]
