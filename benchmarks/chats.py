"""Preparing chats, and how that grows with their turns."""

import json
import shutil
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import padless
from benchmarks.data_path import in_turn
from benchmarks.results import Result, median_ratio
from benchmarks.sets import save
from benchmarks.training import QWEN3


def _prepare(options: Namespace, path: str, target_responses: str) -> int:
    """The bytes of the store."""
    cache = options.scratch / "fresh"
    shutil.rmtree(cache, ignore_errors=True)
    dataset = {"path": path, "chat_template": str(QWEN3), "target_responses": target_responses}
    padless.build_finetuning_loader(options.tokenizer, 8, {**dataset, "max_seq_len": 131072, "cache_dir": cache})
    return sum(each.stat().st_size for each in cache.rglob("*.bin"))


def _chat(rows: list[dict[str, str]]) -> dict[str, Any]:
    turns = (
        (
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": "Done.", "reasoning": row["response"]},
        )
        for row in rows
    )
    return {"messages": [turn for both in turns for turn in both]}


def chats(options: Namespace) -> Iterator[Result]:
    if options.data is not None:
        return
    lines = (options.data_dir / "tau_airline_openai_tools.jsonl").read_text().splitlines() * 3
    path, template = save([json.loads(line) for line in lines], options.scratch / "chats.jsonl"), QWEN3.read_text()

    def stock() -> None:
        rows = [json.loads(line)["messages"] for line in Path(path).read_text().splitlines()]
        whole = [[{**turn, "content": turn["content"] or ""} for turn in row] for row in rows]
        options.tokenizer.apply_chat_template(whole, chat_template=template, tokenizer_kwargs={"verbose": False})

    ours, theirs = in_turn(lambda: _prepare(options, path, "all"), stock)
    ratio, spread = median_ratio(ours, theirs)
    detail = f"{np.median(ours):.1f} and {np.median(theirs):.1f} s"
    yield Result(f"Time to prepare {len(lines)} chats", "`apply_chat_template`", ratio, "x", detail, spread)

    rows, between = options.sets[0].rows(), "100 replies against 10"
    long, short = (
        save([_chat(rows[at : at + count]) for at in range(0, 2000, 100)], options.scratch / f"{count}.jsonl")
        for count in (100, 10)
    )
    ratio, spread = median_ratio(
        *in_turn(*(lambda each=each: _prepare(options, each, "all") for each in (long, short)))
    )
    yield Result("Time to prepare a chat, `all`", between, ratio, "x", spread=spread)
    for mode in ("all", "each"):
        yield Result(
            f"Store of a chat, `{mode}`", between, _prepare(options, long, mode) / _prepare(options, short, mode), "x"
        )
