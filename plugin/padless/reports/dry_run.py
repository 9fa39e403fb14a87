"""`padless plan`: what a run would be fed."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from padless.batching.assignment import count_skipped
from padless.batching.timeline import Position
from padless.config.dataset import FinetuningConfig
from padless.data.examples.encoded import TOKEN_ENTRIES
from padless.data.store.reader import Store
from padless.data.warnings import store_warnings
from padless.reports.compute import Compute, computed_if_grouped, estimate_compute
from padless.reports.printing import Report
from padless.reports.run import Run
from padless.reports.samples import Sample, rows_of_steps
from padless.reports.stages import stage_report
from padless.util.errors import counted

_WORTH_GROUPING = 1.1
_MOST_IDLE = 0.1
_HISTOGRAM_BINS = 12
_LEAST_SAMPLE = 50
_ROW_COUNTS = ("truncated_rows", "dropped_rows", "skipped_rows", "filtered_rows", "rows_of_other_side")


class _Source(NamedTuple):
    """One pass over a source."""

    counts: Counter[str]
    histogram: np.ndarray  # How many examples have each length.


class _Epoch(NamedTuple):
    """What an epoch feeds. The arrays have an entry for each source."""

    examples: np.ndarray
    tokens: np.ndarray
    trained: np.ndarray
    packs: int
    over_limit: int  # The tokens by which pairs and groups are longer than `max_seq_len`.


def dry_run(run: Run, most_listed: int) -> Report:
    """Count a run without training it. An epoch's figures are of the first that the present settings have in full."""
    totals, keys = run.totals(), run.config.dataset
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
        "stage_shares_of": ("packs" if keys.packing else "rows") if keys.is_streamed else "tokens",
        "is_estimate": bool(run.samples),
    }
    present = run.schedule.present_dataset
    measured: Sequence[Store | Sample] | None = run.samples[: len(present.sources)] or present.known_stores()
    if measured is None:
        unknown = "Lengths are not known until `padless prepare`, or --exact, has downloaded the data once."
        warnings = [unknown, *_too_late(run, totals.steps)]
        return {**report, "examples": None, "fill": None, "tokens": dict.fromkeys(TOKEN_ENTRIES), "warnings": warnings}

    sources = list(map(_one_pass, measured))
    counts = sum((source.counts for source in sources), Counter[str]())
    epoch = _count_epoch(run, sources)
    examples, fed = int(epoch.examples.sum()), int(epoch.tokens.sum())
    skipped_in_epoch, skipped_in_run = _count_skipped(run, totals.steps)
    compute, if_grouped = estimate_compute(run, examples, fed), computed_if_grouped(run, examples, fed)

    warnings = [warning for own in measured for warning in store_warnings(own, run.config.dataset)]
    if run.samples:
        warnings = [warning.replace("In ", "In a sample of ", 1) for warning in warnings]
    if run.samples and (kept := sum(sample.counts["examples"] for sample in run.samples)) < _LEAST_SAMPLE:
        warnings = [f"This loader takes only {kept} of the sampled rows, so the figures may be far off. Pass --exact."]
    if totals.is_estimate:
        warnings.append("The run has so many epochs that its totals are estimated from the first few hundred.")
    left_out = 0 if _is_mix(run) else counts["sequences"] - examples - skipped_in_epoch["skipped_sequences"]
    if left_out > 0 and run.schedule.whole_passes() is None:
        noun = "sequence" if compute.sequences == examples else "example"
        warnings.append(f"Each epoch drops {counted(left_out, noun)}. See `drop_last` and `train_subset_num_batches`.")
    warnings += [*_too_late(run, totals.steps), *_advice(run, compute, if_grouped)]

    notes = itertools.chain.from_iterable(own.notes() for own in measured)
    return {
        **report,
        "rows": counts["rows"],
        "sampled_rows": sum(sample.counts["rows"] for sample in run.samples) or None,
        "examples": counts["examples"],
        "samples_in_data": counts["sequences"],
        "is_mix": _is_mix(run),
        "samples": examples,
        "sequences": compute.sequences,
        "packing": run.config.dataset.packing,
        "packs": epoch.packs,
        "fill": (fed - epoch.over_limit) / max(epoch.packs * run.config.padded_row_tokens, 1),
        "tokens": _tokens(run, sources, epoch, skipped_in_epoch["skipped_tokens"]),
        "lengths": _histogram([source.histogram for source in sources]),
        "world_size": run.data_ranks * run.config.dataset.replication,
        "rank_balance": compute.rank_balance,
        "sequence_tokens": compute.sequence_tokens,
        "computed_tokens": compute.computed,
        "stock_padding": {"default": compute.padding_to_limit, "pad_to_longest": compute.padding_to_longest},
        "computed_tokens_if_grouped": if_grouped,
        "sources": _sources(run, sources, epoch),
        **{key: counts[key] for key in _ROW_COUNTS},
        **{key: skipped_in_run[key] for key in ("skipped_steps", "skipped_sequences", "skipped_tokens")},
        "listed_rows": list(itertools.islice(notes, most_listed)),
        "warnings": warnings,
    }


def _one_pass(measured: Store | Sample) -> _Source:
    if isinstance(measured, Sample):
        return _Source(measured.estimated_counts, measured.histogram)
    return _Source(Counter({**measured.counts, "sequences": len(measured)}), measured.lengths.histogram)


