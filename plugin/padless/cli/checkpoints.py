"""Finding a loader's state in a checkpoint."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from padless.batching.state import STATE_KEY
from padless.data.sources.downloads import local_copy
from padless.util.errors import PadlessError
from padless.util.json_value import JsonValue


def loader_state_in(name: str, cache: Path) -> Mapping[str, JsonValue]:
    """Read Composer's checkpoint, whole or sharded, or any file of `torch.save` or JSON with the state of `Steps`."""
    from padless.model.unpickling import load_checkpoint  # It imports torch.

    path = local_copy(name, cache)
    try:
        if path.is_dir():
            content = _sharded_state(path)
        elif path.suffix.lower() == ".json":
            content = json.loads(path.read_bytes())
        else:
            content = load_checkpoint(path)
    except Exception as error:  # Unpickling may raise anything.
        raise PadlessError(f"Cannot read the checkpoint {name}: {str(error).splitlines()[0]}") from None
    state = next(_states_in(content), None)
    if state is None:
        raise PadlessError(f"{name} holds no state of a padless loader.")
    return state


def _states_in(content: object) -> Iterator[Mapping[str, JsonValue]]:
    if isinstance(content, Mapping):
        if STATE_KEY in content:
            yield content
        for value in content.values():
            yield from _states_in(value)


def _sharded_state(folder: Path) -> dict[str, JsonValue]:
    from torch.distributed import checkpoint

    from padless.model.unpickling import without_pickled_code

    with without_pickled_code(skips_unknown=True):
        keys = checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
        prefix = next((key.removesuffix(STATE_KEY) for key in keys if key.endswith(STATE_KEY)), None)
        if prefix is None:
            return {}
        state = {key: None for key in keys if key.startswith(prefix)}
        try:
            checkpoint.load(state, storage_reader=checkpoint.FileSystemReader(folder), no_dist=True)
        except checkpoint.CheckpointException as error:  # It is no `Exception`.
            raise next(iter(error.failures.values()))[0] from None
    return {key.removeprefix(prefix): value for key, value in state.items()}
