"""Telling which of a run's recorded sources are still there, and finding those that are not."""

import contextlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from padless.config.dataset import DatasetConfig, OrderKeys
from padless.config.keys import plain
from padless.config.loader import Source
from padless.data.examples.kinds import encoder_for
from padless.data.examples.tokenizer import Tokenizer
from padless.data.sources.downloads import reading_signed_copies
from padless.data.sources.locate import locate
from padless.data.sources.rows import Block
from padless.data.store.prepare import Preparation
from padless.data.store.reader import MANIFEST, TOKENS, Store
from padless.order.mixtures import SourceRecord
from padless.util.disk import digest
from padless.util.errors import PadlessError
from padless.util.secrets import name_without_secrets

Manifest = dict[str, Any]
_MOST_GUESSES = 200_000
_OF_THE_PRESENT_RUN = {*OrderKeys.model_fields, "max_seq_len", "cache_dir", "rows", "examples"}


@dataclass(frozen=True, eq=False)
class _FormerInput:
    """A file of which only the name is left."""

    name: str
    identity = size = None
    paths = ()

    def blocks(self) -> Iterator[Block]:
        return iter(())


def record_of(source: Source, store: Store) -> SourceRecord:
    """Describe a present source for the run's history."""
    keys = {key: value for key, value in source.dataset.given_values().items() if key not in _OF_THE_PRESENT_RUN}
    return _record(source.keys.name, store).model_copy(update={"keys": plain(keys)})


def _record(name: str, store: Store) -> SourceRecord:
    return SourceRecord(
        name=name,
        digest=store.digest,
        examples=len(store),
        tokens=store.fed_tokens,
        weighed_tokens=store.weighed_tokens,
    )


def match(recorded: Sequence[SourceRecord], present: Sequence[SourceRecord]) -> list[int | None]:
    """For each recorded source, return the present one with the same tokens: of its own name, or else renamed."""
    matches: list[int | None] = [None] * len(recorded)
    unmatched = defaultdict[str, list[int]](list)
    for index, candidate in enumerate(present):
        unmatched[candidate.digest].append(index)
    for needs_same_name in (True, False):
        for number, record in enumerate(recorded):
            if matches[number] is not None:
                continue
            for index in unmatched[record.digest]:
                has_name = present[index].name == record.name or not needs_same_name
                if has_name and present[index].has_data_of(record):
                    matches[number] = index
                    unmatched[record.digest].remove(index)
                    break
    return matches


def reopen(record: SourceRecord, present: DatasetConfig, tokenizer: Tokenizer) -> Store | None:
    """Open a past source from its own keys or, if its files have changed, from what the cache has kept."""
    with contextlib.suppress(PadlessError), reading_signed_copies():
        keys = {**record.keys, "max_seq_len": present.max_seq_len, "cache_dir": present.cache}
        dataset = type(present).parse(keys, record.name)
        store = Preparation(locate(dataset.location), encoder_for(dataset, tokenizer)).open()
        if store.digest == record.digest:
            return store
    cached = _manifests(present.cache).get(record.digest)
    return _cached_store(*cached) if cached else None


def _cached_store(folder: Path, manifest: Manifest) -> Store:
    """Open a store whose files are gone. Its manifest names only the first few of them."""
    names = [name_without_secrets(name) for name in manifest["made_from"]]  # An earlier padless kept them whole.
    count = int(Store(folder, [_FormerInput("")]).records_of(manifest["ledger"]["sequences"] - 1)["file"]) + 1
    others = [f"file {number + 1} of those with {names[0]}" for number in range(len(names), count)]
    return Store(folder, list(map(_FormerInput, [*names, *others])))


def _manifests(cache: Path) -> dict[str, tuple[Path, Manifest]]:
    """Return the folder and the manifest of each store that holds its own tokens, by its digest."""
    manifests = {}
    for path in sorted(cache.glob(f"stores/*/{MANIFEST}")):
        with contextlib.suppress(OSError, ValueError, LookupError):
            if (manifest := json.loads(path.read_bytes()))["bytes"][TOKENS]:
                manifests[manifest["digest"]] = path.parent, manifest
    return manifests


def _search(joint_digest: str, count: int, digests: Sequence[str]) -> tuple[str, ...] | None:
    guesses = itertools.chain(itertools.combinations(digests, count), itertools.permutations(digests, count))
    return next((guess for guess in itertools.islice(guesses, _MOST_GUESSES) if digest(guess) == joint_digest), None)


def identify_among(joint_digest: str, count: int, present: Sequence[SourceRecord]) -> list[SourceRecord] | None:
    """Find the sources of a checkpoint that holds only one digest of all their digests, among the present ones."""
    digests = _search(joint_digest, count, [record.digest for record in present])
    if not digests:
        return None
    unused = list(present)  # Two sources may have the same tokens.
    return [unused.pop([record.digest for record in unused].index(wanted)) for wanted in digests]


def identify(joint_digest: str, count: int, present: Sequence[SourceRecord], cache: Path) -> list[SourceRecord] | None:
    """Find the prepared sources of a version 1 checkpoint, among the present ones and the stores in the cache."""
    if records := identify_among(joint_digest, count, present):
        return records
    present_by_digest, cached = {record.digest: record for record in present}, _manifests(cache)
    digests = _search(joint_digest, count, list({**present_by_digest, **cached}))
    if not digests:
        return None
    unmatched = [record for record in present if record.digest not in digests]

    def record_from_cache(wanted: str) -> SourceRecord:
        """It gets the name of the source that now reads its file, if there is one."""
        store = _cached_store(*cached[wanted])
        file = Path(store.inputs[0].name).name
        return _record(next((record.name for record in unmatched if file in str(record.keys)), file), store)

    return [present_by_digest.get(wanted) or record_from_cache(wanted) for wanted in digests]
