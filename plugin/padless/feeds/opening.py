"""Choosing the way to read that a config asks for."""

from typing import Any

from padless.config.loader import LoaderConfig
from padless.data.examples.tokenizer import Tokenizer
from padless.data.sources.line_index import LineIndex
from padless.data.sources.locate import locate
from padless.data.sources.streams import StreamRows
from padless.feeds.feed import Feed
from padless.feeds.lazy import ComputedOrder, LazyFeed
from padless.feeds.packed_streams import PackedStreamFeed
from padless.feeds.prepared import PreparedFeed


def open_feed(config: LoaderConfig, tokenizer: Any, global_batch_size: int, *, may_download: bool = False) -> Feed:
    """`may_download` allows a pass over remote data, for the lengths that packing needs."""
    dataset, common = config.dataset, (config, Tokenizer(tokenizer), global_batch_size)
    if dataset.is_streamed:
        rows = StreamRows(dataset.stream_keys().values(), dataset.cache)
        from padless.feeds.stream_order import StreamOrder  # Streaming is optional, and takes seconds to import.

        feed = (
            PackedStreamFeed(*common, rows, may_download=may_download) if dataset.packing else LazyFeed(*common, rows)
        )
        samples = feed.packs_per_shard if isinstance(feed, PackedStreamFeed) else rows.rows_per_shard
        order = StreamOrder(
            dataset,
            rows.streams,
            samples,
            batch_size=global_batch_size,
            shuffle=dataset.shuffle,
            seed=config.seed,
            is_evaluation=config.keys.evaluation,
            cache=dataset.cache,
        )
        feed.follow(order)
        return feed
    if dataset.lazy:
        index = LineIndex(locate(dataset.location), dataset.cache)
        feed = LazyFeed(*common, index)
        feed.follow(ComputedOrder(len(index), config.seed if dataset.shuffle else None))
        return feed
    return PreparedFeed(*common)
