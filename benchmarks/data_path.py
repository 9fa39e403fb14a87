"""Preparing, loading, packing and dealing, without a model."""

import io
import itertools
import json
import os
import shutil
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import padless
from benchmarks.results import Result, median_ratio
from benchmarks.sets import save
from padless.batching.ranks import assign_ranks, cost
from padless.batching.timeline import Position, Stage, Timeline
from padless.batching.windows import Plan
from padless.data.store.lengths import LengthIndex, count_lengths, write_by_length
from padless.order.mixing import Mix
from padless.order.shuffle import EpochOrder

_REPEATS = 3


def in_turn(*functions: Callable[[], Any]) -> list[list[float]]:
    """The seconds of each, for each repeat."""
    seconds: list[list[float]] = [[] for _ in functions]
    for _ in range(_REPEATS):
        for own, function in zip(seconds, functions, strict=True):
            start = time.perf_counter()
            function()
            own.append(time.perf_counter() - start)
    return seconds


def preparing(options: Namespace) -> Iterator[Result]:
    rows = list(itertools.islice(itertools.cycle([row for data in options.sets for row in data.rows()]), 160_000))
    dataset = {"path": save(rows, options.scratch / "many.jsonl"), "max_seq_len": options.max_seq_len}
    build, cache = padless.build_finetuning_loader, options.scratch / "fresh"
    os.environ["TOKENIZERS_PARALLELISM"] = "true"

    def prepare() -> None:
        shutil.rmtree(cache, ignore_errors=True)
        build(options.tokenizer, 8, {**dataset, "cache_dir": cache})

    def tokenise() -> None:
        for first, key in itertools.product(range(0, len(rows), 1000), ("prompt", "response")):
            options.tokenizer(
                [row[key] for row in rows[first : first + 1000]], return_attention_mask=False, verbose=False
            )

    ours, bare = in_turn(prepare, tokenise)
    ratio, spread = median_ratio(ours, bare)
    detail = f"{np.median(ours):.0f} and {np.median(bare):.0f} s"
    yield Result("Time to prepare 160,000 rows", "the bare tokenizer", ratio, "x", detail, spread)


def _stock_loader(options: Namespace, path: str, size: int, **keys: Any) -> Any:
    from llmfoundry.data.dataloader import build_dataloader

    dataset = {"hf_name": "json", "hf_kwargs": {"data_files": path}, "split": "train", "decoder_only_format": True}
    dataset.update(max_seq_len=options.max_seq_len, shuffle=True, **keys)
    workers = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False, "drop_last": False}
    return build_dataloader({"name": "finetuning", "dataset": dataset, **workers}, options.tokenizer, size)


def loading(options: Namespace) -> Iterator[Result]:
    for data in options.sets:
        dataset = {
            "path": save(data.rows(), options.scratch / f"{data.name}-all.jsonl"),
            "max_seq_len": options.max_seq_len,
        }
        ours = padless.build_finetuning_loader(options.tokenizer, options.batch_size, {**dataset, "shuffle": True})
        stock = _stock_loader(options, dataset["path"], options.batch_size, pad_to_longest=True)
        tokens = sum(map(ours.get_num_tokens_in_batch, ours.dataloader))
        own, other = in_turn(*(lambda spec=spec: sum(1 for _ in spec.dataloader) for spec in (ours, stock)))
        ratio, spread = median_ratio(other, own)
        detail = f"{tokens / np.median(own) / 1e6:.1f} and {tokens / np.median(other) / 1e6:.2f} million tokens/s"
        yield Result(f"Loader alone, {data.name}", "Foundry's", ratio, "x", detail, spread)


def plan_for(lengths: np.ndarray, capacity: int, packs_a_step: int) -> Plan:
    histogram, order = count_lengths(lengths), io.BytesIO()
    write_by_length(lengths, histogram, order)
    mix = Mix([LengthIndex(histogram, np.frombuffer(order.getbuffer(), "<i8"), lengths)], [1], 17)
    packs = EpochOrder(mix, seed=17, shuffle=True, pack_tokens=capacity)
    timeline = Timeline([Stage(Position(), 0, packs_a_step)], lambda epoch: len(packs))
    return Plan(timeline, lambda _, places, epoch: packs.members(places, epoch), packs.sequences / len(packs))


def _best_fit_decreasing(lengths: np.ndarray, capacity: int) -> int:
    rooms = np.full(len(lengths), capacity)
    for length in np.sort(lengths)[::-1]:
        rooms[np.where(rooms >= length, rooms, capacity + 1).argmin()] -= length
    return int((rooms < capacity).sum())


def _busy(lengths: np.ndarray, capacity: int, packs_a_rank: int) -> float:
    """Mean cost over the highest, on 8 ranks, in full steps."""
    plan, loads = plan_for(lengths, capacity, 8 * packs_a_rank), []
    for step in range(plan.timeline.epoch_size(0) // (8 * packs_a_rank)):
        own, packs = plan.step(0, step)
        owners = assign_ranks(lengths[own], packs, 8, packs_a_rank=packs_a_rank, tokens_a_rank=packs_a_rank * capacity)
        loads.append(np.bincount(owners, cost(lengths[own]), 8))
    return float(np.mean(loads) / np.max(loads, axis=1).mean())


def packing(options: Namespace) -> Iterator[Result]:
    cases = []
    for data in options.sets:
        path, limit = save(data.rows(), options.scratch / f"{data.name}-all.jsonl"), options.max_seq_len
        spec = padless.build_finetuning_loader(options.tokenizer, 64, {"path": path, "max_seq_len": limit})
        lengths = np.concatenate([batch["cu_seq_lens_q"].diff() for batch in spec.dataloader]).astype(np.int64)
        stock = [batch["attention_mask"] for batch in _stock_loader(options, path, 8, packing_ratio="auto").dataloader]
        auto = sum(int(mask.sum()) for mask in stock) / sum(len(mask) * limit for mask in stock)
        cases.append((data.name, lengths, limit, f"; Foundry's `auto` {auto:.1%}"))
    if options.data is None:
        openchat = np.array(json.loads((options.data_dir / "openchat_lengths.json").read_text()))
        cases.append(("OpenChat", openchat, 2048, ""))
        plan = plan_for(openchat, 32768, 8)
        planned = sum(len(window.sequences) for window in plan.windows(0))
        detail = f"{planned:,} of {len(openchat):,} sequences"
        yield Result("OpenChat at 8 x 32,768 tokens", "", plan.timeline.steps_in(0), "steps", detail)
    for name, lengths, limit, note in cases:
        fill, best = (
            lengths.sum() / limit / n
            for n in (plan_for(lengths, limit, 8).timeline.epoch_size(0), _best_fit_decreasing(lengths, limit))
        )
        yield Result(f"Pack fill, {name} at {limit:,}", "best-fit-decreasing", fill, "%", f"{best:.2%}{note}")
        for each in (1, 4):
            yield Result(f"8 ranks busy, {name}, {each} x {limit:,} a rank", "", _busy(lengths, limit, each), "%")
