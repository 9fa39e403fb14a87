"""`padless plan`: what a run would be fed."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from padless.batching.assignment import count_skipped
from padless.batching.timeline import Position
from padless.config.dataset import FinetuningConfig
from padless.data.examples.encoded import TOKEN_ENTRIES
from padless.data.store.reader import Store
from padless.data.warnings import store_warnings
from padless.reports.compute import computed_if_grouped, estimate_compute
from padless.reports.printing import Report
from padless.reports.run import Run
from padless.reports.stages import stage_report
from padless.util.errors import counted

_WORTH_GROUPING = 1.1
_HISTOGRAM_BINS = 12
_ROW_COUNTS = ("truncated_rows", "dropped_rows", "skipped_rows", "flagged_rows", "filtered_rows", "rows_of_other_side")


class _Epoch(NamedTuple):
    """What an epoch feeds. The arrays have an entry for each source."""

    examples: np.ndarray
    tokens: np.ndarray
    trained: np.ndarray
    packs: int


def dry_run(run: Run, most_listed: int) -> Report:
    """Count a run without training it. An epoch's figures are of the first that the present settings have in full."""
    totals, stores = run.totals(), run.schedule.present_dataset.known_stores()
    report: Report = {
        "steps_per_epoch": run.timeline.steps_in(run.present_epoch),
        "global_batch_size": run.schedule.batch_size,
        "run": {
            "max_duration": str(run.duration),
            "steps": totals.steps,
            "samples": totals.samples,
            "tokens": totals.tokens,
        },
        "steps": totals.steps,
        "stages": stage_report(run, totals.steps),
    }
    if stores is None:
        unknown = "Lengths are not known until `padless prepare` has read the data once."
        return {**report, "examples": None, "fill": None, "tokens": dict.fromkeys(TOKEN_ENTRIES), "warnings": [unknown]}

    counts = sum((store.counts for store in stores), Counter[str]())
    epoch = _count_epoch(run, stores)
    examples, fed, trained = int(epoch.examples.sum()), int(epoch.tokens.sum()), int(epoch.trained.sum())
    skipped_in_epoch, skipped_in_run = _count_skipped(run, totals.steps)
    left_over = 0 if _is_mix(run) else counts["trained"] + counts["context"] - fed - skipped_in_epoch["skipped_tokens"]
    dropped = counts["dropped"] + left_over + skipped_in_epoch["skipped_tokens"]
    tokens = {"trained": trained, "context": fed - trained, "truncated": counts["truncated"], "dropped": dropped}
    compute, if_grouped = estimate_compute(run, fed), computed_if_grouped(run, fed)

    warnings = [warning for store in stores for warning in store_warnings(store, run.config.dataset)]
    if totals.is_estimate:
        warnings.append("The run has so many epochs that its totals are estimated from the first few hundred.")
    if left_over:
        lost = counted(sum(map(len, stores)) - examples - skipped_in_epoch["skipped_sequences"], "sequence")
        warnings.append(f"Each epoch drops {lost}. See `drop_last` and `train_subset_num_batches`.")
    warnings += _too_late(run, totals.steps)
    if if_grouped and compute.computed / if_grouped >= _WORTH_GROUPING:
        warnings.append(
            f"With `group_by_prefix: true`, {if_grouped:,} tokens would be computed, "
            f"{compute.computed / if_grouped:.1f} times fewer. A step would then hold fewer distinct contexts."
        )

    notes = itertools.chain.from_iterable(store.notes() for store in stores)
    return {
        **report,
        "rows": counts["rows"],
        "examples": counts["examples"],
        "sequences": examples,
        "packs": epoch.packs,
        "fill": fed / (epoch.packs * run.config.padded_row_tokens),
        "tokens": {"read": sum(tokens.values()), **tokens},
        "lengths": _histogram(stores),
        "world_size": run.data_ranks * run.config.dataset.replication,
        "rank_balance": compute.rank_balance,
        "computed_tokens": compute.computed,
        "stock_padding": {
            "default": max(0, examples * run.config.padded_row_tokens - fed),
            "pad_to_longest": compute.padded_to_longest - fed,
        },
        "computed_tokens_if_grouped": if_grouped,
        "sources": _sources(run, stores, epoch),
        **{key: counts[key] for key in _ROW_COUNTS},
        **{key: skipped_in_run[key] for key in ("skipped_steps", "skipped_sequences", "skipped_tokens")},
        "listed_rows": list(itertools.islice(notes, most_listed)),
        "warnings": warnings,
    }


