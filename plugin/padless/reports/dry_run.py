"""`padless plan`: what a run would be fed."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from padless.config.dataset import FinetuningConfig
from padless.examples.encoded import TOKEN_ENTRIES
from padless.feeds.feed import Feed
from padless.feeds.prepared import PreparedFeed
from padless.feeds.warnings import ledger_warnings
from padless.plan.dealing import cost, sequences_by_rank
from padless.plan.prefixes import computed_tokens
from padless.plan.splitting import microbatches_needed, split
from padless.reports.run import Run
from padless.store.catalogue import Catalogue
from padless.store.reader import Store

_MOST_STEPS_EXAMINED, _MOST_SEQUENCES_EXAMINED = 3000, 100_000
_HISTOGRAM_BINS = 12


def dry_run(run: Run, most_listed: int) -> dict[str, Any]:
    """Counts are those of the first epoch."""
    feed, stores = run.feed, run.feed.known_stores()
    report: dict[str, Any] = {"steps_per_epoch": run.steps_per_epoch, "global_batch_size": feed.global_batch_size}
    report["run"] = {"max_duration": str(run.duration), **run.totals()._asdict()}
    report["steps"] = report["run"]["steps"]
    if stores is None:
        unknown = "Lengths are not known until `padless prepare` has read the data once."
        return {**report, "examples": None, "fill": None, "tokens": dict.fromkeys(TOKEN_ENTRIES), "warnings": [unknown]}

    sequences, tokens, trained, packs = _first_epoch(feed, stores)
    ledger = {key: sum(store.ledger[key] for store in stores) for key in (*TOKEN_ENTRIES, "rows", "examples")}
    is_mix, fed = _is_mix(feed), int(tokens.sum())
    left_over = 0 if is_mix else ledger["trained"] + ledger["context"] - fed
    entries = {"trained": int(trained.sum()), "context": fed - int(trained.sum()), "truncated": ledger["truncated"]}
    entries["dropped"] = ledger["dropped"] + left_over
    warnings = list(ledger_warnings(feed))
    if left_over:
        count = sum(map(len, stores)) - int(sequences.sum())
        warnings.append(
            f"{count:,} sequences do not fill a last step, and are dropped from each epoch. See `drop_last`."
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
        **_examine_steps(run, Catalogue(stores), int(sequences.sum()), fed),
        "sources": _sources(feed, stores, sequences, tokens, trained),
        **{
            key: sum(store.ledger[key] for store in stores)
            for key in ("truncated_rows", "dropped_rows", "skipped_rows")
        },
        "listed_rows": list(itertools.islice(notes, most_listed)),
        "warnings": warnings,
    }


def _is_mix(feed: Feed) -> bool:
    dataset = feed.config.dataset
    if dataset.is_streamed:
        return bool(dataset.epoch_size) or any(
            s.given("proportion", "repeat", "choose") for s in dataset.stream_keys().values()
        )
    return any(source.keys.weight or source.keys.repeat not in (None, 1) for source in feed.config.sources)


def _first_epoch(feed: Feed, stores: list[Store]) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Each source's sequences, tokens and trained tokens; and the number of packs."""
    if feed.whole_passes and isinstance(feed, PreparedFeed):
        counts = np.array([[len(s), s.ledger["trained"] + s.ledger["context"], s.ledger["trained"]] for s in stores])
        sequences, tokens, trained = counts.T * feed.whole_passes
        return sequences, tokens, trained, feed.packs_per_epoch
    catalogue, counts, packs = Catalogue(stores), np.zeros((3, len(stores)), np.int64), 0
    for window in feed.windows(0):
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
            "examples": store.ledger["examples"],
            "tokens": {key: store.ledger[key] for key in TOKEN_ENTRIES},
        }
        for index, (name, store) in enumerate(zip(feed.source_names, stores, strict=True))
    ]


def _first_steps(feed: Feed) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    seen = 0
    for window in feed.windows(0):
        for step, (start, end) in enumerate(itertools.pairwise(window.bounds.tolist()), window.first_step):
            if step >= _MOST_STEPS_EXAMINED or seen >= _MOST_SEQUENCES_EXAMINED:
                return
            seen += end - start
            yield window.sequences[start:end], window.packs[start:end]


def _examine_steps(run: Run, catalogue: Catalogue, sequences: int, fed: int) -> dict[str, Any]:
    """What depends on the deal. In a long epoch, the first steps stand for all."""
    feed, limit = run.feed, run.feed.config.dataset.max_seq_len
    device_batch = max(1, feed.global_batch_size // run.data_ranks)
    budget = min(run.microbatch_size or device_batch, device_batch) * limit
    shares_prefixes = feed.config.shares_prefixes and isinstance(feed, PreparedFeed)
    busy: list[tuple[float, float]] = []
    real = computed = to_longest = 0
    for numbers, packs in _first_steps(feed):
        lengths = catalogue.lengths(numbers)
        by_rank = sequences_by_rank(feed.owners(numbers, packs, run.data_ranks), run.data_ranks)
        work = [cost(lengths[indices]).sum() for indices in by_rank]
        real += int(lengths.sum())
        to_longest += sum(
            len(part) * int(part.max(initial=0))
            for part in np.split(lengths, range(device_batch, len(lengths), device_batch))
        )
        count = max(microbatches_needed(lengths[indices].tolist(), budget) for indices in by_rank)
        for rank, indices in enumerate(by_rank):
            own = int(lengths[indices].sum())
            if shares_prefixes and own:
                tokens = [each.tokens for each in catalogue.sequences(numbers[indices])[0]]
                parts = split(lengths[indices].tolist(), budget, count, tokens)
                own, whole = sum(computed_tokens([tokens[each] for each in part]) for part in parts), own
                work[rank] *= own / whole
            computed += own
        if len(numbers) and (not busy or len(np.unique(packs)) == feed.global_batch_size):
            busy.append((sum(work) / len(work), max(work)))
    mean, highest = np.sum(busy, axis=0) if busy else (1, 1)
    padded = sequences * feed.config.padded_row_tokens
    return {
        "world_size": run.data_ranks * feed.config.dataset.replication,
        "rank_balance": float(mean / highest),
        "computed_tokens": round(fed * (to_longest if feed.config.is_padded else computed) / max(real, 1)),
        "stock_padding": {"default": padded - fed, "pad_to_longest": round(fed * to_longest / max(real, 1)) - fed},
    }
