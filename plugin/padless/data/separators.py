"""Refuses concatenated tokens whose documents are separated by another token than the one that they are cut at."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from padless.config.dataset import DatasetConfig, TextConfig
from padless.data.examples.tokenizer import Tokenizer
from padless.data.sources.files import DataFile
from padless.data.sources.mds import MdsFolder
from padless.data.sources.rows import Input
from padless.data.sources.token_arrays import TokenArray
from padless.util.disk import digest, remembered
from padless.util.errors import BadRow, PadlessError

_TOKEN_FIELDS = ("tokens", "input_ids")
# This many tokens of a source are searched for a separator, from the beginning of each input.
_SAMPLE_TOKENS = 1 << 21
_MIN_SAMPLE_TOKENS_PER_INPUT = 1 << 16
# Once one is seen, this many tokens of that input are searched for the token that would clear it.
_MAX_TOKENS = 1 << 24
_USUAL_SEPARATOR = re.compile(r"end.?of.?(text|sentence)|eo[sd]|</s>|\[sep\]", re.IGNORECASE)


def check_separators(config: DatasetConfig, tokenizer: Tokenizer, inputs: Sequence[Input]) -> None:
    """Raise an error if an input never has the token that ends a document, but has another special one within."""
    if not isinstance(config, TextConfig) or config.preprocessing_fn:  # The function may change the tokens.
        return
    if config.override_eos_token_id_mismatch_error or config.override_bos_token_id_mismatch_error:
        return
    choices = (config.bos_token_id, config.eos_token_id, tokenizer.eos)
    boundary = next((token for token in choices if token is not None), None)
    if boundary is None:
        return
    original = tokenizer.original
    special_ids = {*tokenizer.special_ids, *original.all_special_ids} - {original.mask_token_id}
    if not _USUAL_SEPARATOR.search(str(original.unk_token)):  # Some tokenizers have their separator as `unk_token`.
        special_ids.discard(original.unk_token_id)
    sample_size = max(_SAMPLE_TOKENS // len(inputs), _MIN_SAMPLE_TOKENS_PER_INPUT)
    for source in inputs:
        if _is_known_to_be_text(source):
            continue
        search = partial(_separators, _token_rows(source, config, tokenizer), boundary, special_ids, sample_size)
        separators = []
        with contextlib.suppress(PadlessError):  # Whoever reads the input reports its faults.
            if isinstance(source, MdsFolder) and source.remote:  # The search downloads a shard.
                key = [source.name, source.identity, source.content, boundary, sorted(special_ids)]
                memo = config.cache / "digests" / f"{digest([*key, config.token_encoding_type])}.json"
                separators = remembered(memo, search)
            else:
                separators = search()
        if separators:
            raise _error(source, tokenizer, boundary, separators)


def _is_known_to_be_text(source: Input) -> bool:
    if isinstance(source, MdsFolder):
        return set(source.shards[0].get("column_names", _TOKEN_FIELDS)).isdisjoint(_TOKEN_FIELDS)
    return isinstance(source, DataFile) and source.format in ("text", "csv", "tsv")


def _token_rows(source: Input, config: TextConfig, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Yield an input's rows of tokens. There are none if it holds text, or if a file lists its documents."""
    if isinstance(source, TokenArray):
        if source.document_list is None:
            array = source.open()
            yield from array if array.ndim == 2 else [array[:_MAX_TOKENS]]
        return
    for block in source.blocks():
        for _, fields in block.rows():
            if isinstance(fields, BadRow):
                continue
            names = [name for name in _TOKEN_FIELDS if fields.get(name) is not None]
            if config.text_field != "text" or isinstance(fields.get("text"), str) or not names:
                return
            with contextlib.suppress(BadRow):
                yield tokenizer.checked_ids(fields[names[0]], names[0], config.token_encoding_type)


def _separators(rows: Iterable[np.ndarray], boundary: int, special_ids: set[int], sample_size: int) -> list[int]:
    """Return the special tokens that stand between ordinary ones, the commonest first, unless `boundary` is there."""
    counts: Counter[int] = Counter()
    wanted = list(special_ids)
    tokens_seen = 0
    for tokens in rows:
        if boundary in tokens[:sample_size] or boundary in tokens:  # The first test spares reading a whole array.
            return []
        is_ordinary = ~np.isin(tokens, wanted)
        if is_ordinary.any():  # Special tokens at a row's ends, such as padding, separate nothing.
            inner = slice(is_ordinary.argmax(), len(tokens) - is_ordinary[::-1].argmax())
            counts.update(tokens[inner][~is_ordinary[inner]].tolist())
        tokens_seen += len(tokens)
        if tokens_seen >= (_MAX_TOKENS if counts else sample_size):
            break
    return [token for token, _ in counts.most_common()]


def _error(source: Input, tokenizer: Tokenizer, boundary: int, separators: list[int]) -> PadlessError:
    spell = tokenizer.original.convert_ids_to_tokens
    usual = [token for token in separators if _USUAL_SEPARATOR.search(spell(token))]
    separator = (usual or separators)[0]
    remedy = f"Set `eos_token_id: {separator}`"
    if separator != tokenizer.eos:
        remedy += ", with `override_eos_token_id_mismatch_error: true`"
    if separator == tokenizer.bos:
        remedy += f". Or set `bos_token_id: {separator}`, if it begins each document"
    return PadlessError(
        f"{source.name} has no {spell(boundary)} (id {boundary}) to cut documents at, but has {spell(separator)} (id "
        f"{separator}) between other tokens, so its documents would be trained as one. {remedy}. If that token "
        "separates nothing, set only `override_eos_token_id_mismatch_error: true`."
    )