def _count_skipped(run: Run, steps: int) -> tuple[Counter[str], Counter[str]]:
    """Count what `skip_steps` leaves out of the present epoch, and of the run."""
    in_epoch, in_run = Counter[str](), Counter[str]()
    epoch, end = run.present_epoch, run.timeline.position(steps)
    for position in run.timeline.skipped:
        if position.epoch == epoch or position < end:
            counts = count_skipped(run.schedule, position)
            if position.epoch == epoch:
                in_epoch.update(counts)
            if position < end:
                in_run.update(counts, skipped_steps=1)
    return in_epoch, in_run


def _too_late(run: Run, steps: int) -> Iterator[str]:
    if late := [step for step in run.config.skip_steps if step > steps]:
        yield f"The run ends at step {steps:,}, before step {late[0]:,} of `skip_steps`."
    if run.config.stages:
        begun = run.schedule.history(run.timeline.position(max(steps - 1, 0))).mixtures[-1].stages_begun
        for stage in run.config.stages[begun:]:
            yield f"The run ends at step {steps:,}, before the stage at {stage.at}."


def _is_mix(run: Run) -> bool:
    """Tell whether an epoch is meant to hold anything but one pass over the data."""
    dataset = run.config.dataset
    if dataset.is_streamed:
        streams = dataset.stream_keys().values()
        return bool(dataset.epoch_size) or any(stream.given("proportion", "repeat", "choose") for stream in streams)
    has_weights = any(source.keys.weight or source.keys.repeat not in (None, 1) for source in run.config.sources)
    return has_weights or len(run.timeline.stages) > 1


def _count_epoch(run: Run, stores: list[Store]) -> _Epoch:
    passes = run.schedule.whole_passes()
    if passes and run.dataset.is_tokenised:
        sizes = np.array([[len(store), store.fed_tokens, store.counts["trained"]] for store in stores])
        examples, tokens, trained = sizes.T * passes
        return _Epoch(examples, tokens, trained, run.timeline.epoch_size(0))
    (examples, tokens, trained), packs = np.zeros((3, len(stores)), np.int64), 0
    for window in run.schedule.windows.starting_at(Position(run.present_epoch, 0)):
        sources, records, _ = run.dataset.records(window.indices)
        for total, amounts in ((examples, None), (tokens, records["length"]), (trained, records["trained"])):
            total += np.bincount(sources, amounts, len(stores)).astype(np.int64)
        packs += len(np.unique(window.places)) if run.config.dataset.packing else len(sources)
    return _Epoch(examples, tokens, trained, packs)


def _histogram(stores: list[Store]) -> list[dict[str, int]]:
    histograms = [store.lengths.histogram for store in stores]
    longest = max(map(len, histograms)) - 1
    width = -(-longest // _HISTOGRAM_BINS)
    return [
        {
            "from": shortest,
            "to": shortest + width - 1,
            "sequences": sum(int(histogram[shortest : shortest + width].sum()) for histogram in histograms),
        }
        for shortest in range(1, longest + 1, width)
    ]


def _sources(run: Run, stores: list[Store], epoch: _Epoch) -> list[Report]:
    weighed = epoch.trained if isinstance(run.config.dataset, FinetuningConfig) else epoch.tokens
    weights = [source.keys.weight or 0 for source in run.config.sources]
    return [
        {
            "name": name,
            "asked_share": weights[source] / sum(weights) if any(weights) else None,
            "share": float(weighed[source] / weighed.sum()),
            "repeats": float(epoch.examples[source] / len(store)),
            "examples": store.counts["examples"],
            "tokens": {key: store.counts[key] for key in TOKEN_ENTRIES},
        }
        for source, (name, store) in enumerate(zip(run.schedule.present_dataset.names, stores, strict=True))
    ]
