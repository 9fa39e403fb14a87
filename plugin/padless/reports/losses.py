"""`padless losses`: the rows whose loss is furthest above that of their step."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from padless.reports.printing import Report, show_lines
from padless.reports.provenance import entries_of_step
from padless.reports.run import Run
from padless.util.errors import PadlessError, suggest, warn_once


class Losses(NamedTuple):
    """A survey of kept losses."""

    highest: list[Report]
    by_source: dict[str, np.ndarray]  # A row for each step: its number, the sum of the losses, and of their weights.


def survey(tables: Iterable[pa.Table], source: str | None, most_listed: int, *, are_of_groups: bool) -> Losses:
    """Go through the tables one at a time. A step's loss is the mean over its trained tokens, or over its groups."""
    highest: pa.Table | None = None
    sums, source_names = defaultdict(list), set()
    for table in tables:
        steps, step_of_row = np.unique(table["step"].to_numpy(), return_inverse=True)
        losses = table["loss"].to_numpy().astype(np.float64)
        weights = np.ones(len(table)) if are_of_groups else table["trained"].to_numpy()
        # A loss that is not finite ranks first, and is left out of its step's.
        weights = weights * np.isfinite(losses)
        weighted = np.where(weights > 0, losses, 0) * weights
        step_means = np.bincount(step_of_row, weighted) / np.maximum(np.bincount(step_of_row, weights), 1)

        sources = table["source"].combine_chunks().dictionary_encode()
        is_wanted = np.zeros(len(table), bool)
        for number, name in enumerate(sources.dictionary.to_pylist()):
            source_names.add(name)
            if source in (None, name):
                is_of_source = sources.indices.to_numpy() == number
                is_wanted |= is_of_source
                loss_sums = np.bincount(step_of_row, weighted * is_of_source, len(steps))
                weight_sums = np.bincount(step_of_row, weights * is_of_source, len(steps))
                sums[name].append(np.column_stack([steps, loss_sums, weight_sums])[weight_sums > 0])

        table = table.append_column("step_loss", pa.array(step_means[step_of_row]))
        table = table.append_column("excess", pa.array(losses - step_means[step_of_row])).filter(is_wanted)
        candidates = table if highest is None else pa.concat_tables([highest, table])
        excess = np.nan_to_num(candidates["excess"].to_numpy(), nan=np.inf)
        highest = candidates.take(np.argsort(-excess, kind="stable")[:most_listed])
    if highest is None:
        raise PadlessError("No loss was kept of those steps. Steps count from 1, and a skipped one has none.")
    if source is not None and source not in source_names:
        raise PadlessError(f"Those steps have no source `{source}`. {suggest(source, source_names)}")
    return Losses(highest.to_pylist(), {name: np.concatenate(parts) for name, parts in sums.items()})


def with_text(run: Run, entries: Sequence[Report]) -> list[Report]:
    """Give each entry its `text` and `sequences`, as `show` has them. The loss of a group has all of its sequences."""

    @functools.lru_cache(1)
    def sequences_by_origin(step: int) -> dict[tuple[object, ...], list[Report]]:
        by_origin = defaultdict[tuple[object, ...], list[Report]](list)
        for shown in entries_of_step(run, step) if run.is_as_trained else ():
            by_origin[shown["source"], shown["file"], shown["row"], shown["start"]].append(shown)
            by_origin[shown["row"], shown["start"], shown["trained"]].append(shown)  # For a file that has moved.
        return by_origin

    sequences_per_loss = None if run.dataset.keeps_groups_whole else 1
    for entry in sorted(entries, key=lambda entry: entry["step"]):
        by_origin = sequences_by_origin(entry["step"])
        sequences = by_origin[entry["source"], entry["file"], entry["row"], entry["start"]][entry["branch"] :]
        sequences = (sequences or by_origin[entry["row"], entry["start"], entry["trained"]])[:sequences_per_loss]
        if sum(sequence["trained"] for sequence in sequences) != entry["trained"]:
            sequences = []
        if not sequences:
            warn_once("Some rows are listed without text, since the data is no longer what their steps were fed.")
        entry["text"] = "\n".join(sequence["text"] for sequence in sequences) if sequences else None
        entry["sequences"] = sequences
    return list(entries)


def loss_lines(entries: Sequence[Report]) -> Iterator[str]:
    """Yield the text of `padless losses`."""
    for entry in entries:
        origin = f"{entry['source']}: {entry['file']}, row {entry['row']}".replace("\n", "\\n")
        losses = f"loss {entry['loss']:.3f}, where the step's mean is {entry['step_loss']:.3f}"
        yield f"step {entry['step']}: {losses}. Source {origin}"
        for sequence in entry["sequences"]:
            yield from list(show_lines([sequence]))[1:]
