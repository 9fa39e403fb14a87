"""An epoch as one shuffle of all its sequences, or of their packs or groups."""

import numpy as np

from padless.order.grouping import Groups
from padless.order.mixing import Mix
from padless.order.packing import Packing
from padless.order.permutation import derive_key, permute
from padless.util.ranges import bounds_of, find_in_runs

# Checkpoints name the order that they were trained in. To change which sequences a step holds, add a version and keep
# these, so that they resume as they would have gone on. Version 1 has `EpochOrder` alone; 2 adds `Cycle` and
# `Interleaving`.
ORDER_VERSION = 2


def shuffled(places: np.ndarray, size: int, seed: int, epoch: int) -> np.ndarray:
    """What stands at these places in an epoch's shuffle of `range(size)`."""
    return permute(places, size, derive_key("order", seed, epoch))


class EpochOrder:
    """A place holds a pack, or without packing a sequence."""

    def __init__(self, items: Mix | Groups, *, seed: int, shuffle: bool, pack_tokens: int | None = None) -> None:
        self._items, self._seed, self._shuffle = items, seed, shuffle
        self._packing = Packing(items.histogram, pack_tokens) if pack_tokens else None
        self.sequences = int(items.sizes.sum()) if isinstance(items, Groups) else len(items)
        self.has_runs = isinstance(items, Groups) and not pack_tokens  # Of places that belong together.
        self._group_order: tuple[int, np.ndarray, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self._packing) if self._packing else self.sequences

    def members(self, places: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The sequences at these places, and for each the index of its own in `places`."""
        if self._packing:
            return self._packed(self._packing, places, epoch)
        if isinstance(self._items, Groups):
            groups, bounds = self._groups_in_order(self._items, epoch)
            runs, offsets = find_in_runs(bounds, places)
            return self._items.members_at(groups[runs], offsets, epoch)
        return self._items.sequences(self._in_order(places, epoch), epoch), np.arange(len(places))

    def runs(self, places: np.ndarray, epoch: int) -> np.ndarray:
        """For each place, a number that it has in common with the others of its group."""
        if isinstance(self._items, Groups) and self.has_runs:
            return find_in_runs(self._groups_in_order(self._items, epoch)[1], places)[0]
        return places

    def _in_order(self, places: np.ndarray, epoch: int) -> np.ndarray:
        return shuffled(places, len(self._items), self._seed, epoch) if self._shuffle else places

    def _packed(self, packing: Packing, places: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        # Packs are made longest first, which is no order to train in: without `shuffle` they get one fixed shuffle.
        seed, turn = (self._seed, epoch) if self._shuffle else (0, 0)
        pack, length_indices = packing.members(
            shuffled(places, len(packing), seed, turn), derive_key("fill", seed, turn)
        )
        items = self._items.by_length(length_indices)
        if isinstance(self._items, Groups):
            sequences, item = self._items.members(items, epoch)
            return sequences, pack[item]
        return self._items.sequences(items, epoch), pack

    def _groups_in_order(self, items: Groups, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """And the bounds of their places."""
        if self._group_order is None or self._group_order[0] != epoch:
            groups = self._in_order(np.arange(len(items)), epoch)
            self._group_order = epoch, groups, bounds_of(items.sizes[groups])
        return self._group_order[1:]
