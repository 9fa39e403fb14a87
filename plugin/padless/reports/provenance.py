"""`padless show` and `padless find`: from a step to its rows, and back."""

import bisect
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from padless.batching.timeline import Position
from padless.data.concat import ConcatDataset
from padless.data.examples.tokenizer import Tokenizer
from padless.data.sources.rows import Input
from padless.data.sources.token_arrays import TokenArray
from padless.order.order import Picks
from padless.reports.items import Item, read_items, scan_rows
from padless.reports.printing import Report
from padless.reports.run import Run
from padless.util.errors import BadRow, PadlessError, suggest, warn_once
from padless.util.ranges import find_in_runs

_DECODING_CONTEXT = 8
_ROWS_DECODED_AT_ONCE = 256


class _Row(NamedTuple):
    source: int
    file: int
    number: int


def show(run: Run, step: int) -> list[Report]:
    """Describe each sequence of a step, which counts from 1, and refuse a step that the run does not have."""
    if step < 1:
        raise PadlessError(f"There is no step {step}. Steps count from 1, as Composer prints them.")
    if step > (last := run.steps()):
        raise PadlessError(
            f"The run ends at step {last}. To look further, raise `max_duration`, as in max_duration={step}ba."
        )
    if run.timeline.position(step - 1) in run.timeline.skipped:
        warn_once(f"Step {step} is in `skip_steps`, so it holds nothing.")
    return entries_of_step(run, step)


def entries_of_step(run: Run, step: int) -> list[Report]:
    """Describe each sequence of a step, with its text and the parts of that which are trained."""
    position, entries = run.timeline.position(step - 1), []
    items = read_items(run.dataset, run.schedule.windows.picks(position))
    for item in items:
        for entry, sequence in zip(_entries(run, position, item), item.example.sequences(), strict=True):
            tokens, trained = sequence.tokens, sequence.trained()
            edges = [0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(tokens)]
            entry["text"] = _decode(run.tokenizer, tokens)
            entry["parts"] = [
                {"trained": bool(trained[start]), "text": _decode(run.tokenizer, tokens[start:end])}
                for start, end in itertools.pairwise(edges)
            ]
            entries.append(entry)
    _add_document_ids(entries, items)
    return entries


def find_row(run: Run, file_name: str | None, row: int) -> list[Report]:
    """List the steps that hold a row. If none does, say what became of it."""
    files = _files_named(run.dataset, file_name)
    entries = _find(run, [_Row(source, file, row) for source, file in files])
    if not entries:
        names = {run.dataset.inputs[source][file].name for source, file in files}
        for note in itertools.chain.from_iterable(store.notes() for store in run.dataset.known_stores() or ()):
            if note["row"] == row and note["file"] in names:
                warn_once(f"Row {row} of {note['file']} was {note['fate']}: {note['reason'].rstrip('.')}.")
    return entries


def find_document(run: Run, document_id: str) -> list[Report]:
    """List the steps that hold a document, by the field `id` of its row, or its id in the sidecar of a token array."""
    rows, has_ids = [], False
    for source, inputs in enumerate(run.dataset.inputs):
        for file, given in enumerate(inputs):
            if isinstance(given, TokenArray):
                for start, end, name in given.document_ids():
                    has_ids = True
                    if name == document_id:
                        rows += _rows_in_span(run.dataset, source, file, start, end)
            else:
                for number, name in _row_ids(given):
                    has_ids = True
                    if name == document_id:
                        rows.append(_Row(source, file, number))
    if not has_ids:
        raise PadlessError(
            "This data has no ids: no row has the field `id`, and no token array has a sidecar. Use --row or --text."
        )
    if not rows:
        warn_once(f"No document has the id {document_id}.")
    return _find(run, rows)


def _row_ids(given: Input) -> Iterator[tuple[int, str]]:
    """Yield the number and the `id` of each row that has one."""
    for block in given.blocks():
        for number, fields in block.rows():
            if not isinstance(fields, BadRow) and fields.get("id") is not None:
                yield number, str(fields["id"])


def _rows_in_span(dataset: ConcatDataset, source: int, file: int, start: int, end: int) -> list[_Row]:
    """Return the rows of a token array that begin between two offsets."""
    store = dataset.stores()[source]
    examples = store.numbers_of(file, 1, 1 << 62)
    records = store.records[examples.start : examples.stop]
    first, last = (bisect.bisect_left(records["offset"], offset) for offset in (start, end))
    return [_Row(source, file, row) for row in set(records["row"][first:last].tolist())]


def find_text(run: Run, text: str, file_name: str | None = None) -> list[Report]:
    """List the steps whose sequences have a text. Text that was truncated away is not found."""
    if not text:
        raise PadlessError("--text is empty. Give the words to look for.")
    inputs, wanted_name = run.dataset.inputs, None
    if file_name:
        source, file = _files_named(run.dataset, file_name)[0]
        wanted_name = inputs[source][file].name
    holders = [(item, number) for item, number in _with_text(run, text) if wanted_name in (None, item.input.name)]
    rows = {_Row(item.source, inputs[item.source].index(item.input), item.row) for item, _ in holders}
    return _find(run, list(rows), {(item.row_key, item.start, number) for item, number in holders})


def _find(run: Run, rows: Sequence[_Row], wanted: set[tuple[object, int, int]] | None = None) -> list[Report]:
    """Describe each turn of these rows' sequences, or of the `wanted` ones, given by row, start and number."""
    located = [run.dataset.locate(source, file, number, number) for source, file, number in rows]
    indices, entries, items = np.concatenate([np.empty(0, np.int64), *located]), [], []
    for position, item in _turns(run, indices) if len(indices) else ():
        for number, entry in enumerate(_entries(run, position, item)):
            if wanted is None or (item.row_key, item.start, number) in wanted:
                entries.append(entry)
                items.append(item)
    _add_document_ids(entries, items)
    return entries


