"""Data that is tokenised ahead, so that every length is known."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from padless.config.loader import LoaderConfig
from padless.examples.encoded import Seq
from padless.examples.kinds import encoder_for
from padless.examples.tokenizer import Tokenizer
from padless.feeds.feed import Feed, Item, RankSequences, Rows
from padless.plan.dealing import deal, sequences_by_rank
from padless.plan.grouping import Groups, cut_groups, sort_by_prefix
from padless.plan.mixing import Mix, passes_for_weights
from padless.plan.order import Plan, Window
from padless.sources.locate import locate
from padless.sources.token_arrays import TokenArray
from padless.store.catalogue import Catalogue
from padless.store.prepare import Preparation
from padless.store.reader import Store
from padless.util.disk import digest
from padless.util.errors import PadlessError


class PreparedFeed(Feed):
    def __init__(self, config: LoaderConfig, tokenizer: Tokenizer, global_batch_size: int) -> None:
        super().__init__(config, tokenizer, global_batch_size)
        self.source_names = [source.keys.name for source in config.sources]
        encoders = [encoder_for(source.dataset, tokenizer) for source in config.sources]
        self.inputs = [locate(source.dataset.location) for source in config.sources]
        self._stores = [Preparation(inputs, each).open() for inputs, each in zip(self.inputs, encoders, strict=True)]
        self._catalogue = Catalogue(self._stores)
        self._passes = self._count_passes()
        dataset = config.dataset
        lengths = [store.lengths for store in self._stores]
        self._plan = Plan(
            self._groups() if dataset.group_by_prefix else Mix(lengths, self._passes, self._mix_seed),
            global_batch_size=global_batch_size,
            seed=config.seed,
            shuffle=dataset.shuffle,
            pack_tokens=dataset.max_seq_len if dataset.packing else None,
            drop_last=config.drop_last,
        )
        self.steps_per_epoch, self.packs_per_epoch = self._plan.steps_per_epoch, self._plan.packs_per_epoch
        if not config.drop_last and all(each == int(each) for each in self._passes):
            self.whole_passes = [int(each) for each in self._passes]
        self._shares_prefixes = config.shares_prefixes
        self._may_be_targets = "length" if config.collator.mlm_probability else "trained"
        self._is_padded = config.is_padded

    @property
    def _mix_seed(self) -> int:
        return self.config.seed if self.config.dataset.shuffle else 0

    def _count_passes(self) -> list[float]:
        mix = [source.keys for source in self.config.sources]
        if not mix[0].weight:
            return [keys.repeat or 1 for keys in mix]
        tokens = [store.weighed_tokens for store in self._stores]
        return passes_for_weights([keys.weight or 0 for keys in mix], tokens)

    def _groups(self) -> Groups:
        store, dataset = self._stores[0], self.config.dataset
        if isinstance(store.inputs[0], TokenArray):
            raise PadlessError("`group_by_prefix` does not apply to token arrays. Remove it.")
        lengths = store.records["length"].astype(np.int64)
        order, common = sort_by_prefix(store.tokens, store.records["offset"], lengths)
        if dataset.packing:
            return Groups(order, cut_groups(common, lengths[order], dataset.max_seq_len), lengths)
        return Groups(order, cut_groups(common, np.ones_like(order), self.global_batch_size), lengths)

    def for_rank(self, epoch: int, step: int, rank: int, world_size: int) -> RankSequences:
        numbers, packs = self._plan.step(epoch, step)
        if world_size == 1:
            return RankSequences(*self._catalogue.sequences(numbers))
        records = self._catalogue.records(numbers)[1]
        lengths = records["length"].astype(np.int64)
        by_rank = sequences_by_rank(self._deal(numbers, lengths, packs, world_size), world_size)
        peers, targets = [lengths[each].tolist() for each in by_rank], int(records[self._may_be_targets].sum())
        return RankSequences(*self._catalogue.sequences(numbers[by_rank[rank]]), peers, targets)

    def owners(self, sequences: np.ndarray, packs: np.ndarray, world_size: int) -> np.ndarray:
        return self._deal(sequences, self._catalogue.lengths(sequences), packs, world_size)

    def _deal(self, sequences: np.ndarray, lengths: np.ndarray, packs: np.ndarray, world_size: int) -> np.ndarray:
        packs_a_rank = -(-self.global_batch_size // world_size)
        whole: list[Seq] = self._catalogue.sequences(sequences)[0] if self._shares_prefixes else []
        return deal(
            lengths,
            packs,
            world_size,
            packs_a_rank=packs_a_rank if self.config.dataset.packing or self._is_padded else None,
            tokens_a_rank=packs_a_rank * self.config.dataset.max_seq_len,
            tokens=[each.tokens for each in whole] or None,
        )

    def items(self, epoch: int, step: int) -> list[Item]:
        return self._items(*self._plan.step(epoch, step))

    def _items(self, numbers: np.ndarray, packs: np.ndarray) -> list[Item]:
        sequences, sources = self._catalogue.sequences(numbers)
        places = self._catalogue.records(numbers)[1][["file", "row", "start", "offset"]].tolist()
        return [
            Item(source, self.inputs[source][file], row, start, offset, sequence, pack)
            for source, (file, row, start, offset), sequence, pack in zip(
                sources, places, sequences, packs.tolist(), strict=True
            )
        ]

    def find(self, wanted: Sequence[Rows], epoch: int) -> Iterator[tuple[int, Item]]:
        numbers = self._catalogue.numbers_of(wanted)
        for window in self.windows(epoch) if len(numbers) else ():
            places, steps = window.search(numbers)
            yield from zip(steps.tolist(), self._items(window.sequences[places], window.packs[places]), strict=True)

    def scan(self) -> Iterator[list[Item]]:
        for first in range(0, len(self._catalogue), 1024):
            numbers = np.arange(first, min(first + 1024, len(self._catalogue)))
            yield self._items(numbers, 0 * numbers)

    def known_stores(self) -> list[Store]:
        return self._stores

    def prepare(self) -> list[Store]:
        return self._stores

    def windows(self, epoch: int) -> Iterator[Window]:
        return self._plan.windows(epoch)

    def _own_fingerprint(self) -> dict[str, Any]:
        return {
            "data": digest([store.digest for store in self._stores]),
            "mix": [float(each) for each in self._passes],
            "group_by_prefix": self.config.dataset.group_by_prefix,
        }
