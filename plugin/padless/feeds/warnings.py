"""What a user would regret not having been told."""

import itertools
from collections import Counter
from collections.abc import Iterator

from padless.config.dataset import FinetuningConfig
from padless.feeds.feed import Feed
from padless.util.errors import counted

_LARGE_SHARE = 0.05
_ROWS_NAMED = 5
_ROW_WARNINGS = {
    "unused_replies": (
        "earlier reply is",
        "earlier replies are",
        "{count} only context. `target_responses: all` trains them too.",
    ),
    "reasoning_dropped": (
        "earlier reply",
        "earlier replies",
        "the chat template drops the reasoning of {count}. `target_responses: each` trains every reply with its own.",
    ),
    "reasoning_without_place": (
        "reply",
        "replies",
        "the chat template has no place for the reasoning of {count}, which is not trained. Set a `chat_template` or "
        "`chat_template_kwargs` that writes reasoning, or move it into the content.",
    ),
    "tools_without_place": (
        "chat",
        "chats",
        "the chat template does not write the `tools` of {count}. Describe them in the system prompt.",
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


def _rows(ledger: Counter[str], fate: str) -> str:
    count = ledger[f"{fate}_rows"]
    return f"{count:,} of {counted(ledger['rows'], 'row')} {'was' if count == 1 else 'were'} {fate}"


def ledger_warnings(feed: Feed) -> Iterator[str]:
    for store in feed.known_stores() or ():
        ledger, name = store.counts, store.inputs[0].name + (" and the files with it" if len(store.inputs) > 1 else "")
        if (
            ledger["truncated_rows"] > _LARGE_SHARE * ledger["rows"]
            or ledger["truncated"] > _LARGE_SHARE * ledger["read"]
        ):
            lost = ledger["truncated"] / ledger["read"]
            yield f"In {name}, {_rows(ledger, 'truncated')}, losing {lost:.1%} of the tokens. See `max_seq_len`."
        for fate in ("dropped", "skipped"):
            if ledger[f"{fate}_rows"]:
                notes = itertools.islice((each for each in store.notes() if each["fate"] == fate), _ROWS_NAMED)
                named = "".join(f" Row {each['row']}: {each['reason'].rstrip('.')}." for each in notes)
                yield f"In {name}, {_rows(ledger, fate)}. `padless plan` lists them, with the reasons.{named}"
        if not isinstance(feed.config.dataset, FinetuningConfig):
            continue
        if not ledger["with_trained_eos"]:
            yield (
                f"In {name}, the tokenizer's EOS is never trained, so the model will not learn to stop with it. Check "
                "for truncation, or make the chat template's end-of-turn token the `eos_token`."
            )
        if (field := feed.config.dataset.weight_field) and not ledger["rows_with_weight"] + ledger["dropped_rows"]:
            yield f"In {name}, no row has `{field}`, which `weight_field` names. Check its spelling."
        for entry, message in row_warnings(ledger).items():
            first = (
                next((each["row"] for each in store.notes() if each["fate"] == "flagged"), None)
                if entry == "empty_replies"
                else None
            )
            yield f"In {name}, {message}" + (f" The first is in row {first}." if first else "")


def row_warnings(ledger: Counter[str]) -> dict[str, str]:
    """By the ledger's entry, what some rows have that is not trained as they have it."""
    found = {}
    for entry, count in sorted(ledger.items()):
        kind, _, key = entry.partition(":")
        if count and kind in _ROW_WARNINGS:
            one, many, message = _ROW_WARNINGS[kind]
            found[entry] = message.format(count=f"{count:,} {one if count == 1 else many}", key=key)
            if kind == "field" and (key == "label" or key.endswith("weight")):
                found[entry] += f" To weigh rows by it, or leave out those with 0 or false, set `weight_field: {key}`."
    return found
