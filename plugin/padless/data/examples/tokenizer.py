"""The user's tokenizer, used in batches and never changed."""

import contextlib
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from padless.data.examples import long_texts
from padless.data.examples.escapes import ESCAPE, EscapedTextEncoder, unescape
from padless.util.disk import digest
from padless.util.errors import BadRow

if TYPE_CHECKING:
    import tokenizers
    from transformers import PreTrainedTokenizerBase

_PROBE = "Probe: naïve  café, 12345.\n\t<s> 你好"


def check_text(text: str) -> str:
    """Returns the text. Raises `BadRow` if it holds a lone surrogate, which no tokenizer takes."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = ascii(text[error.start])
            raise BadRow(f"The text holds {half}, which is half of a character. Repair or remove it.") from None
    return text


class Offsets(Protocol):
    """The first character and the end of each token of a text."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> tuple[int, int]: ...

    def __iter__(self) -> Iterator[tuple[int, int]]: ...


class _LazyOffsets:
    """Looks offsets up in an encoding. Few are ever looked at, so no list of them is made."""

    def __init__(self, encoding: "tokenizers.Encoding") -> None:
        self._encoding = encoding

    def __len__(self) -> int:
        return len(self._encoding)

    def __getitem__(self, index: int) -> tuple[int, int]:
        # The range resolves a negative index, and refuses one beyond the end.
        return self._encoding.token_to_chars(range(len(self))[index])

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return map(self._encoding.token_to_chars, range(len(self)))


class SpaceRules(NamedTuple):
    """What a tokenizer does with a space at either end of a text."""

    keeps_last: bool  # A space at the end becomes a token.
    adds_first: bool  # It puts a space before a text, as Llama 2's does.
    doubles_first: bool  # It does so even if the text begins with one.


