"""Training rows that are repeated, and evaluation rows that are in the training data."""

import contextlib
import itertools
import sqlite3
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from padless.config.dataset import FinetuningConfig
from padless.feeds.feed import Feed


class _Row(NamedTuple):
    example: bytes  # A checksum of all its tokens.
    prompt: bytes | None  # And of those before the first that is trained.
    file: str
    row: int


def _rows(feed: Feed) -> Iterator[_Row]:
    has_prompts = isinstance(feed.config.dataset, FinetuningConfig)
    items = itertools.chain.from_iterable(feed.scan())
    for (_, file, row), own in itertools.groupby(items, lambda item: (item.source, item.input.name, item.row)):
        example, prompt = xxhash.xxh3_128(), None
        for tokens, trained in ((item.sequence.tokens.astype(np.int64), item.sequence.trained()) for item in own):
            example.update(tokens.data)
            if has_prompts and (start := int(trained.argmax())) > 1:
                prompt = xxhash.xxh3_128_digest(tokens[:start].data)
        yield _Row(example.digest(), prompt, file, row)


def find_overlap(training: Feed, evaluations: Mapping[str, Feed], most_listed: int) -> dict[str, Any]:
    """Rows are compared as the model is fed them. The checksums lie in a temporary file, so memory stays flat."""
    found: dict[str, Any] = {"repeated_rows": 0, "repeated": [], "leaked_rows": 0, "leaked": []}

    def add(kind: str, row: _Row, first: tuple[str, int], **more: str) -> None:
        found[f"{kind}_rows"] += 1
        if len(found[kind]) < most_listed:
            found[kind].append(
                {"file": row.file, "row": row.row, "train_file": first[0], "train_row": first[1], **more}
            )

    with contextlib.closing(sqlite3.connect("")) as seen:
        seen.execute("create table rows (kind, key, file, row, primary key (kind, key)) without rowid")

        def first_with(kind: str, row: _Row) -> Any:
            query = "select file, row from rows where kind = ? and key = ?"
            return seen.execute(query, (kind, getattr(row, kind))).fetchone()

        for row in _rows(training):
            if first := first_with("example", row):
                add("repeated", row, first)
            keys = [(kind, key, row.file, row.row) for kind in ("example", "prompt") if (key := getattr(row, kind))]
            seen.executemany("insert or ignore into rows values (?, ?, ?, ?)", keys)
        for label, feed in evaluations.items():
            for row in _rows(feed):
                if kind := next((each for each in ("example", "prompt") if first_with(each, row)), None):
                    add("leaked", row, first_with(kind, row), loader=label, same=kind)
    return found


def overlap_lines(found: Mapping[str, Any]) -> Iterator[str]:
    titles = {
        "repeated": "Training rows that repeat an earlier one",
        "leaked": "Eval rows that are in the training data",
    }
    for kind, title in titles.items():
        yield f"{title}: {found[f'{kind}_rows']:,}"
        for each in found[kind]:
            same = each.get("same", "example")
            yield f"  {each['file']}, row {each['row']} has the {same} of {each['train_file']}, row {each['train_row']}"


def overlap_warnings(training: Feed, evaluations: Mapping[str, Feed]) -> list[str]:
    if not evaluations or not (found := find_overlap(training, evaluations, 1))["leaked"]:
        return []
    first = found["leaked"][0]
    return [
        f"Eval rows whose example or prompt is in the training data: {found['leaked_rows']:,}, such as row "
        f"{first['row']} of {first['file']}. `padless overlap` lists them."
    ]
