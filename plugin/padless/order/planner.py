"""Planning each mixture so that every source goes on from where it was, and finding the examples at its places."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from padless.data.store.lengths import LengthIndex, index_lengths
from padless.data.store.reader import Store
from padless.order.cycle import Cycle, Pass, segment_at
from padless.order.epoch_shuffle import EpochShuffle
from padless.order.grouping import GroupedPasses, PrefixGroups, group_source
from padless.order.interleaving import Interleaving
from padless.order.mixtures import Cursor, Mixture, Share, SourceRecord
from padless.order.passes import Passes
from padless.order.permutation import derive_key
from padless.util.ranges import bounds_of, find_in_runs

_EXAMPLES_IN_A_SCAN = 1 << 18
_SHARE_ERROR = 0.005


class OrderSettings(NamedTuple):
    """The keys that decide how each source is shuffled."""

    seed: int
    shuffle: bool
    pack_tokens: int | None
    group_size: int | None  # With `group_by_prefix`: in tokens with packing, and else in examples.


class _JointEnd(NamedTuple):
    """The passes of a run's joint mixture, and where the next mixture took over from it."""

    passes: tuple[float, ...]
    epoch: int
    place: int


class MixturePlanner:
    """Sources are numbered as in `sources`. One whose data is gone has None for its store.

    `recover` finds such a store where the order of the others depends on its lengths, or fails.
    """

    def __init__(
        self,
        settings: OrderSettings,
        sources: Sequence[SourceRecord],
        stores: Sequence[Store | None],
        recover: Callable[[int], Store],
    ) -> None:
        self._settings, self._sources, self._stores, self._recover = settings, sources, stores, recover
        self._source_shuffle = functools.cache(self._make_source_shuffle)
        self._joint_shuffle = functools.cache(self._make_joint_shuffle)
        self._times_seen = functools.cache(self._count_times_seen)
        self._leftovers = functools.cache(self._find_leftovers)
        self._cycle = functools.cache(self._make_cycle)

    def can_be_joint(self, shares: Sequence[Share]) -> bool:
        """Tell whether one shuffle goes pass by pass, and can later be left without the lengths of a removed source."""
        is_plain = not (self._settings.pack_tokens or self._settings.group_size)
        if all(share.passes == 1 for share in shares):
            return is_plain or len(shares) == 1
        return is_plain and not self._settings.shuffle and all(share.passes % 1 == 0 for share in shares)

    def joint(self, shares: list[Share]) -> Mixture:
        """Plan a run's first mixture as one shuffle of all its sources."""
        size = len(self._joint_shuffle(_passes(shares)))
        return Mixture(shares=shares, size=size, first_size=size, is_joint=True)

    def following(self, mixtures: Sequence[Mixture], epoch: int, place: int, wanted: Sequence[Share]) -> Mixture:
        """Plan the next mixture, with the passes of `wanted`. As large a part of its epoch is left as of the last's."""
        shares = self._with_cursors(mixtures, epoch, place, wanted)
        rates = np.array([share.passes * share.places for share in shares])
        if any(share.weight for share in shares):
            rates = _in_whole_places(rates)
        for source, (share, rate) in enumerate(zip(shares, rates.tolist(), strict=True)):
            has_whole_passes = bool(share.passes) and not share.weight and share.passes % 1 == 0
            quota = max(0, int(rate) - share.taken) if has_whole_passes else None
            shares[source] = share.model_copy(update={"rate": rate, "quota": quota})
        other_rates = [share.rate for share in shares if share.quota is None]
        other_places = max(math.ceil(round(sum(other_rates), 5)), int(any(other_rates)))
        size = other_places + sum(int(share.rate) for share in shares if share.quota is not None)
        part_left = 1 - place / mixtures[-1].size_of(epoch) if mixtures else 1
        first_size = place + sum(share.quota or 0 for share in shares) + math.ceil(part_left * other_places)
        return Mixture(shares=shares, size=size, first_size=first_size, epoch=epoch, place=place)

    def reweighted(self, mixtures: Sequence[Mixture], epoch: int, place: int, weights: Sequence[float]) -> Mixture:
        """Plan the mixture of the next entry of the key `stages`. Epochs keep their size."""
        last = mixtures[-1]
        shares = self._with_cursors(mixtures, epoch, place, last.shares)
        for source, (share, weight) in enumerate(zip(shares, weights, strict=True)):
            rate = weight * share.places / self._store(source).weighed_tokens if weight else 0
            shares[source] = share.model_copy(update={"rate": rate, "quota": None})
        return Mixture(
            shares=shares,
            size=last.size,
            first_size=last.size_of(epoch),
            epoch=epoch,
            place=place,
            stages_begun=last.stages_begun + 1,
        )

    def draw(
        self, mixtures: Sequence[Mixture], number: int, epoch: int, places: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each example at these places of one of the mixtures, return its source, its index there and its place."""
        mixture = mixtures[number]
        if mixture.is_joint:
            examples, place_indices = self._joint_shuffle(_passes(mixture.shares)).examples_at(places, epoch)
            return *find_in_runs(self._bounds(len(mixture.shares)), examples), places[place_indices]
        interleaving = Interleaving(mixture)
        source_of_place, positions = interleaving.draws(places, epoch)
        starts, ends = interleaving.spans(epoch)
        joint_end = _joint_end(mixtures, epoch, 0) if mixtures[0].is_joint else None
        parts = [np.empty((3, 0), np.int64)]
        for source in np.unique(source_of_place).tolist():
            if not self._stores[source]:
                continue
            share, is_own = mixture.shares[source], source_of_place == source
            cycle = self._cycle(source, share.cursor.is_balanced, joint_end)
            epoch_span = int(starts[source]), int(ends[source])
            examples, place_indices = cycle.draw(share, positions[is_own], epoch_span)
            parts.append(np.stack([np.full(len(examples), source), examples, places[is_own][place_indices]]))
        table = np.concatenate(parts, axis=1)
        sources, examples, example_places = table[:, np.argsort(table[2], kind="stable")]
        return sources, examples, example_places

    def _with_cursors(
        self, mixtures: Sequence[Mixture], epoch: int, place: int, wanted: Sequence[Share]
    ) -> list[Share]:
        """Give each wanted share the cursor that the last mixture has brought its source to at this place."""
        earlier = _shares_at(mixtures[-1], epoch, place) if mixtures else []
        shares = []
        for source, share in enumerate(wanted):
            before = earlier[source] if source < len(earlier) else Share()
            cursor, places, taken = before.cursor, before.places, before.taken
            if share.passes:
                places = len(self._source_shuffle(source))
                if cursor.leftovers is None:
                    joint_end = _joint_end(mixtures, epoch, place)
                    passes_begun, leftovers = self._leftovers(joint_end, source)
                    sizes = [leftover.size for leftover in leftovers]
                    cursor = Cursor(leftovers=sizes)
                    taken = passes_begun * places - sum(sizes) if joint_end.epoch == epoch else 0
                if not cursor.position:  # Without `shuffle`, rows keep their order unless a share depends on it.
                    is_balanced = self._settings.shuffle or bool(share.weight or share.passes % 1)
                    cursor = cursor.model_copy(update={"is_balanced": is_balanced})
            shares.append(share.model_copy(update={"cursor": cursor, "places": places, "taken": taken}))
        return shares

    def _make_cycle(self, source: int, is_balanced: bool, joint_end: _JointEnd | None) -> Cycle:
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

    def _bounds(self, source_count: int) -> np.ndarray:
        return bounds_of([record.examples for record in self._sources[:source_count]])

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
            ones = np.broadcast_to(1, self._sources[source].examples)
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

    def _find_leftovers(self, joint_end: _JointEnd, source: int) -> tuple[int, list[Pass]]:
        """Return how many passes over a source the joint mixture had begun when it ended, and what they lack."""
        passes, epoch, place = joint_end
        if passes == (1,):
            return (1, [Pass(self._joint_shuffle(passes), epoch, place)]) if place else (0, [])
        start, end = self._bounds(len(passes))[source : source + 2]
        times_seen = self._times_seen(joint_end)[start:end]
        passes_begun = min(int(times_seen.max()), max(1, int(passes[source])))
        leftovers = []
        for number in range(passes_begun):
            unseen = np.flatnonzero(times_seen <= number)
            if len(unseen):
                leftovers.append(Pass(self._shuffle([(source, unseen)], [1], self._seed_of(source)), 0, 0, unseen))
        return passes_begun, leftovers

    def _count_times_seen(self, joint_end: _JointEnd) -> np.ndarray:
        """Count each example's turns in the last epoch or, where a pass takes several epochs, in those of its pass."""
        passes, last_epoch, last_place = joint_end
        shuffle, bounds = self._joint_shuffle(passes), self._bounds(len(passes))
        first_epochs = np.array([last_epoch - last_epoch % math.ceil(1 / count) for count in passes])
        times_seen = np.zeros(bounds[-1], np.int32)
        stride = max(1, _EXAMPLES_IN_A_SCAN * len(shuffle) // shuffle.example_count)
        for epoch in range(first_epochs.min(), last_epoch + 1):
            end = last_place if epoch == last_epoch else len(shuffle)
            for first in range(0, end, stride):
                examples = shuffle.examples_at(np.arange(first, min(first + stride, end)), epoch)[0]
                is_in_pass = first_epochs[find_in_runs(bounds, examples)[0]] <= epoch
                np.add.at(times_seen, examples[is_in_pass], np.int32(1))
        return times_seen


def passes_made(mixture: Mixture, epoch: int, place: int) -> np.ndarray:
    """Count the passes over each source, from the beginning of a mixture to this place."""
    if mixture.is_joint:
        return np.array(_passes(mixture.shares)) * (epoch + place / mixture.size)
    drawn = Interleaving(mixture).positions(epoch, place) - [share.cursor.position for share in mixture.shares]
    return drawn / [max(share.places, 1) for share in mixture.shares]


def _passes(shares: Sequence[Share]) -> tuple[float, ...]:
    return tuple(share.passes for share in shares)


def _joint_end(mixtures: Sequence[Mixture], epoch: int, place: int) -> _JointEnd:
    """The joint mixture ends where the second begins or, if there is none yet, at the given place."""
    if len(mixtures) > 1:
        epoch, place = mixtures[1].epoch, mixtures[1].place
    return _JointEnd(_passes(mixtures[0].shares), epoch, place)


def _in_whole_places(rates: np.ndarray) -> np.ndarray:
    """In a short epoch, one place more or less moves a share. One that is a little longer may have them all right."""
    if rates[rates > 0].min() > 0.5 / _SHARE_ERROR:
        return rates
    for scale in np.linspace(1, 1.04, 41):
        counts = np.round(rates * scale)
        if counts.sum() and np.allclose(counts / counts.sum(), rates / rates.sum(), _SHARE_ERROR, 0):
            return counts
    return rates


def _shares_at(mixture: Mixture, epoch: int, place: int) -> list[Share]:
    """Return the shares of a mixture, with the cursors that it has brought them to at this place."""
    if mixture.is_joint:
        return [Share(cursor=Cursor(leftovers=None)) for _ in mixture.shares]
    interleaving, shares = Interleaving(mixture), []
    positions, spans = interleaving.positions(epoch, place).tolist(), np.transpose(interleaving.spans(epoch)).tolist()
    for share, position, (start, end) in zip(mixture.shares, positions, spans, strict=True):
        # What the source has last given decides the segment, since one that is not yet begun may be cut anew.
        segment = share.cursor.segment
        if position > start:
            segment = segment_at(share, position - 1, (start, end))
        elif position > segment[1]:
            segment = (position, position)
        cursor = share.cursor.model_copy(update={"position": position, "segment": segment})
        taken = position - start + (share.taken if epoch == mixture.epoch else 0)
        shares.append(share.model_copy(update={"cursor": cursor, "taken": taken}))
    return shares
