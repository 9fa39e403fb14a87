"""What checksums and stages cost in a large store, which `scale` has prepared."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import padless
from benchmarks.duel import on_release
from benchmarks.results import Result, median_ratio


def _reader(options: Namespace, dataset: dict[str, Any], step: int = -1) -> list[str]:
    return [sys.executable, "-m", "benchmarks.reader", options.model, json.dumps(dataset), str(step)]


def _in_turn(*commands: list[str]) -> list[dict[str, list[float]]]:
    """Each runs twice, in the order a, b, b, a."""
    runs = [json.loads(subprocess.check_output(each)) for each in (*commands, *reversed(commands))]
    return [{key: a[key] + b[key] for key in ("resume", "read")} for a, b in zip(runs[:2], runs[:1:-1], strict=True)]


def _ratio(measure: str, against: str, ours: list[float], theirs: list[float]) -> Result:
    ratio, spread = median_ratio(ours, theirs)
    return Result(measure, against, ratio, "x", f"{np.median(ours):.2f} and {np.median(theirs):.2f} s", spread)


def _as_version_1(cache: Path) -> str:
    """The same stores without their checksums, as the release would have made them."""
    old = cache.with_name(f"{cache.name}-version-1")
    shutil.copytree(cache / "stores", old / "stores", copy_function=os.link, ignore=shutil.ignore_patterns("*.sums"))
    for path in old.glob("stores/*/manifest.json"):
        manifest = json.loads(path.read_text())
        path.unlink()
        del manifest["sum"]
        path.write_text(json.dumps({**manifest, "version": 1}))
    return str(old)


def checking(options: Namespace, lines: Path) -> Iterator[Result]:
    """Over a whole epoch, in which each block is checked once."""
    path = options.scratch / "million.txt"
    with lines.open("rb") as file:
        path.write_bytes(b"".join(itertools.islice(file, 1_000_000)))
    dataset = {"path": str(path), "max_seq_len": 2048, "shuffle": True, "cache_dir": str(options.scratch / "million")}
    padless.Steps("text", options.tokenizer, dataset, global_batch_size=8)
    old = {"cache_dir": _as_version_1(options.scratch / "million")}
    for name, keys in (("packed", {**dataset, "packing": True}), ("unpacked", dataset)):
        checked, plain = _in_turn(_reader(options, keys, 0), _reader(options, {**keys, **old}, 0))
        yield _ratio(
            f"Time to read an epoch of a million lines, {name}", "no checksums", checked["read"], plain["read"]
        )


def resuming(options: Namespace, dataset: dict[str, Any]) -> Iterator[Result]:
    old = {"cache_dir": _as_version_1(Path(dataset["cache_dir"]))}
    packed = {**dataset, "packing": True}
    ours, theirs = _in_turn(_reader(options, packed), on_release(options, _reader(options, {**packed, **old})))
    release = f"padless {options.release}"
    yield _ratio("Time to resume late in 20 million lines", release, ours["resume"], theirs["resume"])

    small = options.scratch / "small.txt"
    small.write_text("".join(f"Line {number} of another source.\n" for number in range(100_000)))
    sources = {"large": {"path": dataset["path"], "weight": 9}, "small": {"path": str(small), "weight": 1}}
    mix = {**dataset, "path": None, "sources": sources, "packing": True}
    steps = json.loads(subprocess.check_output(_reader(options, mix)))["steps_per_epoch"]
    stages = [{"at": f"{steps * n // 11}ba", "weights": {"large": 20 - n, "small": n}} for n in range(1, 11)]
    staged, plain = _in_turn(_reader(options, {**mix, "stages": stages}), _reader(options, mix))
    yield _ratio(
        "Time to resume late in 20 million lines, after ten stages", "no stages", staged["resume"], plain["resume"]
    )
