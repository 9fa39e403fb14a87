"""Telling which of a run's recorded sources are still there, and finding those that are not."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from padless.batching.history import SourceRecord
from padless.config.dataset import DatasetConfig, OrderKeys
from padless.config.keys import plain
from padless.config.loader import Source
from padless.data.examples.kinds import encoder_for
from padless.data.examples.tokenizer import Tokenizer
from padless.data.sources.locate import locate
from padless.data.sources.rows import Block
from padless.data.store.prepare import Preparation
from padless.data.store.reader import MANIFEST, TOKENS, Store
from padless.util.disk import digest
from padless.util.errors import PadlessError

_MOST_GUESSES = 200_000
_OF_THE_PRESENT_RUN = {*OrderKeys.model_fields, "max_seq_len", "cache_dir"}


@dataclass(frozen=True, eq=False)
class _FormerInput:
    """Only its name is left."""

    name: str
    identity = size = None
    paths = ()

    def blocks(self) -> Iterator[Block]:
        return iter(())


def record_of(source: Source, store: Store) -> SourceRecord:
    keys = {key: value for key, value in source.dataset.given_values().items() if key not in _OF_THE_PRESENT_RUN}
    return _record(source.keys.name, store).model_copy(update={"keys": plain(keys)})


def _record(name: str, store: Store) -> SourceRecord:
    return SourceRecord(
        name=name, digest=store.digest, sequences=len(store), tokens=store.fed_tokens, weighed=store.weighed_tokens
    )


def match(recorded: Sequence[SourceRecord], present: Sequence[SourceRecord]) -> list[int | None]:
    """For each recorded source, the present one with the same tokens: of its own name, or else renamed."""
    found: list[int | None] = [None] * len(recorded)
    for is_renamed, (number, record) in itertools.product((False, True), enumerate(recorded)):
        for index, each in enumerate(present if found[number] is None else ()):
            if each.digest == record.digest and (is_renamed or each.name == record.name) and index not in found:
                found[number] = index
                break
    return found


def reopen(record: SourceRecord, present: DatasetConfig, tokenizer: Tokenizer) -> Store | None:
    """From its own keys, or if its files have changed, from what the cache has kept."""
    with contextlib.suppress(PadlessError):
        keys = {**record.keys, "max_seq_len": present.max_seq_len, "cache_dir": present.cache}
        dataset = type(present).parse(keys, record.name)
        store = Preparation(locate(dataset.location), encoder_for(dataset, tokenizer)).open()
        if store.digest == record.digest:
            return store
    cached = _manifests(present.cache).get(record.digest)
    return _cached_store(*cached) if cached else None


def _cached_store(folder: Path, manifest: dict[str, Any]) -> Store:
    """A manifest names only the first few files."""
    names = manifest["made_from"]
    count = int(Store(folder, [_FormerInput("")]).records_of(manifest["ledger"]["sequences"] - 1)["file"]) + 1
    others = [f"file {number + 1} of those with {names[0]}" for number in range(len(names), count)]
    return Store(folder, list(map(_FormerInput, [*names, *others])))


def _manifests(cache: Path) -> dict[str, tuple[Path, dict[str, Any]]]:
    """By digest, of the stores that hold their own tokens."""
    found = {}
    for path in sorted(cache.glob(f"stores/*/{MANIFEST}")):
        with contextlib.suppress(OSError, ValueError, LookupError):
            if (manifest := json.loads(path.read_bytes()))["bytes"][TOKENS]:
                found[manifest["digest"]] = path.parent, manifest
    return found


def identify(together: str, count: int, present: Sequence[SourceRecord], cache: Path) -> list[SourceRecord] | None:
    """The sources of a version 1 checkpoint, which holds only one digest of all their digests."""

    def search(digests: Sequence[str]) -> tuple[str, ...] | None:
        guesses = itertools.chain(itertools.combinations(digests, count), itertools.permutations(digests, count))
        return next((each for each in itertools.islice(guesses, _MOST_GUESSES) if digest(each) == together), None)

    own = {each.digest: each for each in present}
    if found := search([each.digest for each in present]):
        unused = list(present)  # Two sources may have the same tokens.
        return [unused.pop([each.digest for each in unused].index(wanted)) for wanted in found]
    cached = _manifests(cache)
    if not (found := search(list({**own, **cached}))):
        return None
    stores = {each: _cached_store(*cached[each]) for each in found if each not in own}
    unmatched = [each for each in present if each.digest not in found]

    def name_of(store: Store) -> str:
        """That of the source which now reads its file, if there is one."""
        file = Path(store.inputs[0].name).name
        return next((each.name for each in unmatched if file in str(each.keys)), file)

    return [own.get(each) or _record(name_of(stores[each]), stores[each]) for each in found]
