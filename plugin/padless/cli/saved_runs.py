"""Where a command learns a run's history: from the monitor's order file, or from a checkpoint."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from padless.feeds.feed import Feed
from padless.plan.order import ORDER_VERSION
from padless.plan.timeline import Position
from padless.sources.downloads import local_copy, names_in
from padless.util.errors import PadlessError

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


def order_files_in(folder: str, cache: Path) -> list[SavedRun]:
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


def from_checkpoint(name: str, cache: Path) -> SavedRun:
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
