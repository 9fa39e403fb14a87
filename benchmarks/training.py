"""Training speed and memory: two trainers take the same steps in turn."""

import contextlib
import importlib.metadata
import json
import math
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.results import Result
from benchmarks.sets import PairSet, public_sets, save

_LEARNING_RATE = 1e-12  # The weights stay put, so every step's loss can be compared.

Steps = list[dict[str, Any]]


def _duel(options: Namespace, commands: list[list[str]], steps: int, warm_up: int = 1) -> list[Steps]:
    found: list[Steps] = [[] for _ in commands]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((options.output / "contenders.log").open("a"))
        processes = [
            subprocess.Popen(each, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)
            for each in commands
        ]
        for process in processes:
            stack.enter_context(process)
            stack.callback(process.kill)

        def hear(process: Any) -> str:
            for line in process.stdout:
                if line.startswith("@"):
                    return line[1:]
            raise SystemExit(f"A contender stopped, perhaps for memory. See {log.name}.")

        for process in processes:
            hear(process)
        for step in range(warm_up + steps):
            for turn in (0, 1) if step % 2 else (1, 0):
                print(file=processes[turn].stdin, flush=True)
                found[turn].append(json.loads(hear(processes[turn])))
                hear(processes[turn])
            losses = [each[-1]["loss"] for each in found]
            if not math.isclose(*losses, rel_tol=1e-3 if options.precision == "fp32" else 3e-2):
                raise SystemExit(f"The losses of step {step + 1} differ, {losses}, so speeds cannot be compared.")
    return [each[warm_up:] for each in found]


def _speed_up(measure: str, against: str, target: str, ours: Steps, theirs: Steps) -> Result:
    tokens = sum(step["tokens"] for step in ours)
    own, other = (sum(step["seconds"] for step in steps) for steps in (ours, theirs))
    ratios = [b["seconds"] / a["seconds"] for a, b in zip(ours, theirs, strict=True)]
    detail = f"{tokens / own:,.0f} and {tokens / other:,.0f} tokens/s"
    return Result(f"Training, {measure}", against, other / own, "x", target, detail, ratios, is_speed_up=True)


def _foundry(
    options: Namespace, dataset: dict[str, Any], model: dict[str, Any], *, is_stock: bool = False, **keys: Any
) -> list[str]:
    workers = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False, "drop_last": False}
    config = {
        "max_seq_len": options.max_seq_len,
        "tokenizer": {"name": options.model},
        "model": {
            "name": "hf_causal_lm" if is_stock else "padless_causal_lm",
            "pretrained_model_name_or_path": options.model,
            **model,
        },
        "train_loader": {
            "name": "finetuning" if is_stock else "padless_finetuning",
            "dataset": {"max_seq_len": options.max_seq_len, "shuffle": False, "decoder_only_format": True, **dataset},
            **workers,
        },
        "optimizer": {"name": "decoupled_adamw", "lr": _LEARNING_RATE},
        "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
        "max_duration": "1000ba",
        "global_train_batch_size": options.batch_size,
        "device_train_microbatch_size": options.batch_size,
        "precision": options.precision,
        "log_to_console": False,
        **keys,
    }
    return [sys.executable, "-m", "benchmarks.foundry_contender", json.dumps(config)]


def _first_rows(options: Namespace, data: PairSet) -> str:
    """Rows that fit, since contenders truncate in different ways."""
    rows = data.rows()[: 4 * options.batch_size * (options.steps + 3)]
    fit = [
        row
        for row in rows
        if len(options.tokenizer(row["prompt"] + row["response"])["input_ids"]) < options.max_seq_len - 2
    ]
    return save(fit, options.scratch / f"{data.name}.jsonl")


def against_foundry(options: Namespace) -> Iterator[Result]:
    for data in options.sets:
        path = _first_rows(options, data)
        dataset = {"hf_name": "json", "hf_kwargs": {"data_files": path}, "split": "train"}
        ours, sdpa = _foundry(options, dataset, {}), {"attn_implementation": "sdpa"}
        # Long padded rows do not fit in memory. Foundry pads the whole batch, so its padding stays the same.
        in_parts = {"device_train_microbatch_size": max(1, options.batch_size // 4)}
        is_long = max(len(options.tokenizer(line)["input_ids"]) for line in Path(path).read_text().splitlines()) > 640
        to_longest = _foundry(
            options, {**dataset, "pad_to_longest": True}, sdpa, is_stock=True, **(in_parts if is_long else {})
        )
        own, stock = _duel(options, [ours, to_longest], options.steps)
        yield _speed_up(data.name, "Foundry, `pad_to_longest`", data.targets[0], own, stock)
        if not is_long:
            peaks = own[-1]["memory"], stock[-1]["memory"]
            detail = f"{peaks[0] / 1e9:.1f} and {peaks[1] / 1e9:.1f} GB"
            yield Result(
                f"Peak memory, {data.name}",
                "Foundry, `pad_to_longest`",
                peaks[0] / peaks[1],
                "x",
                "0.6x or less",
                detail,
            )
        padded = _foundry(options, dataset, sdpa, is_stock=True, **in_parts)
        yield _speed_up(data.name, "Foundry, default padding", "", *_duel(options, [ours, padded], 1, warm_up=0))


def against_trl(options: Namespace) -> Iterator[Result]:
    for data in options.sets:
        path = _first_rows(options, data)
        settings = {key: getattr(options, key) for key in ("model", "batch_size", "precision")}
        settings.update(path=path, folder=str(options.scratch), learning_rate=_LEARNING_RATE)
        trl = [options.trl_python, "-m", "benchmarks.trl_contender", json.dumps(settings)]
        found = _duel(options, [_foundry(options, {"path": path}, {}), trl], options.steps)
        yield _speed_up(data.name, "TRL, `padding_free`", data.targets[1], *found)


def _with_and_without_sharing(options: Namespace, dataset: dict[str, Any], model: dict[str, Any]) -> list[list[str]]:
    return [_foundry(options, {**dataset, "shuffle": True}, {**model, "share_prefixes": on}) for on in (True, False)]


def sharing(options: Namespace) -> Iterator[Result]:
    is_public = options.data is None
    unshared, data = public_sets(options.data_dir) if is_public else options.sets * 2
    grouped = {"path": save(data.rows(), options.scratch / "all.jsonl"), "group_by_prefix": True}
    cases = [(f"{data.name}, `group_by_prefix`", "2x" if is_public else "", grouped)]
    if is_public:
        cases.append(("GSM8K, nothing to share", "0.98x", {"path": _first_rows(options, unshared)}))
    for measure, target, dataset in cases:
        found = _duel(options, _with_and_without_sharing(options, dataset, {}), 2 * options.steps)
        yield _speed_up(measure, "no sharing", target, *found)


def sharing_in_chats(options: Namespace) -> Iterator[Result]:
    if options.data is not None:
        return
    template = importlib.metadata.distribution("trl").locate_file("trl/chat_templates/qwen2_5.jinja")
    chats = {"path": str(options.data_dir / "tau_airline_openai_tools.jsonl"), "chat_template": str(template)}
    # Eight whole chats are some 35,000 tokens, whose activations fit in memory for a few layers only.
    shallow = {"config_overrides": {"num_hidden_layers": 3, "max_position_embeddings": 16384}}
    both = _with_and_without_sharing(options, {**chats, "max_seq_len": 16384, "target_responses": "all"}, shallow)
    yield _speed_up("tau-bench, 3 layers", "no sharing", "1.15x", *_duel(options, both, options.steps, warm_up=0))
