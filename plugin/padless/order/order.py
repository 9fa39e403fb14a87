"""The interface of an order."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

# Checkpoints name the order that they were trained in. To change which examples a step holds, add a version and keep
# these, so that they resume as they would have gone on. Version 1 has `EpochShuffle` alone; 2 adds `Cycle` and
# `Interleaving`; 3 adds `Cursor.owed`, `Mixture.empty_rate` and mixtures of streams.
ORDER_VERSION = 3
DEFAULT_ORDER = "default"  # The name of the order that each way of reading has unless a key asks for another.


class Picks(NamedTuple):
    """What stands at some places of an epoch."""

    indices: np.ndarray  # Into the loader's `ConcatDataset`.
    places: np.ndarray  # The place of each index, ascending. The indices of a pack have the same place.


class Order(ABC):
    """An epoch is a list of places, each of which holds one index of the dataset, or a pack of them.

    An order that goes by length reads `ConcatDataset.records` when it is made.
    """

    name: str  # Checkpoints hold it, and refuse to resume under another.
    # Which of `packing`, `group_by_prefix`, `weight`, `repeat` and `stages` it follows. The others are refused.
    keys_followed: tuple[str, ...] = ()

    @abstractmethod
    def size(self, epoch: int) -> int:
        """Count the places of an epoch."""

    @abstractmethod
    def at(self, epoch: int, places: np.ndarray) -> Picks:
        """Return what stands at these ascending places. The answer does not depend on what was asked before."""

    @abstractmethod
    def fingerprint(self) -> dict[str, object]:
        """Return the order's own settings, which a resume must keep, under the names that messages use."""

    def filled_places(self, epoch: int) -> int:
        """Count the places of an epoch that hold something. Any others stand at its end."""
        return self.size(epoch)

    def neighbourhoods(self, epoch: int, places: np.ndarray) -> np.ndarray:
        """Return a number for each of a step's places. Those with the same are best read by the same node."""
        return np.zeros_like(places)

    def indices_per_place(self) -> float:
        """Return how many indices a place holds on average."""
        return 1

    def whole_passes(self) -> list[int] | None:
        """Return how often every epoch passes over each source, or None, in which case `plan` reads the order."""
        return None
