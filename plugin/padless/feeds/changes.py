"""What differs between a saved run and the present settings, each as "setting: was, is"."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from padless.batching.history import History, Share, SourceRecord
from padless.feeds.past_sources import match
from padless.util.errors import counted

_DIGESTS = ("data", "tokenizer", "templates and options", "shuffle of the installed numpy and Streaming")
_TERMS = {"mix": "rows of each stream in an epoch"}


def change(setting: str, was: Any, now: Any) -> str:
    return f"{setting}: was {was}, is {now}"


def setting_changes(saved: Mapping[str, Any], fingerprint: Mapping[str, Any]) -> Iterator[str]:
    """A key that only one of them has is from another release, and says nothing."""

    def shown(name: str, value: Any) -> str:
        if name in _DIGESTS:
            return f"of checksum {value[:8]}"
        return value if isinstance(value, str) else json.dumps(value)

    for name, was in saved.items():
        if (now := fingerprint.get(name, was)) != was:
            yield change(_TERMS.get(name, name), shown(name, was), shown(name, now))


def mix_changes(
    past: History,
    records: Sequence[SourceRecord],
    shares: Sequence[Share],
    schedule: list[dict[str, Any]],
) -> list[str]:
    """Nothing where the order is the same, as with a renamed source or weights that are all doubled."""
    if not past.blends:
        return [change("data", "other than any here or in the cache", " and ".join(map(_content, records)))]
    slots = match(past.sources, records)
    before = [each for each in zip(past.sources, past.blends[-1].shares, slots, strict=False) if each[1].passes]
    changes: list[str] = []
    if {(slot, share.passes) for _, share, slot in before} != {(slot, each.passes) for slot, each in enumerate(shares)}:
        kept = {slot: share for _, share, slot in before if slot is not None}
        gone = {record.name: record for record, _, slot in before if slot is None}
        is_same_set = not gone and len(kept) == len(records)
        for slot, (record, share) in enumerate(zip(records, shares, strict=True)):
            if slot in kept:
                changes += _share_changes(record.name, kept, slot, share, records, is_same_set=is_same_set)
            elif record.name in gone:
                setting = "data" if len(records) == 1 else f"data of `{record.name}`"
                changes.append(change(setting, _content(gone.pop(record.name)), _content(record)))
            else:
                changes.append(change(f"source `{record.name}`", "absent", "present"))
        changes += [change(f"source `{name}`", "present", "absent") for name in gone]
        changes = changes or [
            change("passes over the sources", *([each.passes for each in own] for own in (kept.values(), shares)))
        ]
    renamed = {record.name: records[slot].name for record, _, slot in before if slot is not None}
    if [
        {**each, "weights": {renamed.get(k, k): v for k, v in each["weights"].items()}} for each in past.schedule
    ] != schedule:
        changes.append(change("stages", *(json.dumps(each) if each else "none" for each in (past.schedule, schedule))))
    return changes


def _share_changes(
    name: str, kept: Mapping[int, Share], slot: int, now: Share, records: Sequence[SourceRecord], *, is_same_set: bool
) -> Iterator[str]:
    was = kept[slot]
    if now.weight and not (was.weight or was.repeat):
        # Version 1 saved only the passes that the weights came to.
        tokens = {each: share.passes * records[each].weighed for each, share in kept.items()}
        if is_same_set and was.passes != now.passes:
            share = tokens[slot] / sum(tokens.values())
            yield change(f"weight of `{name}`", f"{share:.3g} of the mix", f"{now.weight:g}")
    elif was.weight != now.weight:
        yield change(f"weight of `{name}`", *(f"{each.weight:g}" if each.weight else "not set" for each in (was, now)))
    elif not now.weight and was.passes != now.passes:
        yield change(f"repeat of `{name}`", f"{was.passes:g}", f"{now.passes:g}")


def _content(record: SourceRecord) -> str:
    return f"{counted(record.sequences, 'sequence')} of checksum {record.digest[:8]}"
