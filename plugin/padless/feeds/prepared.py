"""Data that is tokenised ahead, so that every length is known."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from padless.batching.metadata import StepCounts
from padless.batching.prefixes import Forest, find_prefixes_in
from padless.batching.ranks import assign_ranks, sequences_by_rank
from padless.batching.splitting import Load, load_of, loads_by_rank
from padless.batching.timeline import Position
from padless.batching.windows import Window
from padless.config.loader import LoaderConfig
from padless.data.examples.kinds import encoder_for
from padless.data.examples.tokenizer import Tokenizer
from padless.data.sources.locate import locate
from padless.data.sources.rows import Input
from padless.data.sources.token_arrays import TokenArray
from padless.data.store.catalogue import Catalogue
from padless.data.store.prepare import Preparation
from padless.data.store.reader import Store
from padless.feeds.feed import Changes, Feed, Item, RankSequences, Rows
from padless.feeds.mix_course import MixCourse
from padless.feeds.unread_keys import notice_unread_keys
from padless.util.disk import digest
from padless.util.errors import PadlessError

_MOST_PEERS_WITH_TREES = 16  # For more, working out every rank's microbatches takes longer than asking.
_CHAT_RULES = "rules for chats"


class PreparedFeed(Feed):
    course: MixCourse

    def __init__(self, config: LoaderConfig, tokenizer: Tokenizer, global_batch_size: int) -> None:
        super().__init__(config, tokenizer, global_batch_size)
        encoders = [encoder_for(source.dataset, tokenizer) for source in config.sources]
        inputs = [locate(source.dataset.location) for source in config.sources]
        notice_unread_keys([(source.dataset, own) for source, own in zip(config.sources, inputs, strict=True)])
        if config.dataset.group_by_prefix and any(isinstance(own[0], TokenArray) for own in inputs):
            raise PadlessError("`group_by_prefix` does not apply to token arrays. Remove it.")
        self._stores = [Preparation(own, each).open() for own, each in zip(inputs, encoders, strict=True)]
        self.course = MixCourse(config, tokenizer, global_batch_size, self._stores)
        self._shares_prefixes = config.shares_prefixes
        self._may_be_targets = "length" if config.collator.mlm_probability else "trained"
        self._has_trees = any(store.counts["forks"] for store in self._stores)
        self._is_padded = config.is_padded

    @property
    def source_names(self) -> list[str]:
        return self.course.names

    @property
    def inputs(self) -> list[Sequence[Input]]:
        return [store.inputs for store in self.course.stores]

    def catalogue(self) -> Catalogue:
        return self.course.catalogue

    def _whole_passes(self) -> list[int] | None:
        blend, passes = self.course.whole.blends[0], [each.passes for each in self.course.shares]
        is_whole = all(each.quota is not None for each in blend.shares) or blend.is_joint
        return list(map(int, passes)) if is_whole and all(each == int(each) for each in passes) else None

    def _lengths_of_step(self, position: Position) -> list[int]:
        return self.catalogue().lengths(self.course.plan.left_out(position)).tolist()

    def _for_rank(self, epoch: int, step: int, rank: int, world_size: int) -> RankSequences:
        numbers, packs = self.course.plan.step(epoch, step)
        if world_size == 1:
            return self._rank_sequences(numbers)
        if not len(numbers):
            return RankSequences([], [], [Load([], [])] * world_size, StepCounts())
        records = self.catalogue().records(numbers)[1]
        owners, forest = self._deal(numbers, packs, world_size, Position(epoch, step))
        lengths, targets = (records[name].astype(np.int64) for name in ("length", self._may_be_targets))
        if self.can_ask_peers and world_size > _MOST_PEERS_WITH_TREES and (self._has_trees or forest is not None):
            peers = None
        elif self._has_trees:
            peers = [self.load_of(numbers[own]) for own in sequences_by_rank(owners, world_size)]
        else:
            peers = loads_by_rank(lengths, targets, forest, owners, world_size)
        sequences = (
            sum(len(each.sequences()) for each in self.catalogue().read(numbers)[0])
            if self._has_trees
            else len(numbers)
        )
        counts = StepCounts(int(targets.sum()), sequences, len(numbers))
        return self._rank_sequences(numbers[owners == rank])._replace(peers=peers, step=counts)

    def _rank_sequences(self, numbers: np.ndarray) -> RankSequences:
        sequences, sources, records = self.catalogue().read(numbers)
        return RankSequences(sequences, sources, origins=records)

    def load_of(self, numbers: np.ndarray) -> Load:
        paths = [path for each in self.catalogue().read(numbers)[0] for path in each.sequences()]
        tokens, targets = [each.tokens for each in paths], [int(each.trained().sum()) for each in paths]
        sizes = [len(each.forks) + 1 for each in self.catalogue().read(numbers)[0]]
        whole = self.config.dataset.keeps_groups_whole
        return load_of(tokens, targets, sizes if whole else None, finds_prefixes=self._shares_prefixes)

    def owners(self, sequences: np.ndarray, packs: np.ndarray, world_size: int, position: Position) -> np.ndarray:
        return self._deal(sequences, packs, world_size, position)[0]

    def _deal(
        self, numbers: np.ndarray, packs: np.ndarray, world_size: int, position: Position
    ) -> tuple[np.ndarray, Forest | None]:
        packs_a_rank = -(-self.timeline.stage_at(position).batch_size // world_size)
        lengths, forest = self.catalogue().lengths(numbers), None
        if self._shares_prefixes and world_size > 1:
            # A tree stands here as its tokens in depth-first order, which begin as its first sequence does.
            found = find_prefixes_in(*self.catalogue().tokens(numbers), lengths)
            forest = found if found.common.any() else None
        owners = assign_ranks(
            lengths,
            packs,
            world_size,
            packs_a_rank=packs_a_rank if self.config.dataset.packing or self._is_padded else None,
            tokens_a_rank=packs_a_rank * self.config.dataset.max_seq_len,
            forest=forest,
        )
        return owners, forest

    def items(self, epoch: int, step: int) -> list[Item]:
        return self._items(*self.course.plan.step(epoch, step))

    def _items(self, numbers: np.ndarray, packs: np.ndarray) -> list[Item]:
        sequences, sources, records = self.catalogue().read(numbers)
        places, inputs = records[["file", "row", "start", "offset"]].tolist(), self.inputs
        return [
            Item(source, inputs[source][file], row, start, offset, sequence, pack)
            for source, (file, row, start, offset), sequence, pack in zip(
                sources, places, sequences, packs.tolist(), strict=True
            )
        ]

    def find(self, wanted: Sequence[Rows], epoch: int) -> Iterator[tuple[int, Item]]:
        numbers = self.catalogue().numbers_of(wanted)
        for window in self.windows(epoch) if len(numbers) else ():
            places, steps = window.search(numbers)
            yield from zip(steps.tolist(), self._items(window.sequences[places], window.packs[places]), strict=True)

    def scan(self) -> Iterator[list[Item]]:
        for first in range(0, len(self.catalogue()), 1024):
            numbers = np.arange(first, min(first + 1024, len(self.catalogue())))
            yield self._items(numbers, 0 * numbers)

    def known_stores(self) -> list[Store]:
        return self._stores

    def prepare(self) -> list[Store]:
        return self._stores

    def windows(self, epoch: int) -> Iterator[Window]:
        return self.course.plan.windows(epoch)

    def _own_fingerprint(self) -> dict[str, Any]:
        return {
            "data": digest([store.digest for store in self._stores]),
            "mix": [float(each.passes) for each in self.course.shares],
            "group_by_prefix": self.config.dataset.group_by_prefix,
            **({_CHAT_RULES: 2} if any(store.counts["chats"] for store in self._stores) else {}),
        }

    def _own_changes(self, saved: Mapping[str, Any]) -> Changes:
        if others := self._setting_changes(saved, "data", "mix", _CHAT_RULES):
            return Changes([], others)
        changes = self.course.changes(self.course.read_history(saved))
        if (
            changes
            and saved["data"] != self._fingerprint["data"]
            and _CHAT_RULES in self._fingerprint.keys() - saved.keys()
        ):
            changes.append(
                "If your files are the same, the cause is a correction: the padless that wrote this misread some of "
                "these chats, such as their reasoning, stop tokens or flags, and that reading cannot be restored."
            )
        return Changes(changes, [])
