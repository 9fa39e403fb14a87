"""`padless plan`: what a run would be fed."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from padless.batching.ranks import cost, sequences_by_rank
from padless.batching.splitting import Load
from padless.batching.timeline import Position
from padless.config.dataset import FinetuningConfig
from padless.data.examples.encoded import TOKEN_ENTRIES
from padless.data.store.reader import Store
from padless.feeds.feed import Feed
from padless.feeds.prepared import PreparedFeed
from padless.feeds.warnings import ledger_warnings
from padless.reports.run import Run
from padless.reports.stages import stage_report
from padless.util.errors import counted

_MOST_STEPS_EXAMINED, _MOST_SEQUENCES_EXAMINED = 3000, 100_000
_MOST_SEQUENCES_GROUPED = 2_000_000
_WORTH_GROUPING = 1.1
_HISTOGRAM_BINS = 12


def dry_run(run: Run, most_listed: int) -> dict[str, Any]:
    """Counts are those of the first epoch that the present settings have in full."""
    feed, stores, epoch = run.feed, run.feed.known_stores(), run.present_epoch
    report: dict[str, Any] = {
        "steps_per_epoch": feed.timeline.steps_in(epoch),
        "global_batch_size": feed.global_batch_size,
    }
    steps, samples, all_tokens, is_estimate = run.totals()
    report["run"] = {"max_duration": str(run.duration), "steps": steps, "samples": samples, "tokens": all_tokens}
    report.update(steps=steps, stages=stage_report(run, steps))
    if stores is None:
        unknown = "Lengths are not known until `padless prepare` has read the data once."
        return {**report, "examples": None, "fill": None, "tokens": dict.fromkeys(TOKEN_ENTRIES), "warnings": [unknown]}

    sequences, tokens, trained, packs = _count_epoch(feed, stores, epoch)
    ledger = {key: sum(store.counts[key] for store in stores) for key in (*TOKEN_ENTRIES, "rows", "examples")}
    is_mix, fed = _is_mix(feed), int(tokens.sum())
    end = feed.timeline.position(steps)
    skipped = {each: feed.left_out(each) for each in feed.timeline.skipped if each < max(end, Position(epoch + 1, 0))}
    skipped_now = sum((own for each, own in skipped.items() if each.epoch == epoch), Counter[str]())
    left_over = 0 if is_mix else ledger["trained"] + ledger["context"] - fed - skipped_now["skipped_tokens"]
    entries = {"trained": int(trained.sum()), "context": fed - int(trained.sum()), "truncated": ledger["truncated"]}
    entries["dropped"] = ledger["dropped"] + left_over + skipped_now["skipped_tokens"]
    warnings = list(ledger_warnings(feed))
    if is_estimate:
        warnings.append("The run has so many epochs that its totals are estimated from the first few hundred.")
    if left_over:
        count = sum(map(len, stores)) - int(sequences.sum()) - skipped_now["skipped_sequences"]
        warnings.append(
            f"Each epoch drops {counted(count, 'sequence')}. See `drop_last` and `train_subset_num_batches`."
        )
    warnings += _too_late(feed, steps)
    arguments = run, int(sequences.sum()), fed
    examined, grouped = _examine_steps(*arguments), _computed_if_grouped(*arguments)
    if grouped and (gain := examined["computed_tokens"] / grouped) >= _WORTH_GROUPING:
        warnings.append(
            f"With `group_by_prefix: true`, {grouped:,} tokens would be computed, {gain:.1f} times fewer. A step "
            "would then hold fewer distinct contexts."
        )
    notes = itertools.chain.from_iterable(store.notes() for store in stores)
    return {
        **report,
        "rows": ledger["rows"],
        "examples": ledger["examples"],
        "sequences": int(sequences.sum()),
        "packs": packs,
        "fill": fed / (packs * feed.config.padded_row_tokens),
        "tokens": {"read": sum(entries.values()), **entries},
        "lengths": _histogram(stores),
        **examined,
        "computed_tokens_if_grouped": grouped,
        "sources": _sources(feed, stores, sequences, tokens, trained),
        **{
            key: sum(store.counts[key] for store in stores)
            for key in (
                "truncated_rows",
                "dropped_rows",
                "skipped_rows",
                "flagged_rows",
                "filtered_rows",
                "rows_of_other_side",
            )
        },
        "skipped_steps": len(in_run := [own for each, own in skipped.items() if each < end]),
        **{key: sum(each[key] for each in in_run) for key in ("skipped_sequences", "skipped_tokens")},
        "listed_rows": list(itertools.islice(notes, most_listed)),
        "warnings": warnings,
    }


def _too_late(feed: Feed, steps: int) -> Iterator[str]:
    if late := [each for each in feed.config.skip_steps if each > steps]:
        yield f"The run ends at step {steps:,}, before step {late[0]:,} of `skip_steps`."
    if stages := feed.config.stages:
        begun = feed.course.history(feed.timeline.position(max(steps - 1, 0))).blends[-1].planned
        yield from (f"The run ends at step {steps:,}, before the stage at {each.at}." for each in stages[begun:])


def _is_mix(feed: Feed) -> bool:
    dataset = feed.config.dataset
    if dataset.is_streamed:
        return bool(dataset.epoch_size) or any(
            s.given("proportion", "repeat", "choose") for s in dataset.stream_keys().values()
        )
    has_weights = any(source.keys.weight or source.keys.repeat not in (None, 1) for source in feed.config.sources)
    return has_weights or len(feed.timeline.stages) > 1


def _count_epoch(feed: Feed, stores: list[Store], epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Each source's sequences, tokens and trained tokens; and the number of packs."""
    if feed.whole_passes and isinstance(feed, PreparedFeed):
        counts = np.array([[len(s), s.counts["trained"] + s.counts["context"], s.counts["trained"]] for s in stores])
        sequences, tokens, trained = counts.T * feed.whole_passes
        return sequences, tokens, trained, feed.timeline.epoch_size(0)
    catalogue, counts, packs = feed.catalogue(), np.zeros((3, len(stores)), np.int64), 0
    for window in feed.windows(epoch):
        sources, records = catalogue.records(window.sequences)
        for total, weights in zip(counts, (None, records["length"], records["trained"]), strict=True):
            total += np.bincount(sources, weights, len(stores)).astype(np.int64)
        packs += len(np.unique(window.packs)) if feed.config.dataset.packing else len(sources)
    return counts[0], counts[1], counts[2], packs


