"""The user's tokenizer, used in batches and never changed."""

import contextlib
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import numpy as np

from padless.data.examples import long_texts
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


class Tokenizer:
    """Wraps a tokenizer of transformers, to encode in batches without reading or changing its state."""

    def __init__(self, original: "PreTrainedTokenizerBase") -> None:
        self.original = original
        self.bos: int | None = original.bos_token_id
        self.eos: int | None = original.eos_token_id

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
        long = _encode_long_texts(self._backend, texts, special=False)
        encodings = self._backend.encode_batch(_blank_out(texts, long), add_special_tokens=False)
        return [long.get(index) or (encoding.ids, _LazyOffsets(encoding)) for index, encoding in enumerate(encodings)]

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


def _encode_long_texts(
    backend: "tokenizers.Tokenizer", texts: list[str], *, special: bool
) -> dict[int, tuple[list[int], Offsets]]:
    """Returns the ids and offsets, by index, of the texts that are long and can be tokenised in windows."""
    encoded: dict[int, tuple[list[int], Offsets]] = {}
    for index, text in enumerate(texts):
        if len(text) > 4 * long_texts.WINDOW:
            ids_and_offsets = long_texts.encode_in_windows(backend, text, special=special)
            if ids_and_offsets is not None:
                encoded[index] = ids_and_offsets
    return encoded


def _blank_out(texts: list[str], indices: Collection[int]) -> list[str]:
    if not indices:
        return texts
    return ["" if index in indices else text for index, text in enumerate(texts)]
