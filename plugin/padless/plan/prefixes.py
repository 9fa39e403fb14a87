"""Which tokens of some sequences need computing only once. The model, the dealer and the reports share this rule."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from padless.util.ranges import bounds_of

# Below these, attending to a prefix by itself costs more than it saves.
_SHORTEST_PREFIX = 8
LEAST_SAVING = 0.03


class Forest(NamedTuple):
    """Sequences with their common prefixes side by side. The arrays are all in that order."""

    order: np.ndarray  # The number of each sequence.
    lengths: np.ndarray
    common: np.ndarray  # How many tokens each takes from the one before.

    @property
    def saving(self) -> float:
        """The share of the tokens that need not be computed."""
        return float(self.common.sum() / max(self.lengths.sum(), 1))

    def grouped(self, owners: np.ndarray) -> "Forest":
        """Owner by owner, each sharing only among its own. `owners` is in the order of the sequences' numbers."""
        places = np.argsort(owners[self.order], kind="stable")
        # Two sequences have as much in common as the least of the neighbours between them.
        between = np.minimum.reduceat(np.append(self.common, 0), places + 1)[:-1]
        is_same_owner = np.diff(owners[self.order[places]]) == 0
        return Forest(self.order[places], self.lengths[places], np.append(0, between * is_same_owner)[: len(places)])

    def by_owner(self, owners: np.ndarray, count: int) -> list["Forest"]:
        whole, bounds = self.grouped(owners), bounds_of(np.bincount(owners, minlength=count)).tolist()
        return [Forest(*(each[start:end] for each in whole)) for start, end in itertools.pairwise(bounds)]


def find_prefixes(sequences: Sequence[np.ndarray], longest: int | None = None) -> Forest:
    """A sequence over `longest` shares nothing."""
    lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
    keys = [b"" if longest and len(tokens) > longest else tokens.tobytes() for tokens in sequences]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    width = sequences[0].itemsize if len(sequences) else 1
    common = np.array(_common_bytes([keys[each] for each in order], _SHORTEST_PREFIX * width), np.int64) // width
    return Forest(np.array(order, np.int64), lengths[order], common)


def _common_bytes(keys: list[bytes], least: int) -> list[int]:
    """Of each with the one before, or 0 if that is under `least`."""
    found, before, known = [], b"", b""
    for key in keys:
        common, size = 0, min(len(key), len(before))
        if size >= least and key.startswith(before[:least]):
            # Most begin with all that the last two had in common, which one call confirms.
            common, span = len(known) if key.startswith(known) and before.startswith(known) else least, 32
            while common < size:
                end = min(common + span, size)
                differs = int.from_bytes(key[common:end], "big") ^ int.from_bytes(before[common:end], "big")
                common, span = end - (differs.bit_length() + 7) // 8, 4 * span
                if differs:
                    break
            known = key[: max(least, common - 16)]
        found.append(common)
        before = key
    return found
