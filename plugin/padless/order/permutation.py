"""Shuffles that are computed, not stored.

Checkpoints rely on every bit of this arithmetic: see `ORDER_VERSION`. It uses no random generator, since libraries
may change those between releases.
"""

import hashlib

import numpy as np

_ROUNDS = 12
_ROUND_STEP = 0x9E3779B97F4A7C15


def derive_key(*parts: int | str) -> np.uint64:
    """Hash some numbers and names into the key of a shuffle."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return np.uint64(int.from_bytes(digest[:8], "little"))


def scramble(values: np.ndarray) -> np.ndarray:
    """Hash each uint64, with the constants of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def permute(indices: np.ndarray, size: int | np.ndarray, key: np.uint64 | np.ndarray) -> np.ndarray:
    """Return where the shuffle of `range(size)` under `key` sends each index. `size` and `key` may differ by index.

    A Feistel network shuffles the cells of the smallest near-square grid that holds `size`. An index that lands in a
    spare cell goes through again.
    """
    cells = np.asarray(indices).astype(np.uint64)
    sizes = np.broadcast_to(np.asarray(size).astype(np.uint64), cells.shape)
    keys = np.broadcast_to(key, cells.shape)
    height = np.ceil(np.sqrt(sizes.astype(np.float64))).astype(np.uint64)
    width = (sizes + height - np.uint64(1)) // height

    left, right = np.divmod(cells, width)
    for number in range(_ROUNDS):
        noise = scramble(right + keys + np.uint64(number * _ROUND_STEP % 2**64))
        left, right, height, width = right, (left + (noise >> np.uint64(1))) % height, width, height
    shuffled = (left * width + right).astype(np.int64)

    spare = np.flatnonzero(shuffled >= sizes.astype(np.int64))
    if len(spare):
        shuffled[spare] = permute(shuffled[spare], sizes[spare], keys[spare])
    return shuffled
