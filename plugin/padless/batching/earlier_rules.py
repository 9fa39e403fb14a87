"""Resuming a checkpoint whose tokens, or whose holdout, were made by the rules of an earlier release."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from padless.batching.fingerprint import HOLDOUT_BY, RULES
from padless.data.concat import ConcatDataset
from padless.data.examples.encoder import RULES_VERSION
from padless.util.corrections import recording_corrections
from padless.util.errors import PadlessError
from padless.util.json_value import JsonValue

_MOST_ROWS_READ_WHOLE = (
    20_000  # Of more, only the first are read at once. The others are checked as the run meets them.
)


class Corrections(NamedTuple):
    """Why some rows get other tokens than the earlier rules gave them."""

    causes: list[str]
    is_complete: bool  # Whether every row was looked at.


def has_earlier_rules(saved: Mapping[str, JsonValue]) -> bool:
    return saved.get(RULES, 0) < RULES_VERSION


def hashes_whole_rows(saved: Mapping[str, JsonValue]) -> bool:
    """Tell whether a saved run set rows aside by all their fields, as every run did before it could be told which."""
    hashed = saved.get(HOLDOUT_BY, ["all"] if has_earlier_rules(saved) else [])
    return "all" in hashed and None not in hashed


def corrections_in(counts: Iterable[str]) -> list[str]:
    """Return the causes that the counts of a store or of a batch hold."""
    return [entry.removeprefix("corrected:") for entry in counts if entry.startswith("corrected:")]


def find_corrections(dataset: ConcatDataset) -> Corrections:
    """Look for corrected rows: in the stores where there are any, and else in the first rows."""
    stores = dataset.known_stores()
    if stores is not None:
        return Corrections(corrections_in(sorted({entry for store in stores for entry in store.counts})), True)
    with recording_corrections() as causes, contextlib.suppress(PadlessError):  # The run may never meet a bad row.
        for indices in dataset.scan():
            dataset.read(indices)
            if causes or len(dataset) > _MOST_ROWS_READ_WHOLE:
                break
        else:
            return Corrections([], True)
    return Corrections(causes, False)


def describe(causes: list[str]) -> str:
    """Word the corrections as a line in a list of changes."""
    return f"tokens: were made by earlier rules, and some rows now get others, since {'; '.join(causes)}"


def corrected_row_error(causes: list[str]) -> PadlessError:
    """Return the error for a resumed run that meets a corrected row only now."""
    return PadlessError(
        f"This run began under an earlier padless, and cannot go on with the same {describe(causes)}. Resume from the "
        "last checkpoint with `on_change: continue` under `dataset`, which keeps the order and takes the new tokens."
    )
