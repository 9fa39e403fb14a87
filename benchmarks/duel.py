"""Several trainers take the same steps in turn, each in a process of its own."""

import contextlib
import json
import math
import subprocess
import sys
from argparse import Namespace
from typing import Any

import numpy as np

from benchmarks.results import Result

LEARNING_RATE = 1e-12  # The weights stay put, so every step's loss can be compared.

Step = dict[str, Any]


def duel(options: Namespace, commands: list[list[str]], steps: list[int]) -> list[list[Step]]:
    """Each contender's timed steps, which follow one of warm-up. The first contender is padless."""
    found: list[list[Step]] = [[] for _ in commands]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((options.output / "contenders.log").open("a"))
        processes = []

        def hear(process: Any) -> str:
            for line in process.stdout:
                if line.startswith("@"):
                    return line[1:]
            raise SystemExit(f"A contender stopped, perhaps for memory. See {log.name}.")

        for command in commands:  # One after the other, since a reference pass is timed.
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
            hear(process)
        for step in range(1 + max(steps)):
            turns = [turn for turn, count in enumerate(steps) if step <= count]
            for turn in turns if step % 2 else reversed(turns):
                print(file=processes[turn].stdin, flush=True)
                found[turn].append(json.loads(hear(processes[turn])))
                hear(processes[turn])
            print(f"step {step}:", *(f"{found[turn][-1]['seconds']:.1f} s" for turn in turns), file=log, flush=True)
            for turn in turns[1:]:
                _check_losses(found[0][-1], found[turn][-1], 1e-3 if options.precision == "fp32" else 3e-2)
                if options.precision == "fp32":  # Coarser rounding may change a close choice.
                    _check_accuracy(found[0][-1], found[turn][-1])
    return [each[1:] for each in found]


def _check_losses(ours: Step, theirs: Step, tolerance: float) -> None:
    pairs = [(ours["loss"], theirs["loss"])]
    if sampled := theirs.get("sampled_losses"):
        pairs = [(ours["sequence_losses"][key], loss) for key, loss in sampled.items()]
    if "gradient_norm" in theirs:
        pairs.append((ours["gradient_norm"], theirs["gradient_norm"]))
    for pair in pairs:
        if not math.isclose(*pair, rel_tol=tolerance, abs_tol=1e-6):  # GRPO's loss may be zero but for rounding.
            raise SystemExit(f"The losses or gradients of a step differ, {pair}, so speeds cannot be compared.")


def _check_accuracy(ours: Step, theirs: Step) -> None:
    if ours.get("accuracy") != theirs.get("accuracy"):
        raise SystemExit(f"The accuracies of a turn differ: {ours['accuracy']} and {theirs['accuracy']}.")


def ratio_of_times(ours: list[Step], theirs: list[Step]) -> tuple[float, list[float]]:
    """Their total over ours, with a 95% interval from resampling the steps."""
    own, other = (np.array([step["seconds"] for step in steps]) for steps in (ours, theirs))
    draws = np.random.default_rng(0).integers(len(own), size=(10_000, len(own)))
    return other.sum() / own.sum(), np.quantile(other[draws].sum(1) / own[draws].sum(1), [0.025, 0.975]).tolist()


def speed_up(
    measure: str, against: str, ours: list[Step], theirs: list[Step], *, work: str = "Training", note: str = ""
) -> Result:
    ratio, interval = ratio_of_times(ours, theirs)
    tokens = sum(step["tokens"] for step in ours)
    own, other = (tokens / sum(step["seconds"] for step in steps) for steps in (ours, theirs))
    detail = f"{own:,.0f} and {other:,.0f} tokens/s; {len(ours)} steps"
    detail += ", sampled" if theirs[0].get("sampled_losses") else ""
    detail += f"; {note}" if note else ""
    fewer = sum(step["computed"] for step in theirs) / sum(step["computed"] for step in ours)
    return Result(f"{work}, {measure}", against, ratio, "x", detail, interval, fewer)


def memory_ratio(measure: str, against: str, ours: float, theirs: float) -> Result:
    return Result(measure, against, ours / theirs, "x", f"{ours / 1e9:.2f} and {theirs / 1e9:.2f} GB")


def foundry(
    options: Namespace,
    dataset: dict[str, Any],
    model: dict[str, Any],
    *,
    loader: str = "padless_finetuning",
    **keys: Any,
) -> list[str]:
    """The command of a contender. With `sampled=True`, it takes one microbatch of each step."""
    workers = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False, "drop_last": False}
    dataset = {"max_seq_len": options.max_seq_len, "shuffle": False, "decoder_only_format": True, **dataset}
    config = {
        "max_seq_len": dataset["max_seq_len"],
        "tokenizer": {"name": options.model},
        "model": {"name": "padless_causal_lm", "pretrained_model_name_or_path": options.model, **model},
        "train_loader": {"name": loader, "dataset": dataset, **workers},
        "optimizer": {"name": "decoupled_adamw", "lr": LEARNING_RATE},
        "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
        "max_duration": "1000ba",
        "global_train_batch_size": options.batch_size,
        "device_train_microbatch_size": options.batch_size,
        "precision": options.precision,
        "log_to_console": False,
        **keys,
    }
    return [sys.executable, "-m", "benchmarks.foundry_contender", json.dumps(config)]


def stock_foundry(options: Namespace, path: str, dataset: dict[str, Any], **keys: Any) -> list[str]:
    dataset = {"hf_name": "json", "hf_kwargs": {"data_files": path}, "split": "train", **dataset}
    return foundry(
        options, dataset, {"name": "hf_causal_lm", "attn_implementation": "sdpa"}, loader="finetuning", **keys
    )


def trl(options: Namespace, path: str, **more: Any) -> list[str]:
    settings = {key: getattr(options, key) for key in ("model", "batch_size", "precision")}
    settings.update(path=path, folder=str(options.scratch), learning_rate=LEARNING_RATE)
    return [options.trl_python, "-m", "benchmarks.trl_contender", json.dumps({**settings, **more})]
