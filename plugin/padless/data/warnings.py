"""Warnings about what became of the rows of a source."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Protocol

from padless.config.dataset import DatasetConfig, FinetuningConfig
from padless.data.examples.prompted import WEIGHT_IS_ZERO
from padless.data.sources.rows import Input
from padless.data.store.reader import Store
from padless.util.errors import PadlessError, counted
from padless.util.json_value import JsonValue

_LARGE_SHARE = 0.05
_ROWS_NAMED = 5
_ROW_WARNINGS = {
    "unused_replies": (
        "earlier reply is",
        "earlier replies are",
        "{count} only context. `target_responses: all` trains them too.",
    ),
    "spelled_markers": (
        "chat spells",
        "chats spell",
        "{count} a turn marker or EOS within a message, where it stays text. See `special_tokens`.",
    ),
    "space_ends_prompt": (
        "prompt ends",
        "prompts end",
        "{count} in a space, which becomes a token of its own. Models expect it at the start of the response.",
    ),
    "split_calls": ("call", "calls", "the chat template takes one call a turn, so {count} got a turn of their own."),
    "unread": (
        "time",
        "times",
        "the key `{key}` stands {count} on a message or a call, and neither padless nor the template reads it.",
    ),
}


class CountedRows(Protocol):
    """What became of some rows: those of a store, or a sample of a source."""

    inputs: Sequence[Input]
    counts: Counter[str]

    def notes(self) -> Iterator[dict[str, JsonValue]]:
        """Yield a note on each row that was truncated, dropped or skipped."""


def store_warnings(store: CountedRows, config: DatasetConfig) -> Iterator[str]:
    """Yield what a user should know of the rows that a store was made from."""
    name = store.inputs[0].name + (" and the files with it" if len(store.inputs) > 1 else "")
    messages = list(_losses(store))
    if isinstance(config, FinetuningConfig):
        messages += _untrained_parts(store)
    return (f"In {name}, {message}" for message in messages)


def own_rows(counts: Counter[str]) -> int:
    """Count the rows that a loader takes up: all that were read, but for those that `holdout` gives the other side."""
    return counts["rows"] - counts["rows_of_other_side"]


def _losses(store: CountedRows) -> Iterator[str]:
    counts = store.counts
    has_many_cut = counts["truncated_rows"] > _LARGE_SHARE * own_rows(counts)
    if has_many_cut or counts["truncated"] > _LARGE_SHARE * counts["read"]:
        lost = counts["truncated"] / counts["read"]
        yield f"{_rows_with_fate(counts, 'truncated')}, losing {lost:.1%} of the tokens. See `max_seq_len`."
    for fate in ("dropped", "skipped"):
        if counts[f"{fate}_rows"]:
            notes = itertools.islice((note for note in store.notes() if note["fate"] == fate), _ROWS_NAMED)
            named = "".join(f" Row {note['row']}: {note['reason'].rstrip('.')}." for note in notes)
            yield f"{_rows_with_fate(counts, fate)}. `padless plan` lists them, with the reasons.{named}"


def lost_rows(counts: Counter[str]) -> str | None:
    """Say what was lost of rows that were tokenised as they were read, if anything was."""
    losses = [_rows_with_fate(counts, fate) for fate in ("dropped", "truncated", "skipped") if counts[f"{fate}_rows"]]
    if not losses:
        return None
    tokens = counted(counts["dropped"] + counts["truncated"], "token")
    return f"{', and '.join(losses)}, losing {tokens}. `padless plan` lists them, with the reasons."


def _rows_with_fate(counts: Counter[str], fate: str) -> str:
    count = counts[f"{fate}_rows"]
    return f"{count:,} of {counted(own_rows(counts), 'row')} {'was' if count == 1 else 'were'} {fate}"


def _untrained_parts(store: CountedRows) -> Iterator[str]:
    counts = store.counts
    if not counts["with_trained_eos"]:
        yield f"the tokenizer's EOS is never trained. {_why_no_eos(counts)}"
    yield from row_warnings(counts).values()


def _why_no_eos(counts: Counter[str]) -> str:
    if counts["truncated_rows"] >= counts["examples"]:
        return "Every row is cut, so the model will not learn to stop. Raise `max_seq_len`, or set `truncate_field`."
    if counts["chats"]:
        return "Replies end in the chat template's own token, and generation must stop on that, as an export does."
    return "Tokens are trained as the rows have them, so end each answer with the token that is to stop generation."


def check_weight_fields(stores: Sequence[Store], configs: Sequence[DatasetConfig]) -> None:
    """Refuse a `weight_field` that no row has, in any of the sources that name it.

    There is a config for each store, or one for all, as for streams.
    """
    stores_by_field = defaultdict(list)
    for store, config in zip(stores, itertools.cycle(configs)):
        if isinstance(config, FinetuningConfig) and config.weight_field:
            stores_by_field[config.weight_field].append(store)
    for name, weighted in stores_by_field.items():
        if not any(map(_has_weights, weighted)):
            raise missing_weight_field(name, weighted[0].inputs[0].name)


def _has_weights(store: Store) -> bool:
    # An earlier store does not count the weights of the rows that it dropped.
    return store.counts["rows_with_weight"] > 0 or any(note["reason"] == WEIGHT_IS_ZERO for note in store.notes())


def missing_weight_field(name: str, where: str) -> PadlessError:
    """Return the error for a `weight_field` that none of some rows has."""
    return PadlessError(
        f"In {where}, no row has `{name}`, which `weight_field` names, so all would be trained at full weight. "
        "Correct `weight_field`, or remove it."
    )


def row_warnings(counts: Counter[str]) -> dict[str, str]:
    """Return a message for each entry of `counts` which says that some rows are not trained as they stand."""
    messages = {}
    for entry, count in sorted(counts.items()):
        kind, _, key = entry.partition(":")
        if count and kind in _ROW_WARNINGS:
            one, many, message = _ROW_WARNINGS[kind]
            messages[entry] = message.format(count=f"{count:,} {one if count == 1 else many}", key=key)
    return messages
