"""Tells who can read an input, and so who may read what the cache makes of it."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from padless.data.sources.arrow import LoadedDataset
from padless.data.sources.mds import MdsFolder
from padless.data.sources.rows import Input
from padless.data.sources.versions import is_address
from padless.util.permissions import Readers, readers_of

_UNKNOWN = "unknown://"  # Like any address that is not on the web, it counts as private.


def readers_of_inputs(inputs: Iterable[Input], cache: Path, *, has_token: bool = False) -> Readers:
    """Return who can read all of these inputs. `has_token` says that the config holds a token for the hub."""
    return readers_of([origin for source in inputs for origin in _origins(source, has_token=has_token)], cache)


def _origins(source: Input, *, has_token: bool) -> Iterator[str | Path]:
    """Yield the paths and addresses that an input's rows come from."""
    source = getattr(source, "whole", source)  # A slice.
    if isinstance(source, MdsFolder):
        if is_address(source.name):
            yield source.remote or _UNKNOWN
        else:
            yield from (Path(source.name, name) for name in ("index.json", *source.versions))
    elif isinstance(source, LoadedDataset):
        from huggingface_hub import get_token

        is_anonymous = not (has_token or get_token())
        cached_files = [file["filename"] for file in source.dataset.cache_files]
        for origin in source.dataset.info.download_checksums or cached_files or [_UNKNOWN]:
            if not (origin.startswith("hf://") and is_anonymous):
                yield origin
    else:
        yield from source.paths or [_UNKNOWN]
