"""The plan: the sequences of every step, as a function of lengths, seed, epoch and global batch size."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from padless.plan.grouping import Groups
from padless.plan.mixing import Mix
from padless.plan.packing import Packing
from padless.plan.permutation import derive_key, permute
from padless.util.errors import PadlessError
from padless.util.ranges import bounds_of, find_in_runs

# Checkpoints name the order that they were trained in. To change which sequences a step holds, add a version and keep
# this one, so that they resume as they would have gone on.
ORDER_VERSION = 1

_WINDOW_SEQUENCES = 1 << 14


class Window(NamedTuple):
    """Consecutive steps, computed together."""

    first_step: int
    bounds: np.ndarray  # Where each step begins in the two arrays below.
    sequences: np.ndarray
    packs: np.ndarray  # The place of each sequence's pack in the epoch. Without packing, a pack is one sequence.

    def search(self, sequences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where these sequences stand in the window, and in which steps."""
        places = np.flatnonzero(np.isin(self.sequences, sequences))
        return places, self.first_step + find_in_runs(self.bounds, places)[0]


def count_steps(packs: int, global_batch_size: int, drop_last: bool) -> int:
    if drop_last and packs < global_batch_size:
        raise PadlessError(
            f"The data fills {packs} of the {global_batch_size} places in one step, so `drop_last: true` leaves "
            "nothing to train on. Set `drop_last: false`, or lower the batch size."
        )
    return packs // global_batch_size if drop_last else -(-packs // global_batch_size)


def shuffled(places: np.ndarray, size: int, seed: int, epoch: int) -> np.ndarray:
    """What stands at these places in an epoch's shuffle of `range(size)`."""
    return permute(places, size, derive_key("order", seed, epoch))


class Plan:
    """Epochs and steps count from 0 here."""

    def __init__(
        self,
        items: Mix | Groups,
        *,
        global_batch_size: int,
        seed: int,
        shuffle: bool,
        pack_tokens: int | None = None,
        drop_last: bool = False,
    ) -> None:
        self._items, self._batch_size, self._seed, self._shuffle = items, global_batch_size, seed, shuffle
        self._packing = Packing(items.histogram, pack_tokens) if pack_tokens else None
        self.sequences_per_epoch = int(items.sizes.sum()) if isinstance(items, Groups) else len(items)
        self.packs_per_epoch = len(self._packing) if self._packing else self.sequences_per_epoch
        self.steps_per_epoch = count_steps(self.packs_per_epoch, global_batch_size, drop_last)
        self._window_steps = max(1, _WINDOW_SEQUENCES * self.steps_per_epoch // self.sequences_per_epoch)
        self._last_window: tuple[int, Window] | None = None
        self._group_order: tuple[int, np.ndarray, np.ndarray] | None = None

    def step(self, epoch: int, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The sequences of a step, and the pack of each."""
        first = step - step % self._window_steps
        if self._last_window is None or (self._last_window[0], self._last_window[1].first_step) != (epoch, first):
            self._last_window = epoch, self._window(epoch, first)
        window = self._last_window[1]
        own = slice(window.bounds[step - first], window.bounds[step - first + 1])
        return window.sequences[own], window.packs[own]

    def windows(self, epoch: int) -> Iterator[Window]:
        """A whole epoch, a little at a time."""
        for first in range(0, self.steps_per_epoch, self._window_steps):
            yield self._window(epoch, first)

    def _window(self, epoch: int, first_step: int) -> Window:
        edges = np.arange(first_step, min(first_step + self._window_steps, self.steps_per_epoch) + 1) * self._batch_size
        places = np.arange(edges[0], min(edges[-1], self.packs_per_epoch))
        if self._packing:
            sequences, places = self._packed(self._packing, places, epoch)
        elif isinstance(self._items, Groups):
            sequences, places = self._grouped(self._items, places, epoch)
        else:
            sequences = self._items.sequences(self._in_order(places, epoch), epoch)
        return Window(first_step, np.searchsorted(places, edges), sequences, places)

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
            sequences, item, _ = self._items.members(items, epoch)
            return sequences, places[pack[item]]
        return self._items.sequences(items, epoch), places[pack]

    def _grouped(self, items: Groups, places: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        sizes = items.sizes
        if self._group_order is None or self._group_order[0] != epoch:
            groups = self._in_order(np.arange(len(sizes)), epoch)
            self._group_order = epoch, groups, bounds_of(sizes[groups])
        _, groups, bounds = self._group_order
        first, last = find_in_runs(bounds, places[[0, -1]])[0]
        sequences, item, offset = items.members(groups[first : last + 1], epoch)
        found = bounds[first + item] + offset
        is_wanted = (found >= places[0]) & (found <= places[-1])
        return sequences[is_wanted], found[is_wanted]
