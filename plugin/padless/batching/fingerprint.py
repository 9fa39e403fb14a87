"""The settings that decide a run's order, under the names that checkpoints and messages use."""

import json
from collections.abc import Mapping, Sequence

from padless.config.loader import LoaderConfig
from padless.data.concat import ConcatDataset
from padless.data.examples.encoder import RULES_VERSION
from padless.data.lazy import PREPROCESSING_VALUES
from padless.data.sources.mds import is_same_content
from padless.order.changes import change
from padless.order.order import DEFAULT_ORDER, Order
from padless.order.source_pool import SHARDS
from padless.util.disk import digest
from padless.util.json_value import JsonValue

Settings = dict[str, JsonValue]
BATCH_SIZE, WAY_OF_READING, DATA = "global batch size", "way of reading", "data"
ORDER = "order"  # It is left out for the default order.
RULES = "rules for tokens"
HOLDOUT_BY = "holdout_by"  # An entry for each source with `holdout`.
_CHECKSUMS = (
    DATA,
    "tokenizer",
    "templates and options",
    PREPROCESSING_VALUES,
    "shuffle of the installed numpy and Streaming",
)
_NAMES_IN_MESSAGES = {"mix": "rows of each stream in an epoch"}


def settings_of(
    config: LoaderConfig, vocabulary_digest: str, dataset: ConcatDataset, order: Order, batch_size: int
) -> Settings:
    """Join the loader's own settings with the fingerprints of its datasets and its order."""
    keys, fingerprints = config.dataset, [source.fingerprint() for source in dataset.sources]
    settings: Settings = {
        "tokenizer": vocabulary_digest,
        BATCH_SIZE: batch_size,
        "seed": config.seed if keys.shuffle else None,
        "shuffle": keys.shuffle,
        "packing": keys.packing,
        "max_seq_len": keys.max_seq_len,
        "drop_last": config.drop_last,
        WAY_OF_READING: fingerprints[0].way_of_reading,
        DATA: digest([part for fingerprint in fingerprints for part in fingerprint.content]),
    }
    settings[RULES] = RULES_VERSION
    if hashed := [source.dataset.holdout_by for source in config.sources if source.dataset.holdout]:
        settings[HOLDOUT_BY] = hashed
    for fingerprint in fingerprints:
        settings.update(fingerprint.settings or {})
    settings.update(order.fingerprint())
    if order.name != DEFAULT_ORDER:
        settings[ORDER] = order.name
    if any(fingerprint.shards for fingerprint in fingerprints):
        settings[SHARDS] = [fingerprint.shards for fingerprint in fingerprints]
    return settings


def setting_changes(saved: Mapping[str, JsonValue], present: Settings, ignored: Sequence[str]) -> list[str]:
    """List the settings that both have, with other values."""

    def shown(name: str, value: JsonValue) -> str:
        if name in _CHECKSUMS:
            return f"of checksum {value[:8]}"
        return value if isinstance(value, str) else json.dumps(value)

    saved, present = {ORDER: DEFAULT_ORDER, **saved}, {ORDER: DEFAULT_ORDER, **present}
    return [
        change(_NAMES_IN_MESSAGES.get(name, name), shown(name, was), shown(name, present[name]))
        for name, was in saved.items()
        if name in present and name not in (SHARDS, RULES, *ignored) and present[name] != was
    ]


def shard_changes(saved: Mapping[str, JsonValue], present: Settings, dataset: ConcatDataset) -> list[str]:
    """List the streams whose shards hold other data, though their index is the same."""
    changes = []
    for inputs, was, now in zip(dataset.inputs, saved.get(SHARDS, ()), present.get(SHARDS, ()), strict=False):
        if not is_same_content(was, now):
            checksums = [f"of checksum {digest(content)[:8]}" for content in (was, now)]
            changes.append(change(f"data of {inputs[0].name}", *checksums))
    return changes
