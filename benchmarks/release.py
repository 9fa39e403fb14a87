"""The regression benchmark: the present code against an earlier commit, side by side and in turn."""

import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator

from benchmarks.duel import Step, duel, foundry, ratio_of_times, speed_up
from benchmarks.results import Result
from benchmarks.sets import save
from benchmarks.training import FEW_SHOT_LIMIT, FEW_SHOT_MEASURE, FEW_SHOT_SIZES, few_shot_file, first_rows_file


def on_both(options: Namespace, command: list[str]) -> list[list[Step]]:
    """Run one command on the present code and on `--release`, and return the timed steps of each."""
    folder = options.scratch / "release"
    folder.mkdir(exist_ok=True)
    archive = subprocess.run(["git", "archive", options.release], check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    on_release = ["env", f"PYTHONPATH={folder}/plugin:{folder}/registry", *command]
    return duel(options, [command, on_release], [options.steps] * 2)


def _training(options: Namespace) -> Iterator[Result]:
    command = foundry(options, {"path": first_rows_file(options)}, {})
    yield speed_up(options.sets[0].name, f"padless {options.release}", *on_both(options, command))


def _few_shot(options: Namespace) -> Iterator[Result]:
    if options.data is not None:
        return
    command = foundry(options, {"path": few_shot_file(options), **FEW_SHOT_LIMIT}, {}, **FEW_SHOT_SIZES)
    yield speed_up(FEW_SHOT_MEASURE, f"padless {options.release}", *on_both(options, command))


def _loader(options: Namespace) -> Iterator[Result]:
    data = options.sets[0]
    path = save(data.rows(), options.scratch / f"{data.name}-all.jsonl")
    arguments = [options.model, path, str(options.max_seq_len), str(options.batch_size)]
    present, released = on_both(options, [sys.executable, "-m", "benchmarks.loader_contender", *arguments])
    ratio, interval = ratio_of_times(present, released)
    detail = f"{_millions_a_second(present):.1f} and {_millions_a_second(released):.1f} million tokens/s"
    detail += f"; {len(present)} epochs"
    yield Result(f"Loader alone, {data.name}", f"padless {options.release}", ratio, "x", detail, interval)


def _millions_a_second(epochs: list[Step]) -> float:
    return sum(epoch["tokens"] for epoch in epochs) / sum(epoch["seconds"] for epoch in epochs) / 1e6


PARTS = {"training": _training, "few-shot": _few_shot, "loader": _loader}


def against_release(options: Namespace) -> Iterator[Result]:
    """Yield a speed-up for each of `--release-parts`. Above 1, the present code is faster."""
    for part in options.release_parts:
        yield from PARTS[part](options)