def _tokens(run: Run, sources: Sequence[_Source], epoch: _Epoch, skipped_tokens: int) -> dict[str, int]:
    """Say what becomes of the tokens that an epoch reads."""
    fed, trained = int(epoch.tokens.sum()), int(epoch.trained.sum())
    passes = _passes(sources, epoch) if _is_mix(run) else np.ones(len(sources))
    truncated, dropped = (
        round(float(np.dot(passes, [source.counts[fate] for source in sources]))) for fate in ("truncated", "dropped")
    )
    in_data = sum(source.counts["trained"] + source.counts["context"] for source in sources)
    is_left_out = not _is_mix(run) and run.schedule.whole_passes() is None
    dropped += max(0, in_data - fed) if is_left_out else skipped_tokens
    tokens = {"trained": trained, "context": fed - trained, "truncated": truncated, "dropped": dropped}
    return {"read": sum(tokens.values()), **tokens}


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
        if late_stages := run.config.stages[begun:]:
            others = f", and {len(late_stages) - 1:,} after it" if late_stages[1:] else ""
            yield f"The run ends at step {steps:,}, before the stage at {late_stages[0].at}{others}."


def _advice(run: Run, compute: Compute, if_grouped: int | None) -> Iterator[str]:
    """Say what would make the run faster."""
    keys = run.config.dataset
    if if_grouped and compute.computed / if_grouped >= _WORTH_GROUPING:
        yield (
            f"With `group_by_prefix: true`, {if_grouped:,} tokens would be computed, "
            f"{compute.computed / if_grouped:.1f} times fewer. A step would then hold fewer distinct contexts."
        )
    if 1 - compute.rank_balance > _MOST_IDLE:
        remedies = ["raise `global_train_batch_size`", "use fewer ranks"]
        if keys.lazy and not keys.is_streamed:
            remedies.insert(0, "remove `lazy`, so that ranks are balanced by length")
        elif not (keys.packing or run.config.is_padded):
            remedies.insert(0, "set `packing: true`")
        yield (
            f"Ranks would wait for the slowest for {1 - compute.rank_balance:.0%} of a step. To even them out, "
            f"{', '.join(remedies[:-1])}, or {remedies[-1]}."
        )


def _is_mix(run: Run) -> bool:
    """Tell whether an epoch is meant to hold anything but one pass over the data."""
    dataset, has_stages = run.config.dataset, len(run.timeline.stages) > 1
    if dataset.is_streamed:
        has_weights = any(stream.given("proportion", "repeat", "choose") for stream in dataset.stream_keys().values())
        return has_stages or has_weights or bool(dataset.epoch_size)
    return has_stages or any(source.keys.weight or source.keys.repeat not in (None, 1) for source in run.config.sources)


def _count_epoch(run: Run, sources: Sequence[_Source]) -> _Epoch:
    limit, count, passes = run.config.padded_row_tokens, len(sources), run.schedule.whole_passes()
    over_limit = np.array([_tokens_over(source.histogram, limit) for source in sources])
    if run.samples:
        rows = sum(step_rows.sum(axis=0) for step_rows in rows_of_steps(run.schedule, run.present_epoch))
        per_row = np.array([sample.per_row for sample in run.samples]).T
        examples, tokens, trained = (per_row * rows).round().astype(np.int64)[:, :count]
        epoch = _Epoch(examples, tokens, trained, int(examples.sum()), 0)
        return epoch._replace(over_limit=round(float(over_limit @ _passes(sources, epoch))))
    if passes and run.dataset.is_tokenised:
        examples, trained, context = (
            np.array([source.counts[entry] for source in sources]) * passes
            for entry in ("sequences", "trained", "context")
        )
        return _Epoch(examples, trained + context, trained, run.timeline.epoch_size(0), int(over_limit @ passes))
    (examples, tokens, trained), packs, over = np.zeros((3, count), np.int64), 0, 0
    for window in run.schedule.windows.starting_at(Position(run.present_epoch, 0)):
        source_of_example, records, _ = run.dataset.records(window.indices)
        for total, amounts in ((examples, None), (tokens, records["length"]), (trained, records["trained"])):
            total += np.bincount(source_of_example, amounts, count).astype(np.int64)
        packs += len(np.unique(window.places)) if run.config.dataset.packing else len(records)
        over += int(np.maximum(records["length"].astype(np.int64) - limit, 0).sum())
    return _Epoch(examples, tokens, trained, packs, over)


def _tokens_over(histogram: np.ndarray, limit: int) -> float:
    return float(histogram[limit:] @ np.arange(len(histogram[limit:])))


def _passes(sources: Sequence[_Source], epoch: _Epoch) -> np.ndarray:
    return epoch.examples / [max(source.counts["sequences"], 1) for source in sources]


def _histogram(histograms: Sequence[np.ndarray]) -> list[dict[str, int]]:
    longest = max(map(len, histograms)) - 1
    width = -(-longest // _HISTOGRAM_BINS)
    return [
        {
            "from": shortest,
            "to": shortest + width - 1,
            "sequences": round(sum(float(histogram[shortest : shortest + width].sum()) for histogram in histograms)),
        }
        for shortest in range(1, longest + 1, width)
    ]


def _sources(run: Run, sources: Sequence[_Source], epoch: _Epoch) -> list[Report]:
    keys, names = run.config.dataset, run.schedule.present_dataset.names
    weighed = epoch.trained if isinstance(keys, FinetuningConfig) else epoch.tokens
    # A stream's `proportion` is no share of tokens, so it is not set beside one.
    weights = [0.0] * len(names) if keys.is_streamed else [source.keys.weight or 0 for source in run.config.sources]
    return [
        {
            "name": name,
            "asked_share": weight / sum(weights) if any(weights) else None,
            "share": float(tokens / max(weighed.sum(), 1)),
            "repeats": float(passes),
            "examples": source.counts["examples"],
            "tokens": {key: source.counts[key] for key in TOKEN_ENTRIES},
        }
        for name, source, weight, tokens, passes in zip(
            names, sources, weights, weighed, _passes(sources, epoch), strict=True
        )
    ]
