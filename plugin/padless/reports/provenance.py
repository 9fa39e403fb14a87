"""`padless show` and `padless find`: from a step to its rows, and back."""

import bisect
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from padless.batching.timeline import Position
from padless.data.sources.token_arrays import TokenArray
from padless.feeds.feed import Feed, Item, Rows
from padless.reports.run import Run
from padless.util.errors import PadlessError, suggest, warn_once

Entry = dict[str, Any]

_DECODING_CONTEXT = 8


def show(run: Run, step: int) -> list[Entry]:
    if step < 1:
        raise PadlessError(f"There is no step {step}. Steps count from 1, as Composer prints them.")
    if step > (last := run.steps()):
        raise PadlessError(
            f"The run ends at step {last}. To look further, raise `max_duration`, as in max_duration={step}ba."
        )
    if run.feed.timeline.position(step - 1) in run.feed.timeline.skipped:
        warn_once(f"Step {step} is in `skip_steps`, so it holds nothing.")
    return entries_of_step(run, step)


def entries_of_step(run: Run, step: int) -> list[Entry]:
    epoch, place = run.feed.timeline.position(step - 1)
    items = [
        item._replace(sequence=path) for item in run.feed.items(epoch, place) for path in item.sequence.sequences()
    ]
    entries = _entries(run.feed, [(step, epoch, item) for item in items])
    for number, (entry, item) in enumerate(zip(entries, items, strict=True)):
        if run.feed.config.dataset.keeps_groups_whole:
            entry["answer"] = ("chosen", "rejected")[number % 2]
        tokens, trained = item.sequence.tokens, item.sequence.trained()
        edges = [0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(tokens)]
        entry["text"] = _decode(run.feed, tokens)
        entry["parts"] = [
            {"trained": bool(trained[a]), "text": _decode(run.feed, tokens[a:b])} for a, b in itertools.pairwise(edges)
        ]
    return entries


def _decode(feed: Feed, tokens: np.ndarray) -> str:
    return feed.tokenizer.decode([tokens.tolist()])[0]


def _entries(feed: Feed, hits: Sequence[tuple[int, int, Item]]) -> list[Entry]:
    timeline = feed.timeline
    entries: list[Entry] = [
        {
            "step": step,
            "epoch": epoch,
            "source": feed.source_names[item.source],
            "file": item.input.name,
            "row": item.row,
            "start": item.start,
            "end": item.start + len(item.sequence.tokens),
            "trained": int(item.sequence.trained().sum()),
            **(
                {"pack": item.pack - timeline.first_place(timeline.position(step - 1)) + 1}
                if feed.config.dataset.packing
                else {}
            ),
            **({"file_offset": item.offset} if isinstance(item.input, TokenArray) else {}),
        }
        for step, epoch, item in hits
    ]
    for array in {item.input for _, _, item in hits if isinstance(item.input, TokenArray)}:
        own = sorted((each for each in entries if each["file"] == array.name), key=lambda each: each["file_offset"])
        offsets = [each["file_offset"] for each in own]
        for start, end, name in array.document_ids():
            for entry in own[bisect.bisect_left(offsets, start) : bisect.bisect_left(offsets, end)]:
                entry["document_id"] = name
    return entries


def find_row(run: Run, file: str | None, row: int) -> list[Entry]:
    wanted = [Rows(source, each, row, row) for source, each in _inputs_named(run.feed, file)]
    entries = _find(run, wanted)
    for store in () if entries else run.feed.known_stores() or ():
        names = {each.input.name for each in wanted}
        for note in (note for note in store.notes() if note["row"] == row and note["file"] in names):
            warn_once(f"Row {row} of {note['file']} was {note['fate']}: {note['reason'].rstrip('.')}.")
    return entries


