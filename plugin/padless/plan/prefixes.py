"""Which tokens of some sequences need computing only once. The model, the dealer and the reports share this rule."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Below these, gathering keys and values costs more than it saves.
_SHORTEST_PREFIX = 8
LEAST_SAVING = 0.03


class Prefixes(NamedTuple):
    order: list[int]  # The sequences, with common prefixes side by side.
    common: list[int]  # In that order, how many tokens each takes from the one before.


def find_prefixes(sequences: Sequence[np.ndarray], longest: int | None = None) -> Prefixes | None:
    """None if sharing would not pay. A sequence over `longest` shares nothing."""
    keys = [b"" if longest and len(tokens) > longest else tokens.tobytes() for tokens in sequences]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    common = [0] * len(order)
    for place in range(1, len(order)):
        a, b = sequences[order[place - 1]], sequences[order[place]]
        size = min(len(a), len(b))
        if (
            size >= _SHORTEST_PREFIX
            and keys[order[place - 1]]
            and keys[order[place]].startswith(keys[order[place - 1]][: _SHORTEST_PREFIX * a.itemsize])
        ):
            differs = a[:size] != b[:size]
            first = int(differs.argmax())
            common[place] = first if differs[first] else size
    return Prefixes(order, common) if sum(common) > LEAST_SAVING * sum(map(len, sequences)) else None


def computed_tokens(sequences: Sequence[np.ndarray]) -> int:
    prefixes = find_prefixes(sequences)
    return sum(map(len, sequences)) - (sum(prefixes.common) if prefixes else 0)
