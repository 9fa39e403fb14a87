"""Where a command learns a run's history: from the monitor's order file, or from a checkpoint."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from padless.batching.timeline import Position
from padless.cli.training_yaml import TrainingYaml
from padless.config.keys import as_dict
from padless.data.sources.downloads import local_copy, names_in
from padless.data.sources.versions import is_address
from padless.feeds.feed import Feed
from padless.order.shuffle import ORDER_VERSION
from padless.reports import loss_files
from padless.reports.run import Run
from padless.util.errors import PadlessError, warn_once

_STATE_KEY = "padless_state_version"


class SavedRun(NamedTuple):
    name: str
    fingerprint: dict[str, Any]
    position: Position  # Of its last start, or of the checkpoint.

    @classmethod
    def of(cls, name: str, saved: Any) -> "SavedRun":
        """From a loader's state, or from what an order file has under `variables.padless`."""
        try:
            fingerprint, version = saved["fingerprint"], saved.get("order_version", 1)
            if version <= ORDER_VERSION:
                fingerprint = json.loads(fingerprint) if isinstance(fingerprint, str) else fingerprint
                _ = fingerprint["global batch size"], fingerprint["way of reading"]
                return cls(name, fingerprint, Position(saved.get("epoch", 0), saved.get("step", 0)))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise PadlessError(f"{name} is damaged: {error!r}.") from None
        raise PadlessError(f"{name} was written by a later padless. Upgrade to read it.")

    def changes(self, feed: Feed) -> list[str]:
        return [each for kind in feed.changes_since(self.fingerprint) for each in kind]


def with_history(run: Run, config: TrainingYaml, checkpoint: str | None, *, has_trained: bool = False) -> Run:
    """Where that is known. The history of a run that `has_trained` is always worth a remote search."""
    feed = run.feed
    if feed.config.keys.evaluation:
        return run
    if not (saved := _named(feed, config, checkpoint) or _found(feed, run_folder(config), has_trained)):
        return run
    feed.resume(saved.fingerprint, saved.position)
    feed.course.open_the_past()
    return dataclasses.replace(run, is_as_trained=True)


def run_folder(config: TrainingYaml) -> str | None:
    """Where the monitor saves. None where the YAML does not say, as with a run that is named as it starts."""
    if order := config.saved_order:
        beside = Path(config.path).parent
        return str(beside) if (beside / loss_files.FOLDER).exists() else order.get("folder") or str(beside)
    with contextlib.suppress(PadlessError):  # A key that only training needs may be unset.
        callbacks = as_dict(config.get("callbacks") or {}, "callbacks")
        monitor = as_dict(callbacks.get("padless_monitor") or {}, "callbacks.padless_monitor")
        folder = str(monitor.get("save_folder") or config.get("save_folder") or "").replace("{rank}", "0")
        name = config.get("run_name") or os.environ.get("RUN_NAME") or "{run_name}"
        if folder and "{run_name}" not in (folder := folder.replace("{run_name}", str(name))):
            return folder
    return None


def _named(feed: Feed, config: TrainingYaml, checkpoint: str | None) -> SavedRun | None:
    """An order file answers for its run or not at all. From a checkpoint, the run goes on as it would."""
    if not (checkpoint or config.saved_order):
        return None
    dataset = feed.config.dataset
    saved = _from_checkpoint(checkpoint, dataset.cache) if checkpoint else SavedRun.of(config.path, config.saved_order)
    changes = feed.changes_since(saved.fingerprint)
    if refused := changes.others + ([] if checkpoint and dataset.on_change == "continue" else changes.continuable):
        listed = "".join(f"\n  {each}" for each in refused)
        raise PadlessError(f"This is no longer the order that {saved.name} describes:{listed}\nRestore these.")
    return saved


def _found(feed: Feed, folder: str | None, has_trained: bool) -> SavedRun | None:
    dataset, may_change = feed.config.dataset, feed.config.dataset.on_change == "continue"
    is_worth_a_request = has_trained or may_change or dataset.stages or dataset.skip_steps
    runs = _order_files_in(folder, dataset.cache) if folder and (is_worth_a_request or not is_address(folder)) else []
    for saved in (each for each in runs if not each.changes(feed)):
        history = feed.course.read_history(saved.fingerprint)
        if history.stages[1:] or history.skipped:
            warn_once(f"This follows the history in {saved.name}.")
        return saved
    fresh = "This is the order of a fresh start"
    if runs:
        warn_once(f"{fresh}, and not that of {runs[0].name}. Since then, {runs[0].changes(feed)[0]}.")
    elif may_change or any(each.time.unit == "dur" for each in feed.config.stages):
        warn_once(f"{fresh}. For a run that was resumed with other settings, name its --checkpoint.")
    return None


def _order_files_in(folder: str, cache: Path) -> list[SavedRun]:
    """Those that can be read, the last started first."""
    found = []
    for name in (each for each in names_in(folder) if re.fullmatch(r"padless-order-\w+\.yaml", each)):
        path = local_copy(address := f"{folder.rstrip('/')}/{name}", cache)
        try:
            saved = OmegaConf.to_container(OmegaConf.load(path).variables.padless, resolve=True)
        except (OSError, UnicodeError, yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
            raise PadlessError(f"Cannot read {address}: {str(error).splitlines()[0]}. Restore or remove it.") from None
        run = SavedRun.of(address, saved)
        found.append((saved.get("started", 0), run))  # type: ignore[union-attr]
    return [run for _, run in sorted(found, key=lambda each: -each[0])]


def _from_checkpoint(name: str, cache: Path) -> SavedRun:
    """Composer's, whole or sharded, or any file of `torch.save` or JSON that holds the state of `Steps`."""
    import torch

    path = local_copy(name, cache)
    try:
        if path.is_dir():
            content = _sharded_state(path)
        elif path.suffix.lower() == ".json":
            content = json.loads(path.read_bytes())
        else:  # Composer pickles its clock, so this trusts the file as resuming from it does.
            content = torch.load(path, "cpu", mmap=True, weights_only=False)
    except Exception as error:  # Unpickling may raise anything.
        raise PadlessError(f"Cannot read the checkpoint {name}: {str(error).splitlines()[0]}") from None
    for state in _states_in(content):
        return SavedRun.of(name, state)
    raise PadlessError(f"{name} holds no state of a padless loader.")


def _states_in(content: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(content, Mapping):
        if _STATE_KEY in content:
            yield content
        for each in content.values():
            yield from _states_in(each)


def _sharded_state(folder: Path) -> dict[str, Any]:
    from torch.distributed import checkpoint

    keys = checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
    prefix = next((key.removesuffix(_STATE_KEY) for key in keys if key.endswith(_STATE_KEY)), None)
    state = {key: None for key in keys if prefix and key.startswith(prefix)}
    checkpoint.load(state, checkpoint_id=folder, no_dist=True)
    return {key.removeprefix(prefix): value for key, value in state.items()}
