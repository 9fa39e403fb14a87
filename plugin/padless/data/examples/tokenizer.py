"""The user's tokenizer, used in batches and never changed."""

import contextlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from padless.data.examples import long_texts
from padless.util.disk import digest
from padless.util.errors import BadRow

_PROBE = "Probe: naïve  café, 12345.\n\t<s> 你好"


def check_text(text: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = ascii(text[error.start])
            raise BadRow(f"The text holds {half}, which is half of a character. Repair or remove it.") from None
    return text


class _Offsets(Sequence):
    """The characters of each token. Few are ever looked at, so no list of them is made."""

    def __init__(self, encoding: Any) -> None:
        self._encoding = encoding

    def __len__(self) -> int:
        return len(self._encoding)

    def __getitem__(self, token: Any) -> Any:
        return self._encoding.token_to_chars(range(len(self))[token])


class Tokenizer:
    def __init__(self, original: Any) -> None:
        self.original = original
        self.bos: int | None = original.bos_token_id
        self.eos: int | None = original.eos_token_id

    @cached_property
    def _backend(self) -> Any:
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
        return max(len(self.original), max(self._vocabulary.values()) + 1)

    @property
    def dtype(self) -> str:
        return "<u2" if self.size <= 1 << 16 else "<u4"

    @cached_property
    def special_ids(self) -> set[int]:
        """Of the tokens that are split off before any other is formed."""
        added = self.original.added_tokens_decoder.items()
        return set() if self.original.split_special_tokens else {number for number, token in added if token.special}

    @property
    def has_offsets(self) -> bool:
        return self._backend is not None

    @cached_property
    def vocabulary_digest(self) -> str:
        """What the ids mean. Unlike `digest`, it is the same in every release of the tokenizers library."""
        return digest([self._vocabulary, self.bos, self.eos])

    @cached_property
    def digest(self) -> str:
        if self._backend is not None:
            rules = [self._backend.to_str(), self._backend.encode_special_tokens]
        else:
            rules = [type(self.original).__name__, sorted(getattr(self.original, "bpe_ranks", ()))]
            with contextlib.suppress(AttributeError):
                rules.append(self.original.sp_model.serialized_model_proto().hex())
        probes = [self.encode([_PROBE], is_target=is_target) for is_target in (False, True)]
        return digest([self.vocabulary_digest, rules, probes, self.original.special_tokens_map])

    def encode(self, texts: list[str], *, special: bool = True, is_target: bool = False) -> list[list[int]]:
        if not texts:
            return []
        # Translation tokenizers mark a target with its own language, which only their Python side knows.
        if self._backend is None or (is_target and hasattr(self.original, "tgt_lang")):
            given = {"text_target" if is_target else "text": texts}
            return self.original(**given, add_special_tokens=special, verbose=False)["input_ids"]
        long = self._encode_long(texts, special)
        short = ["" if place in long else text for place, text in enumerate(texts)] if long else texts
        encodings = self._backend.encode_batch_fast(short, add_special_tokens=special)
        return [long[place][0] if place in long else each.ids for place, each in enumerate(encodings)]

    def encode_with_offsets(self, texts: list[str]) -> list[tuple[list[int], Sequence[tuple[int, int]]]]:
        long = self._encode_long(texts, False)
        short = ["" if place in long else text for place, text in enumerate(texts)]
        encodings = self._backend.encode_batch(short, add_special_tokens=False)
        return [long.get(place) or (each.ids, _Offsets(each)) for place, each in enumerate(encodings)]

    def _encode_long(self, texts: list[str], special: bool) -> dict[int, Any]:
        long = ((place, text) for place, text in enumerate(texts) if len(text) > 4 * long_texts.WINDOW)
        found = {place: long_texts.encode_in_windows(self._backend, text, special=special) for place, text in long}
        return {place: each for place, each in found.items() if each}

    def decode(self, sequences: list[list[int]]) -> list[str]:
        if self._backend is None:
            return self.original.batch_decode(sequences, clean_up_tokenization_spaces=False)
        return self._backend.decode_batch(sequences, skip_special_tokens=False)

    def checked_ids(self, value: Any, field: str, bytes_dtype: str, *, ignored: int | None = None) -> np.ndarray:
        """Token ids that a row brings with it."""
        try:
            ids = np.frombuffer(value, bytes_dtype) if isinstance(value, bytes) else np.asarray(value)
        except ValueError:
            ids = np.asarray(None)
        hint = " Check `token_encoding_type`." if isinstance(value, bytes) else ""
        if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            raise BadRow(f"The field `{field}` must be a list of token ids.{hint}")
        ids = ids.astype(np.int64)
        wrong = ids[((ids < 0) | (ids >= self.size)) & (ids != ignored)]
        if len(wrong):
            raise BadRow(
                f"The field `{field}` has the id {wrong[0]}, but the tokenizer has only {self.size} tokens. "
                f"Use the tokenizer that made the data.{hint}"
            )
        return ids