def _inputs_named(feed: Feed, file: str | None) -> list[tuple[int, Any]]:
    """By any path that leads to it, or by the end of its name if that is the end of no other."""
    inputs = [(source, each) for source, own in enumerate(feed.inputs) for each in own]
    real = os.path.realpath(os.path.expanduser(file or ""))
    found = [(source, each) for source, each in inputs if file is None or os.path.realpath(each.name) == real]
    found = found or [
        (source, each) for source, each in inputs if each.name.endswith(f"/{file}") and not os.path.exists(real)
    ]
    names = sorted({each.name for _, each in found})
    if len(names) > 1:
        raise PadlessError(f"Name one file with --file, such as {names[0]} or {names[1]}.")
    if not names:
        raise PadlessError(f"This loader does not read {file}. {suggest(file, [each.name for _, each in inputs[:50]])}")
    return found


def find_document(run: Run, name: str) -> list[Entry]:
    """By its id in the sidecar of a token array."""
    wanted = []
    for source, store in enumerate(run.feed.catalogue().stores if run.feed.known_stores() else ()):
        for file, array in enumerate(store.inputs):
            for start, end, found in array.document_ids() if isinstance(array, TokenArray) else ():
                if found == name:
                    numbers = store.numbers_of(file, 1, 1 << 62)
                    own = store.records[numbers.start : numbers.stop]
                    rows = own["row"][bisect.bisect_left(own["offset"], start) : bisect.bisect_left(own["offset"], end)]
                    wanted += [Rows(source, array, row, row) for row in set(rows.tolist())]
    return _find(run, wanted)


def find_text(run: Run, text: str, file: str | None = None) -> list[Entry]:
    """In what the model is fed, so text that was truncated away is not found."""
    if not text:
        raise PadlessError("--text is empty. Give the words to look for.")
    name = _inputs_named(run.feed, file)[0][1].name if file else None
    holders = [item for item in _holders(run.feed, text) if name in (None, item.input.name)]
    places = {(item.source, item.input.name, item.row, item.start) for item in holders}
    rows = {
        (item.source, item.input.name, item.row): Rows(item.source, item.input, item.row, item.row) for item in holders
    }
    return _find(run, list(rows.values()), places)


def _holders(feed: Feed, text: str) -> Iterator[Item]:
    items = itertools.chain.from_iterable(feed.scan())
    rows = (list(own) for _, own in itertools.groupby(items, lambda item: (item.source, item.input.name, item.row)))
    while batch := list(itertools.islice(rows, 256)):
        tokens = [np.concatenate([item.sequence.tokens for item in pieces]) for pieces in batch]
        for pieces, ids, whole in zip(
            batch, tokens, feed.tokenizer.decode([each.tolist() for each in tokens]), strict=True
        ):
            if text in whole:
                yield from _pieces_with(feed, text, whole, ids, pieces)


def _pieces_with(feed: Feed, text: str, whole: str, tokens: np.ndarray, pieces: list[Item]) -> Iterator[Item]:
    """A row is searched as a whole, since the text may straddle two of its sequences."""
    ends = np.cumsum([len(item.sequence.tokens) for item in pieces[:-1]], dtype=np.int64).tolist()
    # A token's text may depend on those just before it, so each piece is measured behind a few of them.
    edges = [(max(0, start - _DECODING_CONTEXT), start, end) for start, end in itertools.pairwise([0, *ends])]
    sizes = (
        len(_decode(feed, tokens[lead:end])) - len(_decode(feed, tokens[lead:start])) for lead, start, end in edges
    )
    characters, given = list(itertools.accumulate(sizes)), 0
    for match in re.finditer(re.escape(text), whole):
        first = max(given, bisect.bisect_right(characters, match.start()))
        given = bisect.bisect_left(characters, match.end()) + 1
        yield from pieces[first:given]


def _find(run: Run, wanted: Sequence[Rows], places: set[tuple[int, str, int, int]] | None = None) -> list[Entry]:
    last, timeline = run.steps(), run.feed.timeline
    hits = [
        (step, epoch, item)
        for epoch in range(timeline.position(max(last - 1, 0)).epoch + 1)
        for place, item in run.feed.find(wanted, epoch)
        if (step := timeline.steps_before(Position(epoch, place)) + 1) <= last
        and (places is None or (item.source, item.input.name, item.row, item.start) in places)
    ]
    return _entries(run.feed, hits)