def _turns(run: Run, indices: np.ndarray) -> Iterator[tuple[Position, Item]]:
    """Yield the examples at these indices whenever the run has them, each with its step."""
    end = run.timeline.position(run.steps())
    for epoch in range(end.epoch + (end.step > 0)):
        for window in run.schedule.windows.starting_at(Position(epoch, 0)):
            hits = np.flatnonzero(np.isin(window.indices, indices))
            steps = window.first_step + find_in_runs(window.bounds, hits)[0]
            if epoch == end.epoch:
                hits, steps = hits[steps < end.step], steps[steps < end.step]
            step_of_place = dict(zip(window.places[hits].tolist(), steps.tolist(), strict=True))
            for item in read_items(run.dataset, Picks(window.indices[hits], window.places[hits])):
                yield Position(epoch, step_of_place[item.place]), item
            if Position(epoch, window.steps.stop) >= end:
                return


def _entries(run: Run, position: Position, item: Item) -> Iterator[Report]:
    """Describe each sequence of an example."""
    names = run.config.dataset.sequence_names
    for number, sequence in enumerate(item.example.sequences()):
        entry = _entry(run, position, item._replace(example=sequence))
        yield {**entry, "answer": names[number]} if names else entry


def _entry(run: Run, position: Position, item: Item) -> Report:
    entry = {
        "step": run.timeline.steps_before(position) + 1,
        "epoch": position.epoch,
        "source": run.dataset.names[item.source],
        "file": item.input.name,
        "row": item.row,
        "start": item.start,
        "end": item.start + len(item.example.tokens),
        "trained": int(item.example.trained().sum()),
    }
    if run.config.dataset.packing:
        entry["pack"] = item.place - run.timeline.first_place(position) + 1
    if isinstance(item.input, TokenArray):
        entry["file_offset"] = item.offset
    return entry


def _add_document_ids(entries: list[Report], items: list[Item]) -> None:
    for array in {item.input for item in items if isinstance(item.input, TokenArray)}:
        in_array = [entry for entry in entries if entry["file"] == array.name]
        in_array.sort(key=lambda entry: entry["file_offset"])
        offsets = [entry["file_offset"] for entry in in_array]
        for start, end, name in array.document_ids():
            for entry in in_array[bisect.bisect_left(offsets, start) : bisect.bisect_left(offsets, end)]:
                entry["document_id"] = name


def _files_named(dataset: ConcatDataset, name: str | None) -> list[tuple[int, int]]:
    """Return the source and the number of one file, in each source that reads it.

    It is named by any path that leads to it, or by the end of its name if that is the end of no other.
    """
    names = {
        (source, file): given.name for source, inputs in enumerate(dataset.inputs) for file, given in enumerate(inputs)
    }
    real_path = os.path.realpath(os.path.expanduser(name or ""))
    matches = [key for key, path in names.items() if name is None or os.path.realpath(path) == real_path]
    if not matches and not os.path.exists(real_path):
        matches = [key for key, path in names.items() if path.endswith(f"/{name}")]
    distinct = sorted({names[key] for key in matches})
    if len(distinct) > 1:
        raise PadlessError(f"Name one file with --file, such as {distinct[0]} or {distinct[1]}.")
    if not distinct:
        raise PadlessError(f"This loader does not read {name}. {suggest(name, list(names.values())[:50])}")
    return matches


def _decode(tokenizer: Tokenizer, tokens: np.ndarray) -> str:
    return tokenizer.decode([tokens.tolist()])[0]


def _with_text(run: Run, text: str) -> Iterator[tuple[Item, int]]:
    """Yield each example that holds a text, with the number of the sequence that does.

    A document is searched as a whole, since the text may straddle two of its pieces.
    """
    rows = scan_rows(run.dataset)
    while chunk := list(itertools.islice(rows, _ROWS_DECODED_AT_ONCE)):
        searched: list[tuple[list[Item], int, np.ndarray]] = []
        for pieces in chunk:
            if any(item.example.forks for item in pieces):
                for item in pieces:
                    searched += [([item], number, own.tokens) for number, own in enumerate(item.example.sequences())]
            else:
                searched.append((pieces, 0, np.concatenate([item.example.tokens for item in pieces])))
        texts = run.tokenizer.decode([tokens.tolist() for _, _, tokens in searched])
        for (pieces, number, tokens), whole_text in zip(searched, texts, strict=True):
            if text in whole_text:
                for item in _pieces_with_text(run.tokenizer, text, whole_text, tokens, pieces):
                    yield item, number


def _pieces_with_text(
    tokenizer: Tokenizer, text: str, row_text: str, tokens: np.ndarray, pieces: list[Item]
) -> Iterator[Item]:
    def characters_in(start: int, end: int) -> int:
        # A token's text may depend on those just before it, so a piece is measured behind a few of them.
        lead = max(0, start - _DECODING_CONTEXT)
        return len(_decode(tokenizer, tokens[lead:end])) - len(_decode(tokenizer, tokens[lead:start]))

    token_ends = itertools.accumulate((len(item.example.tokens) for item in pieces[:-1]), initial=0)
    character_ends = list(itertools.accumulate(itertools.starmap(characters_in, itertools.pairwise(token_ends))))
    pieces_given = 0
    for match in re.finditer(re.escape(text), row_text):
        first = max(pieces_given, bisect.bisect_right(character_ends, match.start()))
        pieces_given = bisect.bisect_left(character_ends, match.end()) + 1
        yield from pieces[first:pieces_given]
