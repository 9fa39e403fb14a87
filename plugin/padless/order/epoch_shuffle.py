"""An epoch as one shuffle of all its examples, or of their packs or prefix groups."""

import numpy as np

from padless.order.grouping import GroupedPasses
from padless.order.packing import Packing
from padless.order.passes import Passes
from padless.order.permutation import derive_key
from padless.order.shuffle import shuffled
from padless.util.ranges import bounds_of, find_in_runs


class EpochShuffle:
    """Shuffles the items of some passes. A place holds a pack of up to `pack_tokens`, or without that an example."""

    def __init__(
        self, items: Passes | GroupedPasses, *, seed: int, shuffle: bool, pack_tokens: int | None = None
    ) -> None:
        self._items, self._seed, self._shuffle = items, seed, shuffle
        self._packing = Packing(items.histogram, pack_tokens) if pack_tokens else None
        self.example_count = int(items.sizes.sum()) if isinstance(items, GroupedPasses) else len(items)
        self.has_runs = isinstance(items, GroupedPasses) and not pack_tokens  # Whether places belong together in runs.
        self._last_group_order: tuple[int, np.ndarray, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self._packing) if self._packing else self.example_count

    def examples_at(self, places: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the examples at these places, and for each the index of its place in `places`."""
        if self._packing:
            return self._examples_in_packs(self._packing, places, epoch)
        if isinstance(self._items, GroupedPasses):
            items, bounds = self._group_order(self._items, epoch)
            runs, offsets = find_in_runs(bounds, places)
            return self._items.one_example_of(items[runs], offsets, epoch)
        return self._items.examples_of(self._items_at(places, epoch), epoch), np.arange(len(places))

    def runs(self, places: np.ndarray, epoch: int) -> np.ndarray:
        """Return a number for each place, which it has in common with the other places of its prefix group."""
        if isinstance(self._items, GroupedPasses) and self.has_runs:
            return find_in_runs(self._group_order(self._items, epoch)[1], places)[0]
        return places

    def _items_at(self, places: np.ndarray, epoch: int) -> np.ndarray:
        return shuffled(places, len(self._items), self._seed, epoch) if self._shuffle else places

    def _examples_in_packs(self, packing: Packing, places: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        # Packs are made longest first, which is no order to train in: without `shuffle` they get one fixed shuffle.
        seed, shuffle_epoch = (self._seed, epoch) if self._shuffle else (0, 0)
        packs = shuffled(places, len(packing), seed, shuffle_epoch)
        pack_of_item, length_ranks = packing.fill(packs, derive_key("fill", seed, shuffle_epoch))
        items = self._items.by_length(length_ranks)
        if isinstance(self._items, GroupedPasses):
            examples, item_of_example = self._items.all_examples_of(items, epoch)
            return examples, pack_of_item[item_of_example]
        return self._items.examples_of(items, epoch), pack_of_item

    def _group_order(self, groups: GroupedPasses, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return an epoch's groups in their order, and the bounds of their places."""
        if self._last_group_order is None or self._last_group_order[0] != epoch:
            items = self._items_at(np.arange(len(groups)), epoch)
            self._last_group_order = epoch, items, bounds_of(groups.sizes[items])
        return self._last_group_order[1:]
