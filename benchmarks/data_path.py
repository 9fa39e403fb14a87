"""Preparing, loading, packing and assigning to ranks, without a model."""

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
from padless.batching.cost import DEFAULT_COST
from padless.batching.ranks import assign_ranks
from padless.batching.timeline import Position, Stage, Timeline
from padless.batching.windows import Windows
from padless.data.store.lengths import LengthIndex, count_lengths, write_by_length
from padless.order.epoch_shuffle import EpochShuffle
from padless.order.order import Order, Picks
from padless.order.passes import Passes

_REPEATS = 3


def in_turn(*functions: Callable[[], Any]) -> list[list[float]]:
    """Run the functions in turn several times, and return each one's seconds."""
    seconds: list[list[float]] = [[] for _ in functions]
    for _ in range(_REPEATS):
        for times, function in zip(seconds, functions, strict=True):
            start = time.perf_counter()
            function()
            times.append(time.perf_counter() - start)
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
        our_seconds, stock_seconds = in_turn(
            *(lambda spec=spec: sum(1 for _ in spec.dataloader) for spec in (ours, stock))
        )
        ratio, spread = median_ratio(stock_seconds, our_seconds)
        our_rate, stock_rate = (tokens / np.median(seconds) / 1e6 for seconds in (our_seconds, stock_seconds))
        detail = f"{our_rate:.1f} and {stock_rate:.2f} million tokens/s"
        yield Result(f"Loader alone, {data.name}", "Foundry's", ratio, "x", detail, spread)


class PackedEpoch(Order):
    """The shuffled packs and the steps of sequences of which only the lengths exist."""

    def __init__(self, lengths: np.ndarray, capacity: int, packs_per_step: int) -> None:
        histogram, by_length = count_lengths(lengths), io.BytesIO()
        write_by_length(lengths, histogram, by_length)
        index = LengthIndex(histogram, np.frombuffer(by_length.getbuffer(), "<i8"), lengths)
        self._packs = EpochShuffle(Passes([index], [1], 17), seed=17, shuffle=True, pack_tokens=capacity)
        self.timeline = Timeline([Stage(Position(), 0, packs_per_step)], self.size)
        self.windows = Windows(self.timeline, self)

    def size(self, epoch: int) -> int:
        return len(self._packs)

    def at(self, epoch: int, places: np.ndarray) -> Picks:
        examples, pack_of_example = self._packs.examples_at(places, epoch)
        return Picks(examples, places[pack_of_example])

    def fingerprint(self) -> dict[str, object]:
        return {}

    def indices_per_place(self) -> float:
        return self._packs.example_count / len(self._packs)

    def count_sequences(self) -> int:
        """Work out every step of the first epoch, and count their sequences."""
        return sum(len(window.indices) for window in self.windows.starting_at(Position()))


def _best_fit_decreasing(lengths: np.ndarray, capacity: int) -> int:
    rooms = np.full(len(lengths), capacity)
    for length in np.sort(lengths)[::-1]:
        rooms[np.where(rooms >= length, rooms, capacity + 1).argmin()] -= length
    return int((rooms < capacity).sum())


def _busy(lengths: np.ndarray, capacity: int, packs_per_rank: int) -> float:
    """Return the mean cost of 8 ranks over the highest, in full steps."""
    epoch, loads = PackedEpoch(lengths, capacity, 8 * packs_per_rank), []
    limits = {"packs_per_rank": packs_per_rank, "tokens_per_rank": packs_per_rank * capacity}
    for step in range(epoch.size(0) // (8 * packs_per_rank)):
        sequences, packs = epoch.windows.picks(Position(0, step))
        ranks = assign_ranks(lengths[sequences], packs, 8, **limits)
        loads.append(np.bincount(ranks, DEFAULT_COST(lengths[sequences]), 8))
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
        epoch = PackedEpoch(openchat, 32768, 8)
        detail = f"{epoch.count_sequences():,} of {len(openchat):,} sequences"
        yield Result("OpenChat at 8 x 32,768 tokens", "", epoch.timeline.steps_in(0), "steps", detail)
    for name, lengths, limit, note in cases:
        fill = lengths.sum() / limit / PackedEpoch(lengths, limit, 8).size(0)
        best = lengths.sum() / limit / _best_fit_decreasing(lengths, limit)
        yield Result(f"Pack fill, {name} at {limit:,}", "best-fit-decreasing", fill, "%", f"{best:.2%}{note}")
        for packs in (1, 4):
            yield Result(f"8 ranks busy, {name}, {packs} x {limit:,} a rank", "", _busy(lengths, limit, packs), "%")
