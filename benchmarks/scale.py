"""Time and memory as a corpus grows. Each measurement has a process of its own."""

import contextlib
import multiprocessing
import random
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.data_path import PackedEpoch
from benchmarks.results import Result
from benchmarks.resuming import resuming

_SIZES = (2_000_000, 20_000_000)


def _private_memory(process: psutil.Process) -> int:
    """Of the process and its workers, without the pages of files, which are shared and can be dropped."""
    total = 0
    for member in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            memory = member.memory_info()
            total += memory.rss - memory.shared
    return total


def _report(pipe: Any, function: Callable[..., float], *arguments: Any) -> None:
    pipe.send(function(*arguments))


def _measure(function: Callable[..., float], *arguments: Any) -> tuple[float, float]:
    """The seconds that the function reports, and its peak of private memory in MB."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_report, args=(theirs, function, *arguments))
    process.start()
    theirs.close()
    peak, watched = 0, psutil.Process(process.pid)
    while not ours.poll(0.05):
        peak = max(peak, _private_memory(watched))
    seconds = ours.recv()
    process.join()
    return seconds, peak / 1e6


def _open_and_seek(model: str, dataset: dict[str, Any], more_steps: int) -> float:
    from transformers import AutoTokenizer

    from padless import build_text_loader

    tokenizer, start = AutoTokenizer.from_pretrained(model), time.perf_counter()
    loader = build_text_loader(tokenizer, 8, dataset).dataloader
    loader.dataset.load_state_dict({**loader.dataset.state_dict(), "step": len(loader) - 1})
    next(iter(loader))
    seconds = time.perf_counter() - start
    for _ in zip(range(more_steps), loader, strict=False):
        pass
    return seconds


def _index(dataset: dict[str, Any]) -> float:
    from padless.config.dataset import TextConfig
    from padless.data.sources.line_index import LineIndex
    from padless.data.sources.locate import locate

    config, start = TextConfig.parse(dataset, "dataset"), time.perf_counter()
    LineIndex(locate(config.location), config.cache)
    return time.perf_counter() - start


def _plan_an_epoch(count: int) -> float:
    lengths, draw = np.empty(count, np.int32), np.random.default_rng(0)
    for part in np.array_split(lengths, 100):
        part[:] = draw.lognormal(5.5, 1, len(part)).clip(2, 2048)
    start = time.perf_counter()
    planned = PackedEpoch(lengths, 2048, 1024).count_sequences()
    if planned != count:
        raise SystemExit(f"The epoch has {planned} of {count} sequences.")
    return time.perf_counter() - start


def _write_lines(path: Path, count: int, text: list[str]) -> None:
    """Short lines, so that what each line costs is not hidden behind tokenising."""
    draw = random.Random(0)
    starts = (draw.randrange(len(text) - 40) for _ in range(100_000))
    block = "".join(" ".join(text[start : start + draw.randint(2, 12)]) + "\n" for start in starts).encode()
    with path.open("wb") as file:
        for _ in range(count // 100_000):
            file.write(block)


def scale(options: Namespace) -> Iterator[Result]:
    text = " ".join(row["prompt"] for row in options.sets[-1].rows()[:3000]).split()
    measured = []
    for count in _SIZES:
        path = options.scratch / "lines.txt"
        _write_lines(path, count, text)
        dataset = {
            "path": str(path),
            "max_seq_len": 2048,
            "shuffle": True,
            "cache_dir": str(options.scratch / str(count)),
        }
        packed, lazy = {**dataset, "packing": True}, {**dataset, "lazy": True}
        indexing = path.stat().st_size / 1e6 / _measure(_index, lazy)[0]
        runs = [
            _measure(_open_and_seek, options.model, keys, steps)
            for keys, steps in ((packed, 0), (packed, 2000), (lazy, 2000))
        ]
        stored = sum(file.stat().st_size for file in Path(dataset["cache_dir"], "stores").rglob("*.bin")) / count
        measured.append((indexing, *runs, stored, path.stat().st_size / count))
    (_, *small, _, _), (indexing, *large, stored, width) = measured
    between = "20 million lines against 2 million"
    detail = f"{large[0][0]:.0f} and {small[0][0]:.0f} s; a line of {width:.0f} bytes takes {stored:.0f} in the store"
    yield Result("Time to prepare text", between, large[0][0] / small[0][0], "x", detail)
    for what, a, b in zip(("while preparing", "of a rank, packed", "of a rank, `lazy`"), large, small, strict=True):
        yield Result(f"More private memory {what}", between, a[1] - b[1], "MB", f"{a[1]:,.0f} and {b[1]:,.0f} MB")
    yield Result("`lazy` indexing, one core", "", indexing, "MB/s", "20 million lines, with hashing")
    yield from resuming(options, dataset)
    seconds, memory = _measure(_plan_an_epoch, 100_000_000)
    yield Result("Plan a packed epoch of 100 million lengths", "", seconds, "s", f"{memory / 1e3:.2f} GB")
