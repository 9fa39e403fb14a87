"""What stages add to the time of a resume in a large store, which `scale` has prepared."""

import json
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.results import Result, median_ratio


def _reader(options: Namespace, dataset: dict[str, Any]) -> list[str]:
    return [sys.executable, "-m", "benchmarks.reader", options.model, json.dumps(dataset)]


def _run(command: list[str]) -> dict[str, Any]:
    return json.loads(subprocess.check_output(command))


def resuming(options: Namespace, dataset: dict[str, Any]) -> Iterator[Result]:
    """Time a resume at the last step of a mix, with ten stages and with none."""
    small = options.scratch / "small.txt"
    small.write_text("".join(f"Line {number} of another source.\n" for number in range(100_000)))
    sources = {"large": {"path": dataset["path"], "weight": 9}, "small": {"path": str(small), "weight": 1}}
    mix = {**dataset, "path": None, "sources": sources, "packing": True}
    steps = _run(_reader(options, mix))["steps_per_epoch"]
    stages = [{"at": f"{steps * n // 11}ba", "weights": {"large": 20 - n, "small": n}} for n in range(1, 11)]
    with_stages, without = _reader(options, {**mix, "stages": stages}), _reader(options, mix)
    runs = [_run(command)["seconds"] for command in (with_stages, without, without, with_stages)]
    staged, plain = runs[0] + runs[3], runs[1] + runs[2]
    ratio, spread = median_ratio(staged, plain)
    detail = f"{np.median(staged):.2f} and {np.median(plain):.2f} s"
    yield Result("Time to resume late in 20 million lines, after ten stages", "no stages", ratio, "x", detail, spread)
