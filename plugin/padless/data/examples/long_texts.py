"""Tokenising a long text a window at a time, since a tokenizer needs over 100 bytes for each character it is given."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import tokenizers

WINDOW = 1 << 18
_OVERLAP = 1 << 12
_AGREEING_TOKENS = 16


def is_long(text: str) -> bool:
    """Whether a text is worth tokenising in windows."""
    return len(text) > 4 * WINDOW


def encode_in_windows(
    backend: "tokenizers.Tokenizer", text: str, *, special: bool
) -> tuple[list[int], np.ndarray] | None:
    """Returns a text's token ids, and the first character and the end of each token that is not added by `special`.

    Returns None where two windows do not agree on the tokens that both cover.
    """
    leading_ids: list[int] = []
    trailing_ids: list[int] = []
    if special:
        wrapped = backend.encode(text[:WINDOW])
        from_text = [index for index, sequence in enumerate(wrapped.sequence_ids) if sequence is not None]
        if not from_text:
            return None
        leading_ids, trailing_ids = wrapped.ids[: from_text[0]], wrapped.ids[from_text[-1] + 1 :]
    finished = []
    start = 0
    window = _encode_window(backend, text, start)
    while (end := start + WINDOW) < len(text):
        # The next window begins at a token. The two are joined midway through their overlap, far from both edges.
        overlap_start, joint = np.searchsorted(window[:, 1], [end - _OVERLAP, end - _OVERLAP // 2])
        if joint + 2 * _AGREEING_TOKENS > len(window):
            return None
        start = int(window[overlap_start, 1])
        following = _encode_window(backend, text, start)
        following = following[np.searchsorted(following[:, 1], window[joint, 1]) :]
        if not np.array_equal(window[joint : joint + _AGREEING_TOKENS], following[:_AGREEING_TOKENS]):
            return None
        finished.append(window[:joint])
        window = following
    whole = np.concatenate([*finished, window])
    return [*leading_ids, *whole[:, 0].tolist(), *trailing_ids], whole[:, 1:]


def _encode_window(backend: "tokenizers.Tokenizer", text: str, start: int) -> np.ndarray:
    """Returns a row for each token of a window: its id, its first character and its end."""
    encoding = backend.encode(text[start : start + WINDOW], add_special_tokens=False)
    return np.column_stack([encoding.ids, np.reshape(encoding.offsets, (-1, 2)) + start]).astype(np.int32)
