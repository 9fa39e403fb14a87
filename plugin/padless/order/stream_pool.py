"""The streams that a mixed order draws from: those of the YAML, and earlier ones that can be reopened."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from padless.config.dataset import DatasetConfig, StreamKeys
from padless.config.keys import plain
from padless.config.loader import LoaderConfig
from padless.data.dataset import Dataset
from padless.data.examples.encoder import Encoder
from padless.data.sources.streams import StreamRows
from padless.data.streamed import Streams
from padless.order import past_sources
from padless.order.mixtures import Mixture, Share, SourceRecord, packed_sizes
from padless.order.shard_packs import ShardPacks
from padless.order.source_pool import SHARDS, SourcePool
from padless.order.stream_planner import StreamPlanner, joint_mixture
from padless.order.streams import StreamOrder
from padless.util.errors import PadlessError
from padless.util.json_value import JsonValue


class _OpenStream(NamedTuple):
    record: SourceRecord
    dataset: Dataset
    packs: ShardPacks | None


def packs_of(streams: Streams, keys: DatasetConfig) -> list[ShardPacks]:
    """Return the packs of each stream."""
    return [
        ShardPacks(store, rows_per_shard, keys.max_seq_len)
        for store, rows_per_shard in zip(streams.stores(), streams.rows.rows_per_shard, strict=True)
    ]


class StreamPool(SourcePool):
    """Streams, whose weights are shares of Streaming's samples: rows or, with `packing`, packs."""

    dataset: Streams
    keys_followed = ("packing", "stages")

    def __init__(self, config: LoaderConfig, encoder: Encoder, dataset: Streams) -> None:
        super().__init__(config, dataset)
        self._encoder, self.knows_lengths = encoder, config.dataset.packing
        self._streams = self._open(dataset)
        self.records = [stream.record for stream in self._streams]
        self._order = StreamOrder(config, [record.shard_sizes for record in self.records], 1)
        self.shares = _shares(dataset.rows.streams, self.records, self._order.size(0), config.dataset)
        self._reopened: dict[str, _OpenStream | None] = {}
        self._planners: dict[object, StreamPlanner] = {}

    def planner(self, records: Sequence[SourceRecord], first_batch_size: int) -> StreamPlanner:
        key = self.reopens_past_sources, tuple((record.checksum, record.seed) for record in records)
        if key not in self._planners:
            packs = {}
            for source, present in enumerate(past_sources.match(records, self.records)):
                if present is not None:
                    packs[source] = self._streams[present].packs
                elif self.reopens_past_sources and (past := self._reopen(records[source])):
                    packs[source] = past.packs
            self._planners[key] = StreamPlanner(self.config, records, packs, self._order)
        return self._planners[key]

    def past_dataset(self, record: SourceRecord) -> Dataset | None:
        past = self._reopen(record)
        return past.dataset if past else None

    def fingerprint(self) -> dict[str, object]:
        return self._order.fingerprint()

    def joint_mixture_of(
        self, data_digest: str, settings: Mapping[str, JsonValue], batch_size: int
    ) -> tuple[list[SourceRecord], Mixture] | None:
        chosen = settings["mix"]
        records = past_sources.identify_among(data_digest, len(chosen), self.records)
        if records is None:
            return None
        is_present_mix = records == self.records and chosen == self._order.chosen
        seed = self.config.seed if settings["seed"] is None else settings["seed"]
        contents = settings.get(SHARDS) or [record.shard_content for record in records]
        records = [
            record.model_copy(update={"shard_content": content or {}, "seed": seed})
            for record, content in zip(records, contents, strict=True)
        ]
        shares = [Share(passes=count / record.weighed_tokens) for count, record in zip(chosen, records, strict=True)]
        return records, joint_mixture(records, self.shares if is_present_mix else shares, chosen)

    def tokens_of(self, records: Sequence[SourceRecord]) -> list[float]:
        if self.knows_lengths:
            return super().tokens_of(records)
        per_row = self.dataset.tokens_per_row
        # The rows of a stream that is gone are taken to be like the others'.
        return [
            record.examples * (float(np.mean(per_row)) if present is None else per_row[present])
            for record, present in zip(records, past_sources.match(records, self.records), strict=True)
        ]

    def _open(self, streams: Streams) -> list[_OpenStream]:
        keys, opened = self.config.dataset, []
        all_packs = packs_of(streams, keys) if keys.packing else None
        for number, (name, dataset) in enumerate(zip(streams.names, streams.sources, strict=True)):
            packs, folder = all_packs[number] if all_packs else None, streams.rows.inputs[number]
            shard_sizes = packs.per_shard if packs else streams.rows.rows_per_shard[number]
            lengths = dataset.lengths() if packs else None
            record = SourceRecord(
                name=name,
                digest=folder.identity,
                examples=len(dataset),
                tokens=lengths.store.fed_tokens if lengths else 0,
                weighed_tokens=int(shard_sizes.sum()),
                keys=plain(streams.rows.streams[number].given_values()),
                address=folder.name,
                shards=packed_sizes(shard_sizes),
                shard_content=folder.content,
                seed=self.config.seed,
            )
            opened.append(_OpenStream(record, dataset, packs))
        return opened

    def _reopen(self, record: SourceRecord) -> _OpenStream | None:
        if record.checksum not in self._reopened:
            self._reopened[record.checksum], keys = None, self.config.dataset
            with contextlib.suppress(PadlessError):
                rows = StreamRows([StreamKeys.parse(record.keys, record.name)], keys.cache)
                (stream,) = self._open(Streams([record.name], keys, rows, self._encoder, may_download=False))
                if stream.record.has_data_of(record):
                    self._reopened[record.checksum] = stream
        return self._reopened[record.checksum]


def _shares(
    streams: Sequence[StreamKeys], records: Sequence[SourceRecord], epoch_size: int, keys: DatasetConfig
) -> list[Share]:
    """Turn the streams' keys into passes, by Streaming's rules but without its rounding."""
    all_samples = sum(record.weighed_tokens for record in records)
    all_proportions = sum(stream.proportion or 0 for stream in streams)
    shares = []
    for stream, record in zip(streams, records, strict=True):
        if stream.proportion is not None:
            passes = stream.proportion / all_proportions * epoch_size / record.weighed_tokens
        elif stream.choose is not None:
            passes = stream.choose / record.weighed_tokens
        elif stream.repeat is not None:
            passes = stream.repeat
        else:
            passes = epoch_size / all_samples if keys.epoch_size else 1
        # Rounding keeps the order of the streams in the YAML from looking like a change.
        shares.append(Share(passes=float(f"{passes:.13g}"), weight=stream.proportion, repeat=stream.repeat))
    return shares
