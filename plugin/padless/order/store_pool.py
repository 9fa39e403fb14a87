"""The prepared sources that a mixed order draws from: those of the YAML, and earlier ones that can be reopened."""

import functools
from collections.abc import Mapping, Sequence

from padless.config.loader import LoaderConfig
from padless.data.concat import ConcatDataset
from padless.data.dataset import Dataset
from padless.data.examples.tokenizer import Tokenizer
from padless.data.prepared import PreparedDataset
from padless.data.store.reader import Store
from padless.order import past_sources
from padless.order.mixtures import Mixture, Share, SourceRecord
from padless.order.passes import passes_for_weights
from padless.order.source_pool import SourcePool
from padless.order.store_planner import OrderSettings, StorePlanner
from padless.util.errors import PadlessError
from padless.util.json_value import JsonValue


class StorePool(SourcePool):
    """Prepared sources, whose weights are shares of tokens."""

    keys_followed = ("packing", "group_by_prefix", "weight", "repeat", "stages")

    def __init__(self, config: LoaderConfig, tokenizer: Tokenizer, dataset: ConcatDataset) -> None:
        super().__init__(config, dataset)
        self._tokenizer, self._stores = tokenizer, dataset.stores()
        self.records = [
            past_sources.record_of(source, store) for source, store in zip(config.sources, self._stores, strict=True)
        ]
        self.shares = _shares(config, self._stores)
        self._reopened: dict[str, Store | None] = {}
        self._planners: dict[object, StorePlanner] = {}

    def past_dataset(self, record: SourceRecord) -> Dataset | None:
        store = self._reopen(record)
        return PreparedDataset(store, keeps_groups_whole=self.dataset.keeps_groups_whole) if store else None

    def fingerprint(self) -> dict[str, object]:
        return {
            "mix": [float(share.passes) for share in self.shares],
            "group_by_prefix": self.config.dataset.group_by_prefix,
        }

    def joint_mixture_of(
        self, data_digest: str, settings: Mapping[str, JsonValue], batch_size: int
    ) -> tuple[list[SourceRecord], Mixture] | None:
        passes = settings.get("mix", ())
        records = past_sources.identify(data_digest, len(passes), self.records, self.config.dataset.cache)
        if records is None:
            return None
        mixture = self.planner(records, batch_size).joint([Share(passes=count) for count in passes])
        return records, mixture.model_copy(update={"version": 2})  # Version 2 is the first that can change it.

    def _stores_of(self, records: Sequence[SourceRecord]) -> list[Store | None]:
        """Return the store of each of a run's sources, or None for one that is not open."""
        stores: list[Store | None] = []
        for record, present in zip(records, past_sources.match(records, self.records), strict=True):
            if present is not None:
                stores.append(self._stores[present])
            else:
                stores.append(self._reopen(record) if self.reopens_past_sources else None)
        return stores

    def planner(self, records: Sequence[SourceRecord], first_batch_size: int) -> StorePlanner:
        """Return the planner for a run's sources. Prefix groups keep the size of the run's first batch."""
        dataset, stores = self.config.dataset, self._stores_of(records)
        pack_tokens = dataset.max_seq_len if dataset.packing else None
        group_size = (pack_tokens or first_batch_size) if dataset.group_by_prefix else None
        settings = OrderSettings(self.config.seed, dataset.shuffle, pack_tokens, group_size)
        key = settings, tuple((record.digest, id(store)) for record, store in zip(records, stores, strict=True))
        if key not in self._planners:
            self._planners[key] = StorePlanner(settings, records, stores, functools.partial(self._recover, records))
        return self._planners[key]

    def _reopen(self, record: SourceRecord) -> Store | None:
        if record.digest not in self._reopened:
            self._reopened[record.digest] = past_sources.reopen(record, self.config.dataset, self._tokenizer)
        return self._reopened[record.digest]

    def _recover(self, records: Sequence[SourceRecord], source: int) -> Store:
        if store := self._reopen(records[source]):
            return store
        raise PadlessError(
            f"padless 0.1 packed or grouped all sources together, so their order needs `{records[source].name}` as it "
            "was. Restore its files, or its store in the cache."
        )


def _shares(config: LoaderConfig, stores: list[Store]) -> list[Share]:
    """Turn the sources' keys into passes, and refuse any weight that is too small to draw a row."""
    source_keys = [source.keys for source in config.sources]

    def passes_for(weights: list[float], setting: str) -> list[float]:
        passes = passes_for_weights(weights, [store.weighed_tokens for store in stores])
        for keys, weight, count, store in zip(source_keys, weights, passes, stores, strict=True):
            if weight and count * len(store) < 0.5:
                raise PadlessError(
                    f"The {setting} of the source `{keys.name}` is too small to draw a row in an epoch. Raise it, or "
                    "remove the source."
                )
        return passes

    for stage in config.stages:
        passes_for([stage.weights[keys.name] for keys in source_keys], f"weight at {stage.at}")
    if not source_keys[0].weight:
        return [Share(passes=keys.repeat or 1, repeat=keys.repeat) for keys in source_keys]
    passes = passes_for([keys.weight or 0 for keys in source_keys], "`weight`")
    return [Share(passes=count, weight=keys.weight) for keys, count in zip(source_keys, passes, strict=True)]
