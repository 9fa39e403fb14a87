"""What a user would regret not having been told."""

from collections import Counter
from collections.abc import Iterator

from padless.config.dataset import FinetuningConfig
from padless.feeds.feed import Feed

_LARGE_SHARE = 0.05


def _rows(ledger: Counter[str], fate: str) -> str:
    return f"{ledger[f'{fate}_rows']:,} of {ledger['rows']:,} rows were {fate}"


def ledger_warnings(feed: Feed) -> Iterator[str]:
    for store in feed.known_stores() or ():
        ledger, name = store.ledger, store.inputs[0].name + (" and the files with it" if len(store.inputs) > 1 else "")
        if (
            ledger["truncated_rows"] > _LARGE_SHARE * ledger["rows"]
            or ledger["truncated"] > _LARGE_SHARE * ledger["read"]
        ):
            lost = ledger["truncated"] / ledger["read"]
            yield f"In {name}, {_rows(ledger, 'truncated')}, losing {lost:.1%} of the tokens. See `max_seq_len`."
        for fate in ("dropped", "skipped"):
            if ledger[f"{fate}_rows"]:
                yield f"In {name}, {_rows(ledger, fate)}. `padless plan` lists them, with the reasons."
        if not isinstance(feed.config.dataset, FinetuningConfig):
            continue
        if not ledger["with_trained_eos"]:
            yield (
                f"In {name}, the tokenizer's EOS is never trained, so the model will not learn to stop with it. Check "
                "for truncation, or make the chat template's end-of-turn token the `eos_token`."
            )
        if ledger["unused_replies"]:
            yield (
                f"In {name}, {ledger['unused_replies']:,} earlier replies are only context. `target_responses: all` "
                "trains them too."
            )
