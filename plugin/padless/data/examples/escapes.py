"""Escaping a special token that a text only spells, so that it is tokenised as ordinary text.

An escape is a long run of digits after the token's first character. It hides the token from the chat template, from the
search for replies and from the tokenizer, and it passes unchanged through a template's filters, such as `tojson`.
"""

import json
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from padless.data.examples import long_texts

if TYPE_CHECKING:
    import tokenizers

ESCAPE = str(7**29)  # It is computed, so that no text holds it, not even this file.


def escape(token: str) -> str:
    """Returns a token's spelling with the escape in it."""
    return token[0] + ESCAPE + token[1:]


def unescape(text: str) -> str:
    """Returns the text as it was written."""
    return text.replace(ESCAPE, "")


def can_be_escaped(token: str, *, is_special: bool) -> bool:
    """Whether an added token may be a marker. Tokenizers also add plain words, and runs of white space."""
    return len(token.strip()) > 1 and (is_special or token[0] in "<[")


class Escaper:
    """Finds and escapes the spellings of some tokens."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = tuple(sorted(set(tokens)))
        pattern = "|".join(map(re.escape, self.tokens)) or "(?!)"
        self._spelling = re.compile(pattern)
        self._first_character = re.compile(f"(?={pattern}).", re.DOTALL)  # One spelling may lie within another.

    def finds_any(self, text: str) -> bool:
        """Whether the text spells one of the tokens."""
        return self._spelling.search(text) is not None

    def escape_all(self, text: str) -> str:
        """Returns the text with each spelling escaped."""
        if not self.finds_any(text):
            return text
        return self._first_character.sub(rf"\g<0>{ESCAPE}", text)


class EscapedTextEncoder:
    """Tokenises texts with escapes, with a fast tokenizer.

    It uses a copy of the tokenizer in which added tokens go by their escaped spellings, and swaps the two spellings in
    the text. So the text is tokenised in one piece, and all rules about spaces beside a token apply as they always do.
    """

    def __init__(self, backend: "tokenizers.Tokenizer") -> None:
        self._backend = backend
        self._spellings: dict[int, str] = {}  # Of the tokens that are renamed in the copy.
        description = json.loads(backend.to_str())
        for token in description["added_tokens"]:
            if can_be_escaped(token["content"], is_special=token["special"]):
                self._spellings[token["id"]] = token["content"]
                token["content"] = escape(token["content"])
        self._renamed = type(backend).from_str(json.dumps(description))
        # The copy numbers its added tokens anew.
        self._original_ids = {
            self._renamed.token_to_id(token["content"]): token["id"] for token in description["added_tokens"]
        }

    def encode(self, text: str) -> tuple[list[int], np.ndarray]:
        """Returns the token ids of a text, with none added, and the characters that each covers, escapes included."""
        edits = [(match.start(), False) for match in re.finditer(ESCAPE, text)]
        edits += [(start + 1, True) for start in self._token_starts(text)]
        pieces = []
        edited_at = []  # The place of each edit in the swapped text.
        shifts = [0]  # What to add to an offset in the swapped text, after each number of edits.
        copied_to = 0
        for position, is_insertion in sorted(edits):
            pieces.append(text[copied_to:position])
            edited_at.append(position - shifts[-1])
            if is_insertion:
                pieces.append(ESCAPE)
                copied_to = position
                shifts.append(shifts[-1] - len(ESCAPE))
            else:
                copied_to = position + len(ESCAPE)
                shifts.append(shifts[-1] + len(ESCAPE))
        ids, offsets = _ids_and_offsets(self._renamed, "".join([*pieces, text[copied_to:]]))
        offsets = offsets + np.array(shifts)[np.searchsorted(edited_at, offsets)]
        return [self._original_ids.get(token_id, token_id) for token_id in ids], offsets

    def _token_starts(self, text: str) -> list[int]:
        """Returns where the text holds an added token that is not escaped."""
        ids, offsets = _ids_and_offsets(self._backend, text)
        starts = []
        for index in np.flatnonzero(np.isin(ids, list(self._spellings))):
            start = text.find(self._spellings[ids[index]], *offsets[index])  # A token may take in white space.
            if start >= 0:  # Otherwise it is the token for unknown words.
                starts.append(start)
        return starts


def _ids_and_offsets(backend: "tokenizers.Tokenizer", text: str) -> tuple[list[int], np.ndarray]:
    if long_texts.is_long(text) and (encoded := long_texts.encode_in_windows(backend, text, special=False)):
        return encoded
    encoding = backend.encode(text, add_special_tokens=False)
    return encoding.ids, np.array(encoding.offsets, np.int64).reshape(-1, 2)
