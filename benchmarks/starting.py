"""How the time to a loader's first batch grows with its stages and its streams."""

import json
import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from benchmarks.results import Result
from padless import Steps

_REPEATS = 3
_ROWS = [{"text": f"This is row {number}."} for number in range(2000)]


def _seconds_to_start(options: Namespace, dataset: dict[str, Any]) -> float:
    start = time.perf_counter()
    next(iter(Steps("text", options.tokenizer, {"max_seq_len": 64, "shuffle": True, **dataset}, global_batch_size=8)))
    return time.perf_counter() - start


def _growth(options: Namespace, what: str, few: dict[str, Any], many: dict[str, Any], counts: str) -> Result:
    for dataset in (few, many):  # The first start tokenises and hashes, once.
        _seconds_to_start(options, dataset)
    times = [(_seconds_to_start(options, many), _seconds_to_start(options, few)) for _ in range(_REPEATS)]
    ratios = [larger / smaller for larger, smaller in times]
    larger, smaller = map(statistics.median, zip(*times, strict=True))
    detail = f"{larger:.2f} and {smaller:.2f} s"
    return Result(f"Time to start, {what}", counts, statistics.median(ratios), "x", detail, (min(ratios), max(ratios)))


def _stages(count: int, names: list[str]) -> list[dict[str, Any]]:
    return [
        {"at": f"{10 * stage}ba", "weights": {name: 1 + (stage + number) % 3 for number, name in enumerate(names)}}
        for stage in range(1, count + 1)
    ]


def starting(options: Namespace) -> Iterator[Result]:
    from streaming import MDSWriter

    names = ["a", "b", "c"]
    for name in names:
        (options.scratch / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in _ROWS))
    sources = {name: {"path": str(options.scratch / f"{name}.jsonl"), "weight": 1} for name in names}
    few, many = ({"sources": sources, "stages": _stages(count, names)} for count in (100, 1000))
    yield _growth(options, "1,000 stages", few, many, "100 stages")

    folders = [str(options.scratch / f"stream{number}") for number in range(100)]
    for folder in folders:
        with MDSWriter(out=folder, columns={"text": "str"}, size_limit=1 << 14) as writer:
            for row in _ROWS:
                writer.write({"text": f"{row['text']} {folder}"})

    def streams(count: int) -> dict[str, Any]:
        keys = {f"stream{number}": {"local": folders[number]} for number in range(count)}
        return {"streams": keys, "stages": _stages(2, list(keys))}

    yield _growth(options, "100 streams through 2 stages", streams(10), streams(100), "10 streams")
