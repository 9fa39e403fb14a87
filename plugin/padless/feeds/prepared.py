"""Data that is tokenised ahead, so that every length is known."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from padless.config.loader import LoaderConfig
from padless.examples.kinds import encoder_for
from padless.examples.tokenizer import Tokenizer
from padless.feeds.feed import CHAT_RULES, Feed, Item, RankSequences, Rows
from padless.plan.dealing import deal, sequences_by_rank
from padless.plan.grouping import Groups, group_source
from padless.plan.mixing import Mix, passes_for_weights
from padless.plan.order import Plan, Window
from padless.plan.prefixes import Forest, find_prefixes
from padless.plan.splitting import Load, load_of, loads_by_rank
from padless.sources.locate import locate
from padless.sources.token_arrays import TokenArray
from padless.store.catalogue import Catalogue
from padless.store.prepare import Preparation
from padless.store.reader import Store
from padless.util.disk import digest
from padless.util.errors import PadlessError

_MOST_PEERS_WITH_TREES = 16  # For more, unfolding every rank's trees takes longer than asking.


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
        self._has_trees = any(store.ledger["forks"] for store in self._stores)
        self._is_padded = config.is_padded

    @property
    def _mix_seed(self) -> int:
        return self.config.seed if self.config.dataset.shuffle else 0

    def _count_passes(self) -> list[float]:
        mix = [source.keys for source in self.config.sources]
        if not mix[0].weight:
            return [keys.repeat or 1 for keys in mix]
        tokens = [store.weighed_tokens for store in self._stores]
        passes = passes_for_weights([keys.weight or 0 for keys in mix], tokens)
        for keys, count, store in zip(mix, passes, self._stores, strict=True):
            if count * len(store) < 0.5:
                raise PadlessError(
                    f"The `weight` of the source `{keys.name}` is too small to draw a row in an epoch. Raise it, or "
                    "remove the source."
                )
        return passes

    def _groups(self) -> Groups:
        if any(isinstance(store.inputs[0], TokenArray) for store in self._stores):
            raise PadlessError("`group_by_prefix` does not apply to token arrays. Remove it.")
        dataset = self.config.dataset
        capacity = dataset.max_seq_len if dataset.packing else self.global_batch_size
        sources = [
            group_source(store.tokens, store.records, store.lengths.weights, capacity, counts_tokens=dataset.packing)
            for store in self._stores
        ]
        return Groups(sources, self._passes, self._mix_seed, counts_tokens=dataset.packing)

    def for_rank(self, epoch: int, step: int, rank: int, world_size: int) -> RankSequences:
        numbers, packs = self._plan.step(epoch, step)
        if world_size == 1:
            return RankSequences(*self._catalogue.sequences(numbers))
        if not len(numbers):
            return RankSequences([], [], [Load([], [])] * world_size, 0)
        records = self._catalogue.records(numbers)[1]
        owners, forest = self._deal(numbers, packs, world_size)
        lengths, targets = (records[name].astype(np.int64) for name in ("length", self._may_be_targets))
        peers = None
        if not self._has_trees:
            peers = loads_by_rank(lengths, targets, forest, owners, world_size)
        elif world_size <= _MOST_PEERS_WITH_TREES:
            peers = [self.load_of(numbers[own]) for own in sequences_by_rank(owners, world_size)]
        loss_terms = len(numbers) if self.config.has_pairs else int(targets.sum())
        return RankSequences(*self._catalogue.sequences(numbers[owners == rank]), peers, loss_terms)

    def load_of(self, numbers: np.ndarray) -> Load:
        paths = [path for each in self._catalogue.sequences(numbers)[0] for path in each.paths()]
        tokens, targets = [each.tokens for each in paths], [int(each.trained().sum()) for each in paths]
        return load_of(tokens, targets, shares=self._shares_prefixes, has_pairs=self.config.has_pairs)

    def owners(self, sequences: np.ndarray, packs: np.ndarray, world_size: int) -> np.ndarray:
        return self._deal(sequences, packs, world_size)[0]

    def _deal(self, numbers: np.ndarray, packs: np.ndarray, world_size: int) -> tuple[np.ndarray, Forest | None]:
        packs_a_rank = -(-self.global_batch_size // world_size)
        # A tree stands here as its tokens in depth-first order, which begin as its first sequence does.
        forest = find_prefixes(self._catalogue.tokens(numbers)) if self._shares_prefixes and world_size > 1 else None
        if forest is not None and not forest.common.any():
            forest = None
        owners = deal(
            self._catalogue.lengths(numbers),
            packs,
            world_size,
            packs_a_rank=packs_a_rank if self.config.dataset.packing or self._is_padded else None,
            tokens_a_rank=packs_a_rank * self.config.dataset.max_seq_len,
            forest=forest,
        )
        return owners, forest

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
            **({CHAT_RULES: 2} if any(store.ledger["chats"] for store in self._stores) else {}),
        }