class Tokenizer:
    """Wraps a tokenizer of transformers, to encode in batches without reading or changing its state.

    A special token that is escaped in a text (see `escapes`) is tokenised as ordinary text.
    """

    def __init__(self, original: "PreTrainedTokenizerBase") -> None:
        self.original = original
        self.bos: int | None = original.bos_token_id
        self.eos: int | None = original.eos_token_id
        self._added_around: dict[bool, tuple[list[int], list[int]]] = {}

    @cached_property
    def _backend(self) -> "tokenizers.Tokenizer | None":
        """A private copy of the Rust tokenizer, since the original keeps the truncation of whoever called it last."""
        if not self.original.is_fast:
            return None
        backend = type(self.original.backend_tokenizer).from_str(self.original.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = self.original.split_special_tokens
        return backend

    @cached_property
    def _escaped_text_encoder(self) -> EscapedTextEncoder:
        assert self._backend is not None, "Only a fast tokenizer can be copied with other spellings."
        return EscapedTextEncoder(self._backend)

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return self.original.get_vocab()

    @cached_property
    def size(self) -> int:
        """The number of token ids, with any gaps in the vocabulary."""
        return max(len(self.original), max(self._vocabulary.values()) + 1)

    @property
    def dtype(self) -> str:
        """The numpy type in which token ids are stored."""
        return "<u2" if self.size <= 1 << 16 else "<u4"

    @cached_property
    def special_ids(self) -> set[int]:
        """The ids of the tokens that are split off before any other is formed."""
        if self.original.split_special_tokens:
            return set()
        return {token_id for token_id, token in self.original.added_tokens_decoder.items() if token.special}

    @property
    def has_offsets(self) -> bool:
        """Whether `encode_with_offsets` works, which takes a fast tokenizer."""
        return self._backend is not None

    @cached_property
    def vocabulary_digest(self) -> str:
        """A digest of what the ids mean. Unlike `digest`, it is the same in every release of `tokenizers`."""
        return digest([self._vocabulary, self.bos, self.eos])

    @cached_property
    def digest(self) -> str:
        """A digest of all that decides which tokens a text becomes."""
        if self._backend is not None:
            rules = [self._backend.to_str(), self._backend.encode_special_tokens]
        else:
            rules = [type(self.original).__name__, sorted(getattr(self.original, "bpe_ranks", ()))]
            with contextlib.suppress(AttributeError):
                rules.append(self.original.sp_model.serialized_model_proto().hex())
        probes = [self.encode([_PROBE], is_target=is_target) for is_target in (False, True)]
        return digest([self.vocabulary_digest, rules, probes, self.original.special_tokens_map])

    def encode(self, texts: list[str], *, special: bool = True, is_target: bool = False) -> list[list[int]]:
        """Returns the token ids of each text. `special` adds BOS and the like, and `is_target` marks responses."""
        if not texts:
            return []
        escaped = _escaped_indices(texts)
        encoded = self._encode_unescaped(_blank_out(texts, escaped), special=special, is_target=is_target)
        for index in escaped:
            before, after = self.added_around(is_target=is_target) if special else ([], [])
            encoded[index] = before + self._encode_escaped(texts[index]) + after
        return encoded

    def _encode_escaped(self, text: str) -> list[int]:
        if self._backend is not None:
            return self._escaped_text_encoder.encode(text)[0]
        # A Python tokenizer takes the pieces between added tokens one by one, so they can be given to it apart.
        added_tokens = sorted(self.original.get_added_vocab(), key=len, reverse=True)
        ids: list[int] = []
        unescaped_run = ""
        for piece in re.split(f"({'|'.join(map(re.escape, added_tokens))})", text):
            if ESCAPE not in piece:
                unescaped_run += piece
                continue
            ids += self.encode([unescaped_run], special=False)[0]
            ids += self.original.convert_tokens_to_ids(
                self.original.tokenize(unescape(piece), split_special_tokens=True)
            )
            unescaped_run = ""
        return ids + self.encode([unescaped_run], special=False)[0]

    def _encode_unescaped(self, texts: list[str], *, special: bool, is_target: bool) -> list[list[int]]:
        # Translation tokenizers mark a target with its own language, which only their Python side knows.
        if self._backend is None or (is_target and hasattr(self.original, "tgt_lang")):
            given = {"text_target" if is_target else "text": texts}
            return self.original(**given, add_special_tokens=special, verbose=False)["input_ids"]
        long = _encode_long_texts(self._backend, texts, special=special)
        encodings = self._backend.encode_batch_fast(_blank_out(texts, long), add_special_tokens=special)
        return [long[index][0] if index in long else encoding.ids for index, encoding in enumerate(encodings)]

    def encode_with_offsets(self, texts: list[str]) -> list[tuple[list[int], Offsets]]:
        """Returns the token ids of each text, with none added, and the characters that each token covers."""
        assert self._backend is not None, "Only a fast tokenizer gives offsets."
        escaped = _escaped_indices(texts)
        apart = _encode_long_texts(self._backend, _blank_out(texts, escaped), special=False)
        for index in escaped:
            apart[index] = self._escaped_text_encoder.encode(texts[index])
        encodings = self._backend.encode_batch(_blank_out(texts, apart), add_special_tokens=False)
        return [apart.get(index) or (encoding.ids, _LazyOffsets(encoding)) for index, encoding in enumerate(encodings)]

    def added_around(self, *, is_target: bool = False) -> tuple[list[int], list[int]]:
        """Returns the ids that the tokenizer puts before every text, and those that it puts after."""
        if is_target not in self._added_around:
            (bare,) = self.encode(["a"], special=False, is_target=is_target)
            (whole,) = self.encode(["a"], is_target=is_target)
            start = next((index for index in range(len(whole)) if whole[index : index + len(bare)] == bare), 0)
            self._added_around[is_target] = whole[:start], whole[start + len(bare) :]
        return self._added_around[is_target]

    @cached_property
    def adds_bos(self) -> bool:
        """Whether the tokenizer puts BOS before every text."""
        return self.added_around()[0] == [self.bos]

    def without_second_bos(self, ids: list[int]) -> list[int]:
        """Returns a text's ids without the BOS that the tokenizer added, if the text begins with its own."""
        return ids[1:] if self.adds_bos and ids[:2] == [self.bos, self.bos] else ids

    def begins_with_added_token(self, text: str) -> bool:
        """Whether a text begins with a token that is split off before spaces are looked at."""
        return text.startswith(self._unnormalized_tokens)

    @cached_property
    def _unnormalized_tokens(self) -> tuple[str, ...]:
        return tuple(token.content for token in self.original.added_tokens_decoder.values() if not token.normalized)

    @cached_property
    def spaces(self) -> SpaceRules:
        """What the tokenizer does with a space at either end of a text."""
        word, two_words, before, after = self.encode(["a", "a a", " a", "a "], special=False)
        keeps_last = after != word
        adds_first = keeps_last and two_words == word + word
        return SpaceRules(keeps_last, adds_first, doubles_first=adds_first and before != word)

    def decode(self, sequences: list[list[int]]) -> list[str]:
        """Returns the text of each sequence, with its special tokens."""
        if self._backend is None:
            return self.original.batch_decode(sequences, clean_up_tokenization_spaces=False)
        return self._backend.decode_batch(sequences, skip_special_tokens=False)

    def checked_ids(self, value: object, field: str, bytes_dtype: str, *, ignored: int | None = None) -> np.ndarray:
        """Returns the token ids that a row brings in `field`. Raises `BadRow` if they are not this tokenizer's."""
        try:
            ids = np.frombuffer(value, bytes_dtype) if isinstance(value, bytes) else np.asarray(value)
        except ValueError:
            ids = np.asarray(None)
        hint = " Check `token_encoding_type`." if isinstance(value, bytes) else ""
        if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            raise BadRow(f"The field `{field}` must be a list of token ids.{hint}")
        ids = ids.astype(np.int64)
        is_unknown = (ids < 0) | (ids >= self.size)
        wrong = ids[is_unknown & (ids != ignored)]
        if len(wrong):
            raise BadRow(
                f"The field `{field}` has the id {wrong[0]}, but the tokenizer has only {self.size} tokens. "
                f"Use the tokenizer that made the data.{hint}"
            )
        return ids


_latest: tuple[object, Tokenizer] | None = None


def reused_tokenizer(original: "PreTrainedTokenizerBase") -> Tokenizer:
    """Returns the wrapper of the last call if that was for this tokenizer as it is now. A new one copies it, slowly."""
    global _latest
    backend = original.backend_tokenizer if original.is_fast else None
    steps = [getattr(backend, name, None) for name in ("normalizer", "pre_tokenizer", "post_processor", "decoder")]
    state = (
        [None if step is None else step.__getstate__() for step in steps],
        repr([original.added_tokens_decoder, original.special_tokens_map, original.split_special_tokens]),
    )
    if backend is None or _latest is None or _latest[0] != state or _latest[1].original is not original:
        _latest = state, Tokenizer(original)
    return _latest[1]


def _encode_long_texts(
    backend: "tokenizers.Tokenizer", texts: list[str], *, special: bool
) -> dict[int, tuple[list[int], Offsets]]:
    """Returns the ids and offsets, by index, of the texts that are long and can be tokenised in windows."""
    encoded: dict[int, tuple[list[int], Offsets]] = {}
    for index, text in enumerate(texts):
        if long_texts.is_long(text):
            ids_and_offsets = long_texts.encode_in_windows(backend, text, special=special)
            if ids_and_offsets is not None:
                encoded[index] = ids_and_offsets
    return encoded


def _escaped_indices(texts: list[str]) -> set[int]:
    return {index for index, text in enumerate(texts) if ESCAPE in text}


def _blank_out(texts: list[str], indices: Collection[int]) -> list[str]:
    if not indices:
        return texts
    return ["" if index in indices else text for index, text in enumerate(texts)]
