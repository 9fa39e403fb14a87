"""Warnings about what became of the rows of a source."""

import itertools
from collections import Counter
from collections.abc import Iterator

from padless.config.dataset import DatasetConfig, FinetuningConfig
from padless.data.store.reader import Store
from padless.util.errors import counted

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
    "empty_replies": ("reply is", "replies are", "{count} empty, and teach the model to stop at once."),
    "unread": (
        "time",
        "times",
        "the key `{key}` stands {count} on a message or a call, and neither padless nor the template reads it.",
    ),
    "field": ("row has", "rows have", "{count} the field `{key}`, which is not read."),
}


def store_warnings(store: Store, config: DatasetConfig) -> Iterator[str]:
    """Yield what a user should know of the rows that a store was made from."""
    name = store.inputs[0].name + (" and the files with it" if len(store.inputs) > 1 else "")
    messages = list(_losses(store))
    if isinstance(config, FinetuningConfig):
        messages += _untrained_parts(store, config)
    return (f"In {name}, {message}" for message in messages)


def _losses(store: Store) -> Iterator[str]:
    counts = store.counts
    has_many_cut = counts["truncated_rows"] > _LARGE_SHARE * counts["rows"]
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
    return f"{count:,} of {counted(counts['rows'], 'row')} {'was' if count == 1 else 'were'} {fate}"


def _untrained_parts(store: Store, config: FinetuningConfig) -> Iterator[str]:
    counts = store.counts
    if not counts["with_trained_eos"]:
        yield (
            "the tokenizer's EOS is never trained, so the model will not learn to stop with it. Check "
            "for truncation, or make the chat template's end-of-turn token the `eos_token`."
        )
    if config.weight_field and not (counts["rows_with_weight"] or counts["dropped_rows"]):
        yield f"no row has `{config.weight_field}`, which `weight_field` names. Check its spelling."
    for entry, message in row_warnings(counts).items():
        if entry == "empty_replies":
            first = next((note["row"] for note in store.notes() if note["fate"] == "flagged"), None)
            message += f" The first is in row {first}." if first else ""
        yield message


def row_warnings(counts: Counter[str]) -> dict[str, str]:
    """Return a message for each entry of `counts` which says that some rows are not trained as they stand."""
    messages = {}
    for entry, count in sorted(counts.items()):
        kind, _, key = entry.partition(":")
        if count and kind in _ROW_WARNINGS:
            one, many, message = _ROW_WARNINGS[kind]
            messages[entry] = message.format(count=f"{count:,} {one if count == 1 else many}", key=key)
            if kind == "field" and (key == "label" or key.endswith("weight")):
                messages[entry] += (
                    f" To weigh rows by it, or leave out those with 0 or false, set `weight_field: {key}`."
                )
    return messages
