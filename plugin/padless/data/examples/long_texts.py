"""Tokenising a long text a window at a time, since a tokenizer needs over 100 bytes for each character it is given."""

from typing import Any

import numpy as np

WINDOW = 1 << 18
_OVERLAP = 1 << 12
_AGREEING_TOKENS = 16


def encode_in_windows(backend: Any, text: str, *, special: bool) -> tuple[list[int], np.ndarray] | None:
    """The ids, and the characters of each. None where two windows do not agree on the tokens that both cover."""
    parts, start, before, after = [], 0, [], []
    tokens = _tokens(backend, text, 0)
    if special:
        wrapped = backend.encode(text[:WINDOW])
        own = [place for place, sequence in enumerate(wrapped.sequence_ids) if sequence is not None]
        if not own:
            return None
        before, after = wrapped.ids[: own[0]], wrapped.ids[own[-1] + 1 :]
    while (end := start + WINDOW) < len(text):
        # The next window begins at a token. The two are joined midway through their overlap, far from both edges.
        first, joint = np.searchsorted(tokens[:, 1], [end - _OVERLAP, end - _OVERLAP // 2])
        if joint + 2 * _AGREEING_TOKENS > len(tokens):
            return None
        start = int(tokens[first, 1])
        following = _tokens(backend, text, start)
        match = np.searchsorted(following[:, 1], tokens[joint, 1])
        if not np.array_equal(tokens[joint : joint + _AGREEING_TOKENS], following[match : match + _AGREEING_TOKENS]):
            return None
        parts.append(tokens[:joint])
        tokens = following[match:]
    whole = np.concatenate([*parts, tokens])
    return [*before, *whole[:, 0].tolist(), *after], whole[:, 1:]


def _tokens(backend: Any, text: str, start: int) -> np.ndarray:
    """A row for each token of a window: its id, its first character and its end."""
    encoding = backend.encode(text[start : start + WINDOW], add_special_tokens=False)
    return np.column_stack([encoding.ids, np.reshape(encoding.offsets, (-1, 2)) + start]).astype(np.int32)
