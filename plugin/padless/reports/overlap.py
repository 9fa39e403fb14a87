"""Training rows that are repeated, and evaluation rows that are in the training data."""

import contextlib
import sqlite3
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import xxhash

from padless.config.dataset import FinetuningConfig
from padless.reports.items import scan_rows
from padless.reports.printing import Report
from padless.reports.run import Run


class _Row(NamedTuple):
    example: bytes  # A checksum of all its tokens.
    prompt: bytes | None  # A checksum of those before the first that is trained.
    file: str
    row: int


def _rows(run: Run) -> Iterator[_Row]:
    has_prompts = isinstance(run.config.dataset, FinetuningConfig)
    for items in scan_rows(run.dataset):
        checksum, prompt = xxhash.xxh3_128(), None
        for item in items:
            tokens = item.example.tokens.astype(np.int64)
            checksum.update(tokens.data)
            first_trained = int(item.example.trained().argmax())
            if has_prompts and first_trained > 1:
                prompt = xxhash.xxh3_128_digest(tokens[:first_trained].data)
        yield _Row(checksum.digest(), prompt, items[0].input.name, items[0].row)


def find_overlap(training: Run, evaluations: Mapping[str, Run], most_listed: int) -> Report:
    """Compare rows as the model is fed them. The checksums lie in a temporary file, so memory stays flat."""
    report: Report = {"repeated_rows": 0, "repeated": [], "leaked_rows": 0, "leaked": []}

    def add(kind: str, row: _Row, first: tuple[str, int], **more: str) -> None:
        report[f"{kind}_rows"] += 1
        if len(report[kind]) < most_listed:
            report[kind].append(
                {"file": row.file, "row": row.row, "train_file": first[0], "train_row": first[1], **more}
            )

    with contextlib.closing(sqlite3.connect("")) as seen:
        seen.execute("create table rows (kind, key, file, row, primary key (kind, key)) without rowid")

        def first_with(kind: str, row: _Row) -> tuple[str, int] | None:
            query = "select file, row from rows where kind = ? and key = ?"
            return seen.execute(query, (kind, getattr(row, kind))).fetchone()

        for row in _rows(training):
            if first := first_with("example", row):
                add("repeated", row, first)
            keys = [(kind, key, row.file, row.row) for kind in ("example", "prompt") if (key := getattr(row, kind))]
            seen.executemany("insert or ignore into rows values (?, ?, ?, ?)", keys)
        for label, run in evaluations.items():
            for row in _rows(run):
                for kind in ("example", "prompt"):
                    if first := first_with(kind, row):
                        add("leaked", row, first, loader=label, same=kind)
                        break
    return report


def overlap_lines(report: Report) -> Iterator[str]:
    titles = {
        "repeated": "Training rows that repeat an earlier one",
        "leaked": "Eval rows that are in the training data",
    }
    for kind, title in titles.items():
        yield f"{title}: {report[f'{kind}_rows']:,}"
        for entry in report[kind]:
            same, first = entry.get("same", "example"), f"{entry['train_file']}, row {entry['train_row']}"
            yield f"  {entry['file']}, row {entry['row']} has the {same} of {first}"


def overlap_warnings(training: Run, evaluations: Mapping[str, Run]) -> list[str]:
    """Warn of evaluation rows that are in the training data."""
    if not evaluations:
        return []
    report = find_overlap(training, evaluations, 1)
    if not report["leaked"]:
        return []
    first = report["leaked"][0]
    return [
        f"Eval rows whose example or prompt is in the training data: {report['leaked_rows']:,}, such as row "
        f"{first['row']} of {first['file']}. `padless overlap` lists them."
    ]
