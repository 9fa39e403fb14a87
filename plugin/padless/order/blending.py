"""From one blend to the next, with each source going on from where it was, and from a blend's places to sequences."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from padless.batching.history import Blend, Cursor, Share, SourceRecord
from padless.data.store.lengths import LengthIndex, index_lengths
from padless.data.store.reader import Store
from padless.order.cycle import Cycle, Pass, segment_at
from padless.order.grouping import Groups, SourceGroups, group_source
from padless.order.interleaving import Interleaving
from padless.order.mixing import Mix
from padless.order.permutation import derive_key
from padless.order.shuffle import EpochOrder
from padless.util.ranges import bounds_of, find_in_runs

_SCANNED_SEQUENCES = 1 << 18
_SHARE_ERROR = 0.005


class OrderSettings(NamedTuple):
    seed: int
    shuffle: bool
    pack_tokens: int | None
    group_size: int | None  # With `group_by_prefix`: in tokens with packing, and else in sequences.


class Blender:
    """Sources are numbered as in `History.sources`. One whose data is gone has no store.

    `recover` finds such a store where the order of the others depends on its lengths, or fails.
    """

    def __init__(
        self,
        settings: OrderSettings,
        sources: Sequence[SourceRecord],
        stores: Sequence[Store | None],
        recover: Callable[[int], Store],
    ) -> None:
        self.settings, self._sources, self._stores, self._recover = settings, sources, stores, recover
        self._order_of = functools.cache(self._order_of_source)
        self._joint_order = functools.cache(self._make_joint_order)
        self._times_seen = functools.cache(self._count_times_seen)
        self._leftovers = functools.cache(self._find_leftovers)
        self._cycle = functools.cache(self._make_cycle)

    def can_be_joint(self, passes: Sequence[float]) -> bool:
        """Whether one shuffle goes pass by pass, and can later be left without the lengths of a removed source."""
        is_simple = not (self.settings.pack_tokens or self.settings.group_size)
        if all(each == 1 for each in passes):
            return is_simple or len(passes) == 1
        return is_simple and not self.settings.shuffle and all(each == int(each) for each in passes)

    def joint(self, shares: list[Share]) -> Blend:
        size = len(self._joint_order(_passes(shares)))
        return Blend(shares=shares, size=size, first_size=size, is_joint=True)

    def following(self, blends: Sequence[Blend], epoch: int, place: int, wanted: Sequence[Share]) -> Blend:
        """With the passes of `wanted`. The epoch goes on, with as large a part of the new blend's as was left."""
        shares = self._advanced(blends, epoch, place, wanted)
        rates = np.array([each.passes * each.places for each in shares])
        rates = _in_whole_places(rates) if any(each.weight for each in shares) else rates
        for source, (share, rate) in enumerate(zip(shares, rates.tolist(), strict=True)):
            is_whole = bool(share.passes) and not share.weight and share.passes == int(share.passes)
            quota = max(0, int(rate) - share.taken) if is_whole else None
            shares[source] = share.model_copy(update={"rate": rate, "quota": quota})
        others = math.ceil(round(sum(each.rate for each in shares if each.quota is None), 5))
        others = max(others, any(each.rate and each.quota is None for each in shares))
        size = others + sum(int(each.rate) for each in shares if each.quota is not None)
        left = 1 - place / blends[-1].size_of(epoch) if blends else 1
        first_size = place + sum(each.quota or 0 for each in shares) + math.ceil(left * others)
        return Blend(shares=shares, size=size, first_size=first_size, epoch=epoch, place=place)

    def reweighted(self, blends: Sequence[Blend], epoch: int, place: int, weights: Sequence[float]) -> Blend:
        """The next of the key `stages`. Epochs keep their size."""
        last = blends[-1]
        shares = self._advanced(blends, epoch, place, last.shares)
        for source, (share, weight) in enumerate(zip(shares, weights, strict=True)):
            rate = weight * share.places / self._store(source).weighed_tokens if weight else 0
            shares[source] = share.model_copy(update={"rate": rate, "quota": None})
        return Blend(
            shares=shares,
            size=last.size,
            first_size=last.size_of(epoch),
            epoch=epoch,
            place=place,
            planned=last.planned + 1,
        )

    def _advanced(self, blends: Sequence[Blend], epoch: int, place: int, wanted: Sequence[Share]) -> list[Share]:
        """Each with its cursor at this place."""
        before = _shares_at(blends[-1], epoch, place) if blends else []
        shares = []
        for source, share in enumerate(wanted):
            own = before[source] if source < len(before) else Share()
            cursor, places, taken = own.cursor, own.places, own.taken
            if share.passes:
                places = len(self._order_of(source))
                if cursor.leftovers is None:
                    end = (blends[1].epoch, blends[1].place) if blends[1:] else (epoch, place)
                    begun, leftovers = self._leftovers(_passes(blends[0].shares), *end, source)
                    cursor = Cursor(leftovers=[each.size for each in leftovers])
                    taken = begun * places - sum(each.size for each in leftovers) if end[0] == epoch else 0
                if not cursor.position:  # Without `shuffle`, rows keep their order unless a share depends on it.
                    is_balanced = self.settings.shuffle or bool(share.weight or share.passes % 1)
                    cursor = cursor.model_copy(update={"is_balanced": is_balanced})
            shares.append(share.model_copy(update={"cursor": cursor, "places": places, "taken": taken}))
        return shares

    def members(
        self, blends: Sequence[Blend], number: int, places: np.ndarray, epoch: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each sequence at these places of a blend: its source, its number there, and the index of its place."""
        blend = blends[number]
        if blend.is_joint:
            sequences, nth = self._joint_order(_passes(blend.shares)).members(places, epoch)
            return *find_in_runs(self._bounds(len(blend.shares)), sequences), nth
        interleaving = Interleaving(blend)
        (drawn, positions), (low, high) = interleaving.draws(places, epoch), interleaving.spans(epoch)
        joint_end = (_passes(blends[0].shares), blends[1].epoch, blends[1].place) if blends[0].is_joint else None
        found = [np.empty((3, 0), np.int64)]
        for source in (each for each in np.unique(drawn).tolist() if self._stores[each]):
            own, share = np.flatnonzero(drawn == source), blend.shares[source]
            cycle = self._cycle(source, share.cursor.is_balanced, joint_end)
            sequences, nth = cycle.members(share, positions[own], (int(low[source]), int(high[source])))
            found.append(np.stack([np.full(len(nth), source), sequences, own[nth]]))
        together = np.concatenate(found, axis=1)
        sources, sequences, nth = together[:, np.argsort(together[2], kind="stable")]
        return sources, sequences, nth

    def _make_cycle(
        self, source: int, is_balanced: bool, joint_end: tuple[tuple[float, ...], int, int] | None
    ) -> Cycle:
        return Cycle(
            self._order_of(source),
            lambda: self._leftovers(*joint_end, source)[1] if joint_end else [],
            self._store(source).weights_of,
            seed=self._seed_of(source) if self.settings.shuffle else None,
            is_balanced=is_balanced,
        )

    def _store(self, source: int) -> Store:
        return self._stores[source] or self._recover(source)

    def _seed_of(self, source: int) -> int:
        return int(derive_key("source", self.settings.seed, source))

    def _bounds(self, count: int) -> np.ndarray:
        return bounds_of([each.sequences for each in self._sources[:count]])

    def _order(self, parts: Sequence[tuple[int, np.ndarray | None]], passes: Sequence[float], seed: int) -> EpochOrder:
        """Of these sources, or of some of their sequences."""
        settings = self.settings
        mix_seed, counts_tokens = seed if settings.shuffle else 0, bool(settings.pack_tokens)
        items: Mix | Groups
        if settings.group_size:
            items = Groups([self._groups(*each) for each in parts], passes, mix_seed, counts_tokens=counts_tokens)
        else:
            items = Mix([self._lengths(*each) for each in parts], passes, mix_seed)
        return EpochOrder(items, seed=seed, shuffle=settings.shuffle, pack_tokens=settings.pack_tokens)

    def _lengths(self, source: int, numbers: np.ndarray | None) -> LengthIndex:
        if not (self._stores[source] or self.settings.pack_tokens):  # Only its count moves the others.
            ones = np.broadcast_to(1, self._sources[source].sequences)
            return LengthIndex(np.array([0, len(ones)]), np.broadcast_to(0, len(ones)), ones)
        store = self._store(source)
        return store.lengths if numbers is None else index_lengths(store.records["length"][numbers])

    def _groups(self, source: int, numbers: np.ndarray | None) -> SourceGroups:
        store, own = self._store(source), slice(None) if numbers is None else numbers
        capacity, counts_tokens = self.settings.group_size or 0, bool(self.settings.pack_tokens)
        return group_source(
            store.tokens, store.records[own], store.lengths.weights[own], capacity, counts_tokens=counts_tokens
        )

    def _order_of_source(self, source: int) -> EpochOrder:
        return self._order([(source, None)], [1], self._seed_of(source))

    def _make_joint_order(self, passes: tuple[float, ...]) -> EpochOrder:
        return self._order([(source, None) for source in range(len(passes))], passes, self.settings.seed)

    def _find_leftovers(self, passes: tuple[float, ...], epoch: int, place: int, source: int) -> tuple[int, list[Pass]]:
        """How many passes over a source a joint blend had begun when it ended here, and what they lack."""
        if passes == (1,):
            return (1, [Pass(self._joint_order(passes), epoch, place)]) if place else (0, [])
        start, end = self._bounds(len(passes))[source : source + 2]
        seen = self._times_seen(passes, epoch, place)[start:end]
        begun = min(int(seen.max()), max(1, int(passes[source])))
        lacking = filter(len, (np.flatnonzero(seen <= number) for number in range(begun)))
        return begun, [Pass(self._order([(source, each)], [1], self._seed_of(source)), 0, 0, each) for each in lacking]

    def _count_times_seen(self, passes: tuple[float, ...], epoch: int, place: int) -> np.ndarray:
        """For each sequence: in this epoch, or where a pass takes several, in those of the current pass."""
        order, bounds = self._joint_order(passes), self._bounds(len(passes))
        first_epochs = np.array([epoch - epoch % math.ceil(1 / each) for each in passes])
        seen, stride = np.zeros(bounds[-1], np.int32), max(1, _SCANNED_SEQUENCES * len(order) // order.sequences)
        for each in range(first_epochs.min(), epoch + 1):
            end = place if each == epoch else len(order)
            for first in range(0, end, stride):
                sequences = order.members(np.arange(first, min(first + stride, end)), each)[0]
                np.add.at(seen, sequences[first_epochs[find_in_runs(bounds, sequences)[0]] <= each], np.int32(1))
        return seen


def _in_whole_places(rates: np.ndarray) -> np.ndarray:
    """In a short epoch, one place more or less moves a share. One that is a little longer may have them all right."""
    if rates[rates > 0].min() > 0.5 / _SHARE_ERROR:
        return rates
    for scale in np.linspace(1, 1.04, 41):
        counts = np.round(rates * scale)
        if counts.sum() and np.allclose(counts / counts.sum(), rates / rates.sum(), _SHARE_ERROR, 0):
            return counts
    return rates


def _passes(shares: Sequence[Share]) -> tuple[float, ...]:
    return tuple(each.passes for each in shares)


def _shares_at(blend: Blend, epoch: int, place: int) -> list[Share]:
    """With the cursors that a blend has brought them to."""
    if blend.is_joint:
        return [Share(cursor=Cursor(leftovers=None)) for _ in blend.shares]
    interleaving, shares = Interleaving(blend), []
    positions, spans = interleaving.positions(epoch, place).tolist(), np.transpose(interleaving.spans(epoch)).tolist()
    for share, position, (low, high) in zip(blend.shares, positions, spans, strict=True):
        # What it has last given decides the segment, since one that is not yet begun may be cut anew.
        segment = share.cursor.segment
        if position > low:
            segment = segment_at(share, position - 1, (low, high))
        elif position > segment[1]:
            segment = (position, position)
        cursor = share.cursor.model_copy(update={"position": position, "segment": segment})
        taken = position - low + (share.taken if epoch == blend.epoch else 0)
        shares.append(share.model_copy(update={"cursor": cursor, "taken": taken}))
    return shares


def passes_made(blend: Blend, epoch: int, place: int) -> np.ndarray:
    """Over each source, from the beginning of a blend to this place."""
    if blend.is_joint:
        return np.array(_passes(blend.shares)) * (epoch + place / blend.size)
    drawn = Interleaving(blend).positions(epoch, place) - [each.cursor.position for each in blend.shares]
    return drawn / [max(each.places, 1) for each in blend.shares]
