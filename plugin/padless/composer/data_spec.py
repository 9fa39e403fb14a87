"""The two loaders, as Composer takes them."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from composer.core import DataSpec
from composer.utils import dist
from torch.utils.data import DataLoader, Dataset

from padless.batches.collators import Collator, collator_factory, filler
from padless.batches.counters import count_samples, token_counter
from padless.batches.flat import Batch, is_flat
from padless.composer.internals import begin_training_epoch, calling_trainer, check_model_reads_flat_rows
from padless.config.dataset import FinetuningConfig, TextConfig
from padless.config.loader import LoaderConfig, parse_loader
from padless.feeds.feed import Feed
from padless.feeds.opening import open_feed
from padless.loader.batches import make_batch
from padless.loader.distributed import all_finish_together
from padless.loader.microbatches import Splitter
from padless.loader.state import Cursor, load_state, save_state
from padless.reports.warnings import ledger_warnings
from padless.util.errors import PadlessError, notice

__all__ = ["build_finetuning_loader", "build_text_loader"]


def build_finetuning_loader(tokenizer: Any, device_batch_size: int, dataset: Any, **keys: Any) -> DataSpec:
    """`padless_finetuning`. The arguments are the keys of its YAML, which docs/keys.md lists."""
    return build_loader(parse_loader(FinetuningConfig, {"dataset": dataset, **keys}), tokenizer, device_batch_size)


def build_text_loader(tokenizer: Any, device_batch_size: int, dataset: Any, **keys: Any) -> DataSpec:
    """`padless_text`. The arguments are the keys of its YAML, which docs/keys.md lists."""
    return build_loader(parse_loader(TextConfig, {"dataset": dataset, **keys}), tokenizer, device_batch_size)


class Steps(Dataset):
    """One rank's batches, by epoch and step. Composer looks for a loader's state on its data set."""

    def __init__(self, feed: Feed, collator: Collator, rank: int, world_size: int) -> None:
        self.feed, self.collator, self._rank, self._ranks = feed, collator, rank, world_size
        self.cursor = Cursor(self, is_evaluation=feed.config.keys.evaluation)

    def __len__(self) -> int:
        return self.feed.steps_per_epoch

    def __getitem__(self, place: tuple[int, int]) -> Batch:
        return make_batch(self.feed.for_rank(*place, self._rank, self._ranks), self.collator, place[0])

    @cached_property
    def _fingerprint(self) -> dict[str, Any]:
        return self.feed.fingerprint()

    def state_dict(self, num_samples: int | None = None, from_beginning: bool = True) -> dict[str, Any]:
        return save_state(self.cursor, self._fingerprint, num_samples)

    def load_state_dict(self, state: Any) -> None:
        load_state(self.cursor, self._fingerprint, state)


class Loader(DataLoader):
    dataset: Steps

    def __init__(self, steps: Steps, device_batch_size: int) -> None:
        keys = steps.feed.config.keys
        workers = {
            "prefetch_factor": keys.prefetch_factor,
            "persistent_workers": keys.persistent_workers,
            "timeout": keys.timeout,
            "multiprocessing_context": "fork",  # Workers then share the maps, and need nothing pickled.
        }
        super().__init__(
            steps,
            batch_size=None,
            sampler=steps.cursor,
            collate_fn=_as_it_is,
            num_workers=keys.num_workers,
            pin_memory=keys.pin_memory and torch.cuda.is_available(),
            generator=torch.Generator(),  # Otherwise opening an epoch would draw from the model's random stream.
            **(workers if keys.num_workers else {}),
        )
        # `auto` microbatching starts from this, which torch allows to be set only if it does the batching.
        object.__setattr__(self, "batch_size", device_batch_size)

    def __iter__(self) -> Iterator[Batch]:
        cursor = self.dataset.cursor
        if trainer := calling_trainer():
            if is_flat(filler(self.dataset.collator)):
                check_model_reads_flat_rows(trainer)
            if trainer.state.train_dataloader is self and trainer.state.dataloader_label == "train":
                begin_training_epoch(trainer, cursor, len(self))
        cursor.begin()
        is_direct = not (self.num_workers or self.pin_memory)
        return _advancing(cursor, map(self.dataset.__getitem__, cursor) if is_direct else super().__iter__())


def _advancing(cursor: Cursor, batches: Iterator[Batch]) -> Iterator[Batch]:
    for batch in batches:
        cursor.advance()
        yield batch


def _as_it_is(batch: Batch) -> Batch:
    return batch


def build_loader(config: LoaderConfig, tokenizer: Any, device_batch_size: int) -> DataSpec:
    if tokenizer is None:
        raise PadlessError("padless needs a tokenizer. Add the top-level `tokenizer` key.")
    if not isinstance(device_batch_size, int) or device_batch_size < 1:
        raise PadlessError(f"The batch size of a device must be a whole number from 1, not {device_batch_size!r}.")
    replication = config.dataset.replication
    world_size, left_over = divmod(dist.get_world_size(), replication)
    if left_over:
        raise PadlessError(f"`replication: {replication}` must divide the number of ranks, {dist.get_world_size()}.")
    collator = collator_factory(config.keys.collator)(config.collator, tokenizer)
    count_tokens = token_counter(config.keys.token_counter)
    with all_finish_together():
        feed = open_feed(config, tokenizer, device_batch_size * world_size)
    feed.start()
    if not (config.dataset.lazy or config.dataset.is_streamed):
        for warning in ledger_warnings(feed):
            notice(warning)
    splitter = Splitter(collator, config.dataset.max_seq_len, shares_prefixes=config.shares_prefixes)

    loader = Loader(Steps(feed, collator, dist.get_global_rank() // replication, world_size), device_batch_size)
    return DataSpec(
        loader, split_batch=splitter, get_num_samples_in_batch=count_samples, get_num_tokens_in_batch=count_tokens
    )
