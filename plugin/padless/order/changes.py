"""Describing how the sources and their shares differ from those of a saved run."""

from collections.abc import Mapping, Sequence

from padless.order.mixtures import Share, SourceRecord
from padless.order.past_sources import match
from padless.util.errors import counted


def change(setting: str, was: object, now: object) -> str:
    """Word one change for a message."""
    return f"{setting}: was {was}, is {now}"


def describe_content(record: SourceRecord) -> str:
    """Word what a source holds, for a message."""
    return f"{counted(record.examples, 'row' if record.address else 'sequence')} of checksum {record.checksum[:8]}"


def share_changes(
    past_records: Sequence[SourceRecord],
    past_shares: Sequence[Share],
    records: Sequence[SourceRecord],
    shares: Sequence[Share],
) -> list[str]:
    """List the changes. There are none where the order is the same, as with a new name or weights that all double."""
    kept: dict[int, Share] = {}  # The past share of each present source that was active.
    gone: dict[str, SourceRecord] = {}
    for record, share, source in zip(past_records, past_shares, match(past_records, records), strict=False):
        if share.passes and source is None:
            gone[record.name] = record
        elif share.passes and source is not None:
            kept[source] = share
    has_same_sources = not gone and kept.keys() == {source for source, share in enumerate(shares) if share.passes}
    if has_same_sources and all(share.passes == shares[source].passes for source, share in kept.items()):
        return []
    changes = []
    for source, (record, share) in enumerate(zip(records, shares, strict=True)):
        if source in kept:
            changes += _changes_of_share(source, share, kept, records, has_same_sources=has_same_sources)
        elif record.name in gone:
            setting = "data" if len(records) == 1 else f"data of `{record.name}`"
            setting = f"data of {record.address}" if record.address else setting
            changes.append(change(setting, describe_content(gone.pop(record.name)), describe_content(record)))
        elif share.passes:
            changes.append(change(f"source `{record.name}`", "absent", "present"))
    changes += [change(f"source `{name}`", "present", "absent") for name in gone]
    past_passes, passes = [share.passes for share in kept.values()], [share.passes for share in shares]
    return changes or [change("passes over the sources", past_passes, passes)]


def _changes_of_share(
    source: int, now: Share, kept: Mapping[int, Share], records: Sequence[SourceRecord], *, has_same_sources: bool
) -> list[str]:
    was, name = kept[source], records[source].name
    weight_key = "proportion" if records[source].address else "weight"
    if now.weight and not (was.weight or was.repeat):  # An early checkpoint has only the passes that weights gave.
        if not has_same_sources or was.passes == now.passes:
            return []
        tokens = {other: share.passes * records[other].weighed_tokens for other, share in kept.items()}
        part = tokens[source] / sum(tokens.values())
        return [change(f"{weight_key} of `{name}`", f"{part:.3g} of the mix", f"{now.weight:g}")]
    if was.weight != now.weight:
        weights = [f"{share.weight:g}" if share.weight else "not set" for share in (was, now)]
        return [change(f"{weight_key} of `{name}`", *weights)]
    if not now.weight and was.passes != now.passes:
        return [change(f"repeat of `{name}`", f"{was.passes:g}", f"{now.passes:g}")]
    return []
