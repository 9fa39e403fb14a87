"""Best-fit-decreasing over a histogram of lengths, in time that does not grow with the corpus."""

import bisect

import numpy as np

from padless.order.permutation import permute, scramble
from padless.util.ranges import bounds_of, expand, find_in_runs

Pattern = tuple[tuple[int, int], ...]  # (length, how many of that length) in one pack.


def best_fit_patterns(histogram: np.ndarray, capacity: int) -> list[tuple[Pattern, int]]:
    """Return the packs that best-fit-decreasing makes, as patterns with the number of packs of every pattern."""
    packs_with_room: dict[int, list[tuple[Pattern, int]]] = {}
    rooms: list[int] = []

    def add(room: int, pattern: Pattern, packs: int) -> None:
        if packs:
            if room not in packs_with_room:
                bisect.insort(rooms, room)
            packs_with_room.setdefault(room, []).append((pattern, packs))

    def take_tightest(length: int, waiting: int) -> tuple[int, Pattern, int]:
        tightest = bisect.bisect_left(rooms, length)
        if tightest == len(rooms):
            return capacity, (), waiting
        room = rooms[tightest]
        pattern, packs = packs_with_room[room].pop()
        if not packs_with_room[room]:
            del packs_with_room[room], rooms[tightest]
        return room, pattern, packs

    for length in np.flatnonzero(histogram)[::-1].tolist():
        waiting, size = int(histogram[length]), min(length, capacity)  # A larger tree fills a pack by itself.
        while waiting:
            room, pattern, packs = take_tightest(size, waiting)
            per_pack = min(room // size, waiting)
            filled = min(packs, waiting // per_pack)
            add(room - per_pack * size, (*pattern, (length, per_pack)), filled)
            if pattern:
                add(room, pattern, packs - filled)
            waiting -= filled * per_pack
    return [entry for room in rooms for entry in packs_with_room[room]]


class Packing:
    """Packs whose pattern of lengths is fixed, while a key decides which items of a given length fill them.

    An item is known by its rank when all items are sorted by length.
    """

    def __init__(self, histogram: np.ndarray, capacity: int) -> None:
        patterns = best_fit_patterns(histogram, capacity)
        self._histogram = histogram
        self._first_of_length = bounds_of(histogram)
        self._pack_bounds = bounds_of([packs for _, packs in patterns])
        self._entry_bounds = bounds_of([len(pattern) for pattern, _ in patterns])
        used = [0] * len(histogram)
        entries = []
        for pattern, packs in patterns:
            for length, per_pack in pattern:
                entries.append((length, per_pack, used[length]))
                used[length] += per_pack * packs
        self._length, self._per_pack, self._first_slot = np.array(entries, np.int64).reshape(-1, 3).T

    def __len__(self) -> int:
        return int(self._pack_bounds[-1])

    def fill(self, packs: np.ndarray, key: np.uint64) -> tuple[np.ndarray, np.ndarray]:
        """For each item in these packs, return the index of its pack in `packs`, and its rank by length."""
        pattern, copy = find_in_runs(self._pack_bounds, packs)
        pack_of_entry, entry_offsets = expand(self._entry_bounds[pattern + 1] - self._entry_bounds[pattern])
        entries = self._entry_bounds[pattern][pack_of_entry] + entry_offsets
        entry_of_item, item_offsets = expand(self._per_pack[entries])
        entry, pack = entries[entry_of_item], pack_of_entry[entry_of_item]

        length = self._length[entry]
        slot = self._first_slot[entry] + copy[pack] * self._per_pack[entry] + item_offsets
        drawn = permute(slot, self._histogram[length], scramble(length.astype(np.uint64) ^ key))
        return pack, self._first_of_length[length] + drawn
