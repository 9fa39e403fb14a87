"""What checksums and stages cost in a large store, which `scale` has prepared."""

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

from benchmarks.duel import on_release
from benchmarks.results import Result, median_ratio

_STEPS = 2000


def _reader(options: Namespace, dataset: dict[str, Any], steps: int) -> list[str]:
    return [sys.executable, "-m", "benchmarks.reader", options.model, json.dumps(dataset), str(steps)]


def _in_turn(*commands: list[str]) -> list[dict[str, list[float]]]:
    """Each runs twice, in the order a, b, b, a."""
    runs = [json.loads(subprocess.check_output(each)) for each in (*commands, *reversed(commands))]
    return [{key: a[key] + b[key] for key in ("resume", "read")} for a, b in zip(runs[:2], runs[:1:-1], strict=True)]


def _ratio(measure: str, against: str, ours: list[float], theirs: list[float]) -> Result:
    ratio, spread = median_ratio(ours, theirs)
    return Result(measure, against, ratio, "x", f"{np.median(ours):.2f} and {np.median(theirs):.2f} s", spread)


def _as_version_1(cache: Path) -> str:
    """The same stores without their checksums, which saves the release from tokenising them again."""
    old = cache.with_name(f"{cache.name}-version-1")
    shutil.copytree(cache / "stores", old / "stores", copy_function=os.link, ignore=shutil.ignore_patterns("*.sums"))
    for path in old.glob("stores/*/manifest.json"):
        manifest = json.loads(path.read_text())
        path.unlink()
        path.write_text(json.dumps({**manifest, "version": 1}))
    return str(old)


def resuming(options: Namespace, dataset: dict[str, Any]) -> Iterator[Result]:
    release, old_cache = f"padless {options.release}", _as_version_1(Path(dataset["cache_dir"]))
    for name, keys in (("packed", {"packing": True}), ("unpacked", {})):
        own, old = {**dataset, **keys}, {**dataset, **keys, "cache_dir": old_cache}
        ours, theirs = _in_turn(_reader(options, own, _STEPS), on_release(options, _reader(options, old, _STEPS)))
        if keys:
            yield _ratio("Time to resume late in 20 million lines", release, ours["resume"], theirs["resume"])
        yield _ratio(f"Time to read {_STEPS:,} steps of them, {name}", release, ours["read"], theirs["read"])

    small = options.scratch / "small.txt"
    small.write_text("".join(f"Line {number} of another source.\n" for number in range(100_000)))
    sources = {"large": {"path": dataset["path"], "weight": 9}, "small": {"path": str(small), "weight": 1}}
    mix = {**dataset, "path": None, "sources": sources, "packing": True}
    steps = json.loads(subprocess.check_output(_reader(options, mix, 0)))["steps_per_epoch"]
    stages = [{"at": f"{steps * n // 11}ba", "weights": {"large": 20 - n, "small": n}} for n in range(1, 11)]
    staged, plain = _in_turn(_reader(options, {**mix, "stages": stages}, 0), _reader(options, mix, 0))
    yield _ratio("Time to resume late in them, after ten stages", "no stages", staged["resume"], plain["resume"])
