"""The plainest order: every index once an epoch, shuffled or as it comes."""

import numpy as np

from padless.order.order import DEFAULT_ORDER, Order, Picks
from padless.order.permutation import derive_key, permute


def shuffled(places: np.ndarray, size: int, seed: int, epoch: int) -> np.ndarray:
    """Return what stands at these places in an epoch's shuffle of `range(size)`."""
    return permute(places, size, derive_key("order", seed, epoch))


class ShuffledOrder(Order):
    """The order of one dataset whose lengths are not known. Without a `seed`, it is not shuffled."""

    name = DEFAULT_ORDER

    def __init__(self, size: int, seed: int | None) -> None:
        self._size, self._seed = size, seed

    def size(self, epoch: int) -> int:
        return self._size

    def at(self, epoch: int, places: np.ndarray) -> Picks:
        return Picks(places if self._seed is None else shuffled(places, self._size, self._seed, epoch), places)

    def fingerprint(self) -> dict[str, object]:
        return {}

    def whole_passes(self) -> list[int]:
        return [1]
