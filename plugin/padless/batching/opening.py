"""Choosing the dataset and the order that a loader's keys ask for."""

from typing import TYPE_CHECKING

from padless.batching.schedule import Schedule
from padless.config.loader import LoaderConfig
from padless.data.concat import ConcatDataset
from padless.data.dataset import Dataset
from padless.data.examples.kinds import encoder_for
from padless.data.examples.tokenizer import Tokenizer, reused_tokenizer
from padless.data.lazy import LazyDataset
from padless.data.prepared import PreparedDataset
from padless.data.separators import check_separators
from padless.data.sources.line_index import LineIndex
from padless.data.sources.locate import locate
from padless.data.sources.streams import StreamRows
from padless.data.sources.token_arrays import TokenArray
from padless.data.store.in_memory import store_in_memory
from padless.data.store.prepare import Preparation
from padless.data.streamed import Streams
from padless.data.unread_keys import warn_of_unread_keys
from padless.order.mixed import MixedOrder
from padless.order.order import Order
from padless.order.shuffle import ShuffledOrder
from padless.order.store_pool import StorePool
from padless.util.errors import PadlessError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def open_schedule(
    config: LoaderConfig,
    tokenizer: "PreTrainedTokenizerBase",
    batch_size: int,
    *,
    may_download: bool = False,
    reopened: Schedule | None = None,
) -> Schedule:
    """Open a loader's data, tokenising it if that is done ahead, and return the schedule of a new run.

    Args:
        config: The loader's keys.
        tokenizer: That of the model.
        batch_size: The places of a step, over all ranks.
        may_download: Allows a pass over remote streams, for the lengths that packing needs.
        reopened: An earlier schedule of the same loader, whose cache of shards is kept.
    """
    # An online loop opens rows in memory for every batch of rollouts.
    wrapped = Tokenizer(tokenizer) if config.dataset.rows is None else reused_tokenizer(tokenizer)
    if config.dataset.is_streamed:
        keys, earlier = config.dataset, reopened and reopened.present_dataset
        rows = earlier.rows if isinstance(earlier, Streams) else StreamRows(keys.stream_keys().values(), keys.cache)
        dataset, order = _open_streams(config, wrapped, rows, batch_size, may_download=may_download)
    else:
        dataset = ConcatDataset([source.keys.name for source in config.sources], _open_datasets(config, wrapped))
        order = _order_for(dataset, config, wrapped, batch_size)
    _check_follows_keys(order, config)
    return Schedule(config, wrapped, dataset, order, batch_size)


def _check_follows_keys(order: Order, config: LoaderConfig) -> None:
    is_set = {
        "packing": config.dataset.packing,
        "group_by_prefix": config.dataset.group_by_prefix,
        "weight": any(source.keys.weight for source in config.sources),
        "repeat": any(source.keys.repeat for source in config.sources),
        "stages": bool(config.stages),
    }
    for key in is_set:
        if is_set[key] and key not in order.keys_followed:
            raise PadlessError(f"The {order.name} order of this data cannot follow `{key}`. Remove that key.")


def _open_datasets(config: LoaderConfig, tokenizer: Tokenizer) -> list[Dataset]:
    if config.dataset.examples is not None:
        if not isinstance(config.dataset.examples, Dataset):
            raise PadlessError("`examples` takes an object of padless's `Dataset`. Give rows in memory as `rows`.")
        return [config.dataset.examples]
    encoders = [encoder_for(source.dataset, tokenizer) for source in config.sources]
    inputs = [locate(source.dataset.location) for source in config.sources]
    warn_of_unread_keys([(source.dataset, files) for source, files in zip(config.sources, inputs, strict=True)])
    for source, files in zip(config.sources, inputs, strict=True):
        check_separators(source.dataset, tokenizer, files)
    if config.dataset.lazy:
        return [LazyDataset(LineIndex(inputs[0], config.dataset.cache), encoders[0])]
    if config.dataset.group_by_prefix and any(isinstance(files[0], TokenArray) for files in inputs):
        raise PadlessError("`group_by_prefix` does not apply to token arrays. Remove it.")
    stores = [
        Preparation(files, encoder).open() if encoder.config.rows is None else store_in_memory(files, encoder)
        for files, encoder in zip(inputs, encoders, strict=True)
    ]
    return [PreparedDataset(store, keeps_groups_whole=config.dataset.keeps_groups_whole) for store in stores]


def _order_for(dataset: ConcatDataset, config: LoaderConfig, tokenizer: Tokenizer, batch_size: int) -> Order:
    if dataset.is_tokenised:
        return MixedOrder.first(StorePool(config, tokenizer, dataset), batch_size)
    return ShuffledOrder(len(dataset), config.seed if config.dataset.shuffle else None)


def _open_streams(
    config: LoaderConfig, tokenizer: Tokenizer, rows: StreamRows, batch_size: int, *, may_download: bool
) -> tuple[ConcatDataset, Order]:
    keys = config.dataset
    # Streaming is optional, and slow to import.
    from padless.order.stream_pool import StreamPool, packs_of
    from padless.order.streams import PackedStreamOrder, StreamOrder

    warn_of_unread_keys([(keys, rows.inputs)])
    check_separators(keys, tokenizer, rows.inputs)
    encoder = encoder_for(keys, tokenizer)
    dataset = Streams(list(keys.stream_keys()), keys, rows, encoder, may_download=may_download)
    if not (config.keys.evaluation or keys.keeps_mix_fixed):
        return dataset, MixedOrder.first(StreamPool(config, encoder, dataset), batch_size)
    if keys.packing:
        return dataset, PackedStreamOrder(config, packs_of(dataset, keys), batch_size)
    return dataset, StreamOrder(config, rows.rows_per_shard, batch_size)