def _histogram(stores: list[Store]) -> list[dict[str, int]]:
    longest = max(len(store.lengths.histogram) for store in stores) - 1
    width = -(-longest // _HISTOGRAM_BINS)
    return [
        {
            "from": low,
            "to": low + width - 1,
            "sequences": sum(int(s.lengths.histogram[low : low + width].sum()) for s in stores),
        }
        for low in range(1, longest + 1, width)
    ]


def _sources(
    feed: Feed, stores: list[Store], sequences: np.ndarray, tokens: np.ndarray, trained: np.ndarray
) -> list[dict[str, Any]]:
    weighed = trained if isinstance(feed.config.dataset, FinetuningConfig) else tokens
    weights = [source.keys.weight or 0 for source in feed.config.sources]
    return [
        {
            "name": name,
            "asked_share": weights[index] / sum(weights) if any(weights) else None,
            "share": float(weighed[index] / weighed.sum()),
            "repeats": float(sequences[index] / len(store)),
            "examples": store.counts["examples"],
            "tokens": {key: store.counts[key] for key in TOKEN_ENTRIES},
        }
        for index, (name, store) in enumerate(zip(feed.source_names, stores, strict=False))
    ]


def _first_steps(feed: Feed, epoch: int) -> Iterator[tuple[np.ndarray, np.ndarray, Position]]:
    seen = 0
    for window in feed.windows(epoch):
        for step, (start, end) in enumerate(itertools.pairwise(window.bounds.tolist()), window.first_step):
            if step >= _MOST_STEPS_EXAMINED or seen >= _MOST_SEQUENCES_EXAMINED:
                return
            seen += end - start
            yield window.sequences[start:end], window.packs[start:end], Position(epoch, step)


def _examine_steps(run: Run, sequences: int, fed: int) -> dict[str, Any]:
    """What depends on the deal. In a long epoch, the first steps stand for all."""
    feed, catalogue, limit = run.feed, run.feed.catalogue(), run.feed.config.dataset.max_seq_len
    device_batch = max(1, feed.global_batch_size // run.data_ranks)
    budget = min(run.microbatch_size or device_batch, device_batch) * limit
    busy: list[tuple[float, float]] = []
    real = computed = to_longest = 0
    for numbers, packs, position in (step for step in _first_steps(feed, run.present_epoch) if len(step[0])):
        lengths = catalogue.lengths(numbers)
        by_rank = sequences_by_rank(feed.owners(numbers, packs, run.data_ranks, position), run.data_ranks)
        real += int(lengths.sum())
        parts = np.split(lengths, range(device_batch, len(lengths), device_batch))
        to_longest += sum(len(part) * int(part.max()) for part in parts)
        if isinstance(feed, PreparedFeed) and isinstance(feed.config.dataset, FinetuningConfig):
            loads = [feed.load_of(numbers[own]) for own in by_rank]
        else:
            loads = [Load(lengths[own].tolist(), []) for own in by_rank]
        count = max(load.microbatches_needed(budget, is_shared=True) for load in loads)
        tokens = [load.computed_tokens(load.split(budget, count, is_shared=True)) for load in loads]
        computed += sum(tokens)
        # Sharing lightens a rank in proportion to the tokens that it saves.
        work = [
            cost(np.array(load.lengths)).sum() * own / max(sum(load.lengths), 1)
            for load, own in zip(loads, tokens, strict=True)
        ]
        if not busy or len(np.unique(packs)) == feed.global_batch_size:
            busy.append((sum(work) / len(work), max(work)))
    mean, highest = np.sum(busy, axis=0) if busy else (1, 1)
    padded = sequences * feed.config.padded_row_tokens
    return {
        "world_size": run.data_ranks * feed.config.dataset.replication,
        "rank_balance": float(mean / highest),
        "computed_tokens": round(fed * (to_longest if feed.config.is_padded else computed) / max(real, 1)),
        "stock_padding": {
            "default": max(0, padded - fed),
            "pad_to_longest": round(fed * to_longest / max(real, 1)) - fed,
        },
    }


def _computed_if_grouped(run: Run, sequences: int, fed: int) -> int | None:
    """With `group_by_prefix: true`, where that is not set and could be."""
    config = run.feed.config
    may_group = isinstance(run.feed, PreparedFeed) and config.shares_prefixes and not config.dataset.group_by_prefix
    if not may_group or len(run.feed.catalogue()) > _MOST_SEQUENCES_GROUPED:
        return None
    grouped = dataclasses.replace(config, dataset=config.dataset.model_copy(update={"group_by_prefix": True}))
    feed = PreparedFeed(grouped, run.feed.tokenizer, run.feed.global_batch_size)
    return _examine_steps(dataclasses.replace(run, feed=feed), sequences, fed)["computed_tokens"]
