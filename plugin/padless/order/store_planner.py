"""How prepared sources are shuffled in a mixture: packed, grouped by prefix, and with even shares of tokens."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from padless.data.store.lengths import LengthIndex, index_lengths
from padless.data.store.reader import Store
from padless.order.cycle import Cycle, Pass
from padless.order.epoch_shuffle import EpochShuffle
from padless.order.grouping import GroupedPasses, PrefixGroups, group_source
from padless.order.mixtures import Mixture, Share, SourceRecord
from padless.order.order import ORDER_VERSION
from padless.order.passes import Passes
from padless.order.permutation import derive_key
from padless.order.planner import SHARE_ERROR, Draws, JointEnd, MixturePlanner
from padless.util.ranges import bounds_of, find_in_runs

_EXAMPLES_IN_A_SCAN = 1 << 18


class OrderSettings(NamedTuple):
    """The keys that decide how each source is shuffled."""

    seed: int
    shuffle: bool
    pack_tokens: int | None
    group_size: int | None  # With `group_by_prefix`: in tokens with packing, and else in examples.


class StorePlanner(MixturePlanner):
    """A source whose data is gone has None for its store.

    `recover` finds such a store where the order of the others depends on its lengths, or fails.
    """

    def __init__(
        self,
        settings: OrderSettings,
        records: Sequence[SourceRecord],
        stores: Sequence[Store | None],
        recover: Callable[[int], Store],
    ) -> None:
        super().__init__(records, shuffles=settings.shuffle)
        self._settings, self._stores, self._recover = settings, stores, recover
        self._source_shuffle = functools.cache(self._make_source_shuffle)
        self._joint_shuffle = functools.cache(self._make_joint_shuffle)
        self._leftovers = functools.cache(self._find_leftovers)
        self._cycle = functools.cache(self._make_cycle)

    def can_be_joint(self, shares: Sequence[Share]) -> bool:
        """Tell whether one shuffle goes pass by pass, and can later be left without the lengths of a removed source."""
        is_plain = not (self._settings.pack_tokens or self._settings.group_size)
        if all(share.passes == 1 for share in shares):
            return is_plain or len(shares) == 1
        return is_plain and not self._settings.shuffle and all(share.passes % 1 == 0 for share in shares)

    def joint(self, shares: list[Share]) -> Mixture:
        size = len(self._joint_shuffle(tuple(share.passes for share in shares)))
        return Mixture(shares=shares, size=size, first_size=size, is_joint=True, version=ORDER_VERSION)

    def _is_open(self, source: int) -> bool:
        return bool(self._stores[source])

    def _places_of_pass(self, source: int) -> int:
        return len(self._source_shuffle(source))

    def _draw_joint(self, mixture: Mixture, epoch: int, places: np.ndarray) -> Draws:
        examples, place_indices = self._joint_shuffle(mixture.joint_passes).examples_at(places, epoch)
        return Draws(*find_in_runs(self._joint_bounds(len(mixture.shares)), examples), places[place_indices])

    def _draw_source(
        self, source: int, share: Share, positions: np.ndarray, epoch_span: tuple[int, int], joint_end: JointEnd | None
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._cycle(source, share.cursor.is_balanced, joint_end).draw(share, positions, epoch_span)

    def _leftover_sizes(self, joint_end: JointEnd, source: int) -> tuple[int, list[int]]:
        passes_begun, leftovers = self._leftovers(joint_end, source)
        return passes_begun, [leftover.size for leftover in leftovers]

    def _joint_bounds(self, source_count: int) -> np.ndarray:
        return bounds_of([record.examples for record in self._records[:source_count]])

    def _joint_items(self, passes: tuple[float, ...], epoch: int, end: int | None) -> Iterator[np.ndarray]:
        shuffle = self._joint_shuffle(passes)
        end = len(shuffle) if end is None else end
        stride = max(1, _EXAMPLES_IN_A_SCAN * len(shuffle) // shuffle.example_count)
        for first in range(0, end, stride):
            yield shuffle.examples_at(np.arange(first, min(first + stride, end)), epoch)[0]

    def _rounded(self, rates: np.ndarray) -> np.ndarray:
        """In a short epoch, one place more or less moves a share. A slightly longer one may have them all right."""
        if rates[rates > 0].min() > 0.5 / SHARE_ERROR:
            return rates
        for scale in np.linspace(1, 1.04, 41):
            counts = np.round(rates * scale)
            if counts.sum() and np.allclose(counts / counts.sum(), rates / rates.sum(), SHARE_ERROR, 0):
                return counts
        return rates

    def _make_cycle(self, source: int, is_balanced: bool, joint_end: JointEnd | None) -> Cycle:
        return Cycle(
            self._source_shuffle(source),
            lambda: self._leftovers(joint_end, source)[1] if joint_end else [],
            self._store(source).weights_of,
            seed=self._seed_of(source) if self._settings.shuffle else None,
            is_balanced=is_balanced,
        )

    def _store(self, source: int) -> Store:
        return self._stores[source] or self._recover(source)

    def _seed_of(self, source: int) -> int:
        return int(derive_key("source", self._settings.seed, source))

    def _shuffle(
        self, parts: Sequence[tuple[int, np.ndarray | None]], passes: Sequence[float], seed: int
    ) -> EpochShuffle:
        """Shuffle some parts, each of which is a source with some of its examples, or None for all."""
        settings = self._settings
        passes_seed = seed if settings.shuffle else 0
        items: Passes | GroupedPasses
        if settings.group_size:
            groups = [self._groups(source, examples) for source, examples in parts]
            items = GroupedPasses(groups, passes, passes_seed, counts_tokens=bool(settings.pack_tokens))
        else:
            items = Passes([self._lengths(source, examples) for source, examples in parts], passes, passes_seed)
        return EpochShuffle(items, seed=seed, shuffle=settings.shuffle, pack_tokens=settings.pack_tokens)

    def _lengths(self, source: int, examples: np.ndarray | None) -> LengthIndex:
        if not (self._stores[source] or self._settings.pack_tokens):  # Only its count moves the other sources.
            ones = np.broadcast_to(1, self._records[source].examples)
            return LengthIndex(np.array([0, len(ones)]), np.broadcast_to(0, len(ones)), ones)
        store = self._store(source)
        return store.lengths if examples is None else index_lengths(store.records["length"][examples])

    def _groups(self, source: int, examples: np.ndarray | None) -> PrefixGroups:
        store, chosen = self._store(source), slice(None) if examples is None else examples
        capacity, counts_tokens = self._settings.group_size or 0, bool(self._settings.pack_tokens)
        return group_source(
            store.tokens, store.records[chosen], store.lengths.weights[chosen], capacity, counts_tokens=counts_tokens
        )

    def _make_source_shuffle(self, source: int) -> EpochShuffle:
        return self._shuffle([(source, None)], [1], self._seed_of(source))

    def _make_joint_shuffle(self, passes: tuple[float, ...]) -> EpochShuffle:
        return self._shuffle([(source, None) for source in range(len(passes))], passes, self._settings.seed)

    def _find_leftovers(self, joint_end: JointEnd, source: int) -> tuple[int, list[Pass]]:
        """Return how many passes over a source the joint mixture had begun when it ended, and what they lack."""
        passes, epoch, place = joint_end
        if passes == (1,):
            return (1, [Pass(self._joint_shuffle(passes), epoch, place)]) if place else (0, [])
        passes_begun, unseen = self._unseen(joint_end, source)
        seed = self._seed_of(source)
        return passes_begun, [
            Pass(self._shuffle([(source, examples)], [1], seed), 0, 0, examples) for examples in unseen
        ]
