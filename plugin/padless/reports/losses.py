"""`padless losses`: the rows whose loss is furthest above that of their step."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from padless.reports.printing import show_lines
from padless.reports.provenance import Entry, entries_of_step
from padless.reports.run import Run
from padless.util.errors import PadlessError, suggest, warn_once


class Losses(NamedTuple):
    highest: list[Entry]
    by_source: dict[str, np.ndarray]  # A row for each step: its number, the sum of the losses, and of their weights.


def survey(tables: Iterable[pa.Table], source: str | None, most_listed: int, *, has_pairs: bool) -> Losses:
    """It holds one table at a time. A step's own loss is the mean over its trained tokens, or over its pairs."""
    best: pa.Table | None = None
    sums, names = defaultdict(list), set()
    for table in tables:
        steps, step = np.unique(table["step"].to_numpy(), return_inverse=True)
        losses = table["loss"].to_numpy().astype(np.float64)
        weights = np.ones(len(table)) if has_pairs else table["trained"].to_numpy()
        # A loss that is not finite ranks first, and is left out of its step's.
        weights = weights * np.isfinite(losses)
        weighted = np.where(weights > 0, losses, 0) * weights
        step_losses = (np.bincount(step, weighted) / np.maximum(np.bincount(step, weights), 1))[step]
        sources = table["source"].combine_chunks().dictionary_encode()
        is_wanted = np.zeros(len(table), bool)
        for number, name in enumerate(sources.dictionary.to_pylist()):
            names.add(name)
            if source in (None, name):
                is_wanted |= (own := sources.indices.to_numpy() == number)
                totals = [np.bincount(step, each * own, len(steps)) for each in (weighted, weights)]
                sums[name].append(np.column_stack([steps, *totals])[totals[1] > 0])
        table = table.append_column("step_loss", pa.array(step_losses))
        table = table.append_column("excess", pa.array(losses - step_losses)).filter(is_wanted)
        best = pa.concat_tables([table] if best is None else [best, table])
        best = best.take(np.argsort(-np.nan_to_num(best["excess"].to_numpy(), nan=np.inf), kind="stable")[:most_listed])
    if best is None:
        raise PadlessError("No loss was kept of those steps. Steps count from 1, and a skipped one has none.")
    if source is not None and source not in names:
        raise PadlessError(f"Those steps have no source `{source}`. {suggest(source, names)}")
    return Losses(best.to_pylist(), {name: np.concatenate(parts) for name, parts in sums.items()})


def with_text(run: Run, entries: Sequence[Entry]) -> list[Entry]:
    """Each with its `text` and `parts`, as `show` gives them. A pair has those of both its answers."""

    @functools.lru_cache(1)
    def shown(step: int) -> dict[tuple[Any, ...], list[Entry]]:
        found = defaultdict[tuple[Any, ...], list[Entry]](list)
        for each in entries_of_step(run, step) if run.is_as_trained else ():
            found[each["source"], each["file"], each["row"], each["start"]].append(each)
            found[each["row"], each["start"], each["trained"]].append(each)  # For a file that has moved.
        return found

    for entry in sorted(entries, key=lambda each: each["step"]):
        own = shown(entry["step"])
        same = own[entry["source"], entry["file"], entry["row"], entry["start"]][entry["branch"] :]
        same = (same or own[entry["row"], entry["start"], entry["trained"]])[
            : 2 if run.feed.config.dataset.keeps_groups_whole else 1
        ]
        same = same if sum(each["trained"] for each in same) == entry["trained"] else []
        if not same:
            warn_once("Some rows are listed without text, since the data is no longer what their steps were fed.")
        entry["text"] = "\n".join(each["text"] for each in same) if same else None
        entry["sequences"] = same
    return list(entries)


def loss_lines(entries: Sequence[Entry]) -> Iterator[str]:
    for entry in entries:
        where = f"{entry['source']}: {entry['file']}, row {entry['row']}".replace("\n", "\\n")
        yield f"step {entry['step']}: loss {entry['loss']:.3f}, {entry['excess']:+.3f} on its step's. {where}"
        for sequence in entry["sequences"]:
            yield from list(show_lines([sequence]))[1:]
