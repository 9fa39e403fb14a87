"""Documents to sequences of at most `max_seq_len`, in which every token but the first is trained."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from padless.config.dataset import TextConfig
from padless.data.examples.encoded import Encoded, RowLog, make_records
from padless.data.examples.encoder import Encoder
from padless.data.examples.tokenizer import Tokenizer, check_text
from padless.data.sources.rows import Block, Fields, Input, Row
from padless.data.sources.token_arrays import Boundary, DocumentBounds, TokenArray
from padless.util.errors import PadlessError
from padless.util.ranges import bounds_of, expand
from padless.util.templates import text_of


def split_documents(lengths: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The document, start and length of each piece.

    A last piece of one token would have no label, so it takes one more from the piece before.
    """
    document, nth = expand(-(-lengths // limit))
    starts = nth * limit
    starts[(nth > 0) & (lengths[document] - starts == 1)] -= 1
    is_last = np.append(document[1:] != document[:-1], True)[: len(document)]
    return document, starts, np.where(is_last, lengths[document], np.roll(starts, -1)) - starts


class TextEncoder(Encoder):
    config: TextConfig
    stored_name = "TextEncoder"

    def __init__(self, config: TextConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        for key, own in (("eos_token_id", tokenizer.eos), ("bos_token_id", tokenizer.bos)):
            given, override = getattr(config, key), f"override_{key}_mismatch_error"
            if None not in (given, own) and given != own and not getattr(config, override):
                raise PadlessError(
                    f"`{key}` is {given}, but the tokenizer's is {own}. If you mean it, set `{override}`."
                )
            if given is not None and given >= tokenizer.size:
                raise PadlessError(f"`{key}` is {given}, but the tokenizer has only {tokenizer.size} tokens.")
        self._eos = tokenizer.eos if config.eos_token_id is None else config.eos_token_id
        self._boundary = Boundary(self._eos) if config.bos_token_id is None else Boundary(config.bos_token_id, True)
        if self._eos is None and not config.mlm_probability:
            raise PadlessError("The tokenizer has no EOS token to end documents with. Set `eos_token_id`.")

    def blocks(self, source: Input) -> Iterator[Block]:
        if isinstance(source, TokenArray):
            for key in self.config.given("holdout", "preprocessing_fn"):
                raise PadlessError(f"`{key}` cannot apply to {source.name}, whose tokens are read in place. Remove it.")
            return source.document_blocks(self._boundary, self.tokenizer.size)
        return source.blocks()

    def encode(self, rows: Iterable[Row], file: int, name: str) -> Encoded:
        row_log = RowLog()
        rows = list(rows)
        if rows and isinstance(rows[0][1], DocumentBounds):
            bounds = rows[0][1]["bounds"]
            numbers = rows[0][0] + np.arange(len(bounds) - 1)
            row_log.counts["rows"] += len(numbers)
            return Encoded(self._cut(bounds, numbers, 0 * numbers, file, name, row_log), None, None, row_log)

        good = list(self.good_rows(rows, self._content, file, name, row_log))
        texts = iter(self.tokenizer.encode([content for _, _, content in good if isinstance(content, str)]))
        pieces: list[Any] = []
        documents = []  # The row of each, its start in the row's tokens, and its length.
        for row, _, content in good:
            if not len(content):
                row_log.note(file, row, "dropped", 0, "it is empty")
            elif isinstance(content, str):
                pieces.append(ids := next(texts))
                if self._eos is not None and ids[-1:] != [self._eos]:
                    ids.append(self._eos)
                documents.append((row, 0, len(ids)))
            else:
                pieces.append(content.tolist())
                edges = np.union1d([0, len(content)], self._boundary.cuts(content)).tolist()
                documents += [(row, start, end - start) for start, end in itertools.pairwise(edges)]
        numbers, starts, lengths = np.array(documents, np.int64).reshape(-1, 3).T
        tokens = np.fromiter(itertools.chain.from_iterable(pieces), self.tokenizer.dtype, lengths.sum())
        return Encoded(self._cut(bounds_of(lengths), numbers, starts, file, name, row_log), tokens, None, row_log)

    def _content(self, fields: Fields) -> str | np.ndarray:
        """A row's text, or its tokens. As in Foundry, text comes first."""
        name = self.config.text_field
        if name == "text" and not isinstance(fields.get(name), str):
            for ids in ("tokens", "input_ids"):
                if fields.get(ids) is not None:
                    return self.tokenizer.checked_ids(fields[ids], ids, self.config.token_encoding_type)
        text = check_text(text_of(fields, name))
        return text if text.strip() else np.empty(0, np.int64)

    def _cut(
        self, bounds: np.ndarray, rows: np.ndarray, starts: np.ndarray, file: int, name: str, row_log: RowLog
    ) -> np.ndarray:
        lengths, limit, policy = np.diff(bounds), self.config.max_seq_len, self.config.overlong
        row_log.counts["read"] += int(lengths.sum())
        if policy != "split":
            for long in np.flatnonzero(lengths > limit).tolist():
                row, length = int(rows[long]), int(lengths[long])
                if policy == "error":
                    raise self.too_long(name, row, length)
                lengths[long] = limit if policy == "truncate" else 0
                fate = "truncated" if policy == "truncate" else "dropped"
                reason = f"{length} tokens are over `max_seq_len` of {limit}"
                row_log.note(file, row, fate, length - int(lengths[long]), reason)
        document, start, sizes = split_documents(lengths, limit)
        row_log.counts["examples"] += int(np.count_nonzero(lengths))
        columns = {"offset": bounds[document] + start, "row": rows[document], "start": starts[document] + start}
        return make_records(row_log, length=sizes, trained=sizes - 1, file=file, **columns)
