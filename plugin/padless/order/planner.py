"""Planning each mixture so that every source goes on from where it was, and finding what stands at its places."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from padless.order.cycle import segment_at
from padless.order.interleaving import Interleaving
from padless.order.mixtures import Cursor, Mixture, Share, SourceRecord
from padless.order.order import ORDER_VERSION
from padless.util.ranges import find_in_runs

SHARE_ERROR = 0.005  # Rounding to whole places may move a source's share by this part of itself.


class JointEnd(NamedTuple):
    """The passes of a run's joint mixture, and where the next mixture took over from it."""

    passes: tuple[float, ...]
    epoch: int
    place: int


class Draws(NamedTuple):
    """What stands at some places: for each index, its source, its number in that source, and its place."""

    sources: np.ndarray
    indices: np.ndarray
    places: np.ndarray


class MixturePlanner(ABC):
    """Plans the mixtures of a run's sources, which are numbered as in `records`.

    A subclass says how its kind of source is shuffled: jointly with the others, and by itself pass after pass.
    """

    def __init__(self, records: Sequence[SourceRecord], *, shuffles: bool) -> None:
        self._records, self._shuffles = records, shuffles
        self._times_seen = functools.lru_cache(1)(self._count_times_seen)

    @abstractmethod
    def can_be_joint(self, shares: Sequence[Share]) -> bool:
        """Tell whether a run without stages begins with one shuffle of all its sources."""

    @abstractmethod
    def joint(self, shares: list[Share]) -> Mixture:
        """Plan a run's first mixture as one shuffle of all its sources."""

    def following(self, mixtures: Sequence[Mixture], epoch: int, place: int, wanted: Sequence[Share]) -> Mixture:
        """Plan the next mixture, with the passes of `wanted`. As large a part of its epoch is left as of the last's."""
        version = mixtures[-1].version if mixtures else ORDER_VERSION
        shares = self._with_cursors(mixtures, epoch, place, wanted, [share.passes for share in wanted])
        rates = np.array([share.passes * share.places for share in shares])
        has_weights = any(share.weight for share in shares)
        if has_weights:
            rates = self._rounded(rates)
        for source, (share, rate) in enumerate(zip(shares, rates.tolist(), strict=True)):
            has_whole_passes = bool(share.passes) and not share.weight and share.passes % 1 == 0
            quota = max(0, int(rate) - share.taken) if has_whole_passes else None
            shares[source] = share.model_copy(update={"rate": rate, "quota": quota})
        other_rate = sum(share.rate for share in shares if share.quota is None)
        other_places = max(math.ceil(round(other_rate, 5)), int(other_rate > 0))
        size = other_places + sum(int(share.rate) for share in shares if share.quota is not None)
        part_left = 1 - place / mixtures[-1].size_of(epoch) if mixtures else 1
        first_size = place + sum(share.quota or 0 for share in shares) + math.ceil(part_left * other_places)
        # Every epoch has as many places. Where rounding up would give a `repeat` too many, some epochs leave one empty.
        is_too_many = version > 2 and not has_weights and other_places > (1 + SHARE_ERROR) * other_rate
        return Mixture(
            shares=shares,
            size=size,
            first_size=first_size,
            epoch=epoch,
            place=place,
            empty_rate=other_places - other_rate if is_too_many else 0,
            version=version,
        )

    def reweighted(self, mixtures: Sequence[Mixture], epoch: int, place: int, weights: Sequence[float]) -> Mixture:
        """Plan the mixture of the next entry of the key `stages`. Epochs keep their size."""
        last = mixtures[-1]
        needs = [share.passes or weight for share, weight in zip(last.shares, weights, strict=True)]
        shares = self._with_cursors(mixtures, epoch, place, last.shares, needs)
        for source, (share, weight) in enumerate(zip(shares, weights, strict=True)):
            rate = weight * share.places / self._records[source].weighed_tokens if weight else 0
            shares[source] = share.model_copy(update={"rate": rate, "quota": None})
        return Mixture(
            shares=shares,
            size=last.size,
            first_size=last.size_of(epoch),
            epoch=epoch,
            place=place,
            stages_begun=last.stages_begun + 1,
            version=last.version,
        )

    def draw(self, mixtures: Sequence[Mixture], number: int, epoch: int, places: np.ndarray) -> Draws:
        """Return what stands at these places of one of the mixtures. A source whose data is not open gives nothing."""
        mixture = mixtures[number]
        if mixture.is_joint:
            return self._draw_joint(mixture, epoch, places)
        interleaving = Interleaving(mixture)
        if mixture.empty_rate:
            places = places[places < interleaving.filled_places(epoch)]
        source_of_place, positions = interleaving.draws(places, epoch)
        starts, ends = interleaving.spans(epoch)
        joint_end = _joint_end(mixtures, epoch, 0) if mixtures[0].is_joint else None
        parts = [np.empty((3, 0), np.int64)]
        for source in np.unique(source_of_place).tolist():
            if not self._is_open(source):
                continue
            share, is_own = mixture.shares[source], source_of_place == source
            epoch_span = int(starts[source]), int(ends[source])
            indices, position_indices = self._draw_source(source, share, positions[is_own], epoch_span, joint_end)
            parts.append(np.stack([np.full(len(indices), source), indices, places[is_own][position_indices]]))
        table = np.concatenate(parts, axis=1)
        return Draws(*table[:, np.argsort(table[2], kind="stable")])

    def neighbourhoods(self, mixture: Mixture, epoch: int, places: np.ndarray) -> np.ndarray:
        """Return `Order.neighbourhoods` for some places of a mixture."""
        return np.zeros_like(places)

    @abstractmethod
    def _is_open(self, source: int) -> bool:
        """Tell whether a source's data can be read."""

    @abstractmethod
    def _places_of_pass(self, source: int) -> int:
        """Count the places of one pass over a source."""

    @abstractmethod
    def _draw_joint(self, mixture: Mixture, epoch: int, places: np.ndarray) -> Draws:
        """Return what stands at these places of a joint mixture."""

    @abstractmethod
    def _draw_source(
        self, source: int, share: Share, positions: np.ndarray, epoch_span: tuple[int, int], joint_end: JointEnd | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a source's indices at these ascending positions, and for each the index of its position."""

    @abstractmethod
    def _leftover_sizes(self, joint_end: JointEnd, source: int) -> tuple[int, list[int]]:
        """Return how many passes over a source the joint mixture had begun, and the places that each lacks."""

    @abstractmethod
    def _joint_bounds(self, source_count: int) -> np.ndarray:
        """Return where each source begins among the items that the joint mixture shuffles."""

    @abstractmethod
    def _joint_items(self, passes: tuple[float, ...], epoch: int, end: int | None) -> Iterator[np.ndarray]:
        """Yield the items of an epoch of the joint mixture, up to the place `end` if there is one, some at a time."""

    def _rounded(self, rates: np.ndarray) -> np.ndarray:
        """Return the places that sources with weights get in an epoch."""
        return rates

    def _unseen(self, joint_end: JointEnd, source: int) -> tuple[int, list[np.ndarray]]:
        """Return how many passes over a source the joint mixture had begun, and the items that each lacks."""
        start, end = self._joint_bounds(len(joint_end.passes))[source : source + 2]
        times_seen = self._times_seen(joint_end)[start:end]
        passes_begun = min(int(times_seen.max()), max(1, int(joint_end.passes[source])))
        unseen = [np.flatnonzero(times_seen <= number) for number in range(passes_begun)]
        return passes_begun, [items for items in unseen if len(items)]

    def _count_times_seen(self, joint_end: JointEnd) -> np.ndarray:
        """Count each item's turns in the last epoch or, where a pass takes several epochs, in those of its pass."""
        passes, last_epoch, last_place = joint_end
        bounds = self._joint_bounds(len(passes))
        first_epochs = np.array([last_epoch - last_epoch % math.ceil(1 / (count or 1)) for count in passes])
        times_seen = np.zeros(bounds[-1], np.int32)
        for epoch in range(first_epochs.min(), last_epoch + 1):
            for items in self._joint_items(passes, epoch, last_place if epoch == last_epoch else None):
                is_in_pass = first_epochs[find_in_runs(bounds, items)[0]] <= epoch
                np.add.at(times_seen, items[is_in_pass], np.int32(1))
        return times_seen

    def _with_cursors(
        self, mixtures: Sequence[Mixture], epoch: int, place: int, wanted: Sequence[Share], needs: Sequence[float]
    ) -> list[Share]:
        """Give each wanted share the cursor that its source has reached here. One whose need is 0 is not looked at."""
        earlier = _shares_at(mixtures[-1], epoch, place) if mixtures else []
        shares = []
        for source, (share, need) in enumerate(zip(wanted, needs, strict=True)):
            before = earlier[source] if source < len(earlier) else Share()
            cursor, places, taken = before.cursor, before.places, before.taken
            if need:
                places = self._places_of_pass(source)
                if cursor.leftovers is None:
                    joint_end = _joint_end(mixtures, epoch, place)
                    passes_begun, sizes = self._leftover_sizes(joint_end, source)
                    cursor = Cursor(leftovers=sizes)
                    taken = passes_begun * places - sum(sizes) if joint_end.epoch == epoch else 0
                if not cursor.position:  # Without `shuffle`, rows keep their order unless a share depends on it.
                    is_balanced = self._shuffles or bool(share.weight or share.passes % 1)
                    cursor = cursor.model_copy(update={"is_balanced": is_balanced})
            shares.append(share.model_copy(update={"cursor": cursor, "places": places, "taken": taken}))
        return shares


def passes_made(mixture: Mixture, epoch: int, place: int) -> np.ndarray:
    """Count the passes over each source, from the beginning of a mixture to this place."""
    if mixture.is_joint:
        return np.array(mixture.joint_passes) * (epoch + place / mixture.size)
    drawn = Interleaving(mixture).positions(epoch, place) - [share.cursor.position for share in mixture.shares]
    return drawn / [max(share.places, 1) for share in mixture.shares]


def _joint_end(mixtures: Sequence[Mixture], epoch: int, place: int) -> JointEnd:
    """The joint mixture ends where the second begins or, if there is none yet, at the given place."""
    if len(mixtures) > 1:
        epoch, place = mixtures[1].epoch, mixtures[1].place
    return JointEnd(mixtures[0].joint_passes, epoch, place)


def _shares_at(mixture: Mixture, epoch: int, place: int) -> list[Share]:
    """Return the shares of a mixture, with the cursors that it has brought them to at this place."""
    if mixture.is_joint:
        return [Share(cursor=Cursor(leftovers=None)) for _ in mixture.shares]
    interleaving, shares = Interleaving(mixture), []
    positions, spans = interleaving.positions(epoch, place), np.transpose(interleaving.spans(epoch)).tolist()
    owed = np.round(interleaving.owed(positions), 9) if mixture.version > 2 else np.zeros(len(positions))
    for share, position, (start, end), short in zip(
        mixture.shares, positions.tolist(), spans, owed.tolist(), strict=True
    ):
        # What the source has last given decides the segment, since one that is not yet begun may be cut anew.
        segment = share.cursor.segment
        if position > start:
            segment = segment_at(share, position - 1, (start, end))
        elif position > segment[1]:
            segment = (position, position)
        cursor = share.cursor.model_copy(update={"position": position, "segment": segment, "owed": short})
        taken = position - start + (share.taken if epoch == mixture.epoch else 0)
        shares.append(share.model_copy(update={"cursor": cursor, "taken": taken}))
    return shares
