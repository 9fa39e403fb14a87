"""Documents to sequences of at most `max_seq_len`, in which every token but the first is trained."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from padless.config.dataset import TextConfig
from padless.data.examples.columns import as_bytes, for_targets, read_columns, share_out
from padless.data.examples.encoded import Encoded, RowLog, make_records
from padless.data.examples.encoder import Encoder
from padless.data.examples.special_tokens import SpecialTokens
from padless.data.examples.tokenizer import Tokenizer, check_text
from padless.data.sources.rows import Block, Fields, Input, Row
from padless.data.sources.token_arrays import Boundary, DocumentBounds, TokenArray
from padless.util.corrections import note_correction
from padless.util.errors import BadRow, PadlessError
from padless.util.ranges import bounds_of, expand
from padless.util.templates import text_of


def split_documents(lengths: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Splits documents into pieces of at most `limit` tokens, and returns the document, start and length of each.

    A last piece of one token would have no label, so it takes one more from the piece before.
    """
    documents, piece_numbers = expand(-(-lengths // limit))
    starts = piece_numbers * limit
    is_single_token = (piece_numbers > 0) & (lengths[documents] - starts == 1)
    starts[is_single_token] -= 1
    is_last = np.append(documents[1:] != documents[:-1], True)[: len(documents)]
    ends = np.where(is_last, lengths[documents], np.roll(starts, -1))
    return documents, starts, ends - starts


class TextEncoder(Encoder):
    """Encodes documents, as text or as tokens. An example is one document, or one piece of a long one."""

    config: TextConfig
    stored_name = "TextEncoder"

    def __init__(self, config: TextConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self._check_token_id("eos_token_id", config.eos_token_id, tokenizer.eos)
        self._check_token_id("bos_token_id", config.bos_token_id, tokenizer.bos)
        self._eos = tokenizer.eos if config.eos_token_id is None else config.eos_token_id
        self._boundary = Boundary(self._eos) if config.bos_token_id is None else Boundary(config.bos_token_id, True)
        if self._eos is None and not config.mlm_probability:
            raise PadlessError("The tokenizer has no EOS token to end documents with. Set `eos_token_id`.")
        self._special_tokens = SpecialTokens(config.special_tokens, tokenizer, self._eos)

    def _check_token_id(self, key: str, given: int | None, tokenizer_id: int | None) -> None:
        if given is None:
            return
        override = f"override_{key}_mismatch_error"
        if tokenizer_id not in (None, given) and not getattr(self.config, override):
            raise PadlessError(
                f"`{key}` is {given}, but the tokenizer's is {tokenizer_id}. If you mean it, set `{override}`."
            )
        if given >= self.tokenizer.size:
            raise PadlessError(f"`{key}` is {given}, but the tokenizer has only {self.tokenizer.size} tokens.")

    def blocks(self, source: Input) -> Iterator[Block]:
        if not isinstance(source, TokenArray):
            return source.blocks()
        if keys := self.config.given("holdout", "preprocessing_fn", "columns"):
            raise PadlessError(f"`{keys[0]}` cannot apply to {source.name}, whose tokens are read in place. Remove it.")
        return source.document_blocks(self._boundary, self.tokenizer.size)

    def is_read_as_before(self, fields: Fields, rules_version: int) -> bool:
        if not isinstance(fields, DocumentBounds):
            self._read_content(fields)
        return True

    def encode(self, rows: Iterable[Row], file: int, name: str) -> Encoded:
        rows = list(rows)
        if rows:
            first_row, first_fields = rows[0]
            if isinstance(first_fields, DocumentBounds):
                if first_fields.is_cut_by_list:
                    note_correction("documents end where the array's sidecar or index says")
                return self._encode_in_place(first_fields["bounds"], first_row, file, name)
        return self._encode_rows(rows, file, name)

    def _encode_in_place(self, bounds: np.ndarray, first_row: int, file: int, name: str) -> Encoded:
        """Makes records that point into a token array, in which each document counts as a row."""
        row_log = RowLog()
        rows = first_row + np.arange(len(bounds) - 1)
        row_log.counts["rows"] += len(rows)
        records = self._make_records(bounds, rows, np.zeros_like(rows), file, name, row_log)
        return Encoded(records, None, None, row_log)

    def _encode_rows(self, rows: list[Row], file: int, name: str) -> Encoded:
        row_log = RowLog()
        good_rows = list(self.good_rows(rows, self._read_content, file, name, row_log))
        tokenised = iter(self.tokenizer.encode([content for _, _, content in good_rows if isinstance(content, str)]))
        token_lists: list[list[int]] = []
        documents = []  # The row of each, its start in the row's tokens, and its length.
        columns_by_row = {}
        for row, fields, content in good_rows:
            if len(content) == 0:
                row_log.note(file, row, "dropped", 0, "it is empty")
                continue
            if isinstance(content, str):
                ids = self.tokenizer.without_second_bos(next(tokenised))
                if self._eos is not None and ids[-1:] != [self._eos]:
                    ids.append(self._eos)
                edges = [0, len(ids)]
            else:  # A row of tokens may hold several documents.
                ids, edges = content.tolist(), np.union1d([0, len(content)], self._boundary.cuts(content)).tolist()
            if self.config.columns:
                try:
                    (columns_by_row[row],) = share_out(
                        read_columns(fields, self.config.columns), [np.arange(len(ids)) > 0]
                    )
                except BadRow as fault:
                    self.refuse(fault, row, file, name, row_log)
                    continue
            token_lists.append(ids)
            documents += [(row, start, end - start) for start, end in itertools.pairwise(edges)]
        row_numbers, starts, lengths = np.array(documents, np.int64).reshape(-1, 3).T
        tokens = np.fromiter(itertools.chain.from_iterable(token_lists), self.tokenizer.dtype, lengths.sum())
        records = self._make_records(bounds_of(lengths), row_numbers, starts, file, name, row_log)
        pieces = records[["row", "start", "trained"]].tolist() if columns_by_row else []
        columns = [as_bytes([for_targets(columns_by_row[row], start, count)]) for row, start, count in pieces]
        return Encoded(records, tokens, None, row_log, columns=columns)

    def _read_content(self, fields: Fields) -> str | np.ndarray:
        """Returns a row's text, or its tokens. As in Foundry, text comes first."""
        text_field = self.config.text_field
        if text_field == "text" and not isinstance(fields.get(text_field), str):
            for name in ("tokens", "input_ids"):
                if fields.get(name) is not None:
                    return self.tokenizer.checked_ids(fields[name], name, self.config.token_encoding_type)
        text = check_text(text_of(fields, text_field))
        return self._special_tokens.in_document(text) if text.strip() else np.empty(0, np.int64)

    def _make_records(
        self, bounds: np.ndarray, rows: np.ndarray, starts: np.ndarray, file: int, name: str, row_log: RowLog
    ) -> np.ndarray:
        """Makes records of the documents between `bounds`, which begin at `starts` within their `rows`."""
        lengths = np.diff(bounds)
        row_log.counts["read"] += int(lengths.sum())
        if self.config.overlong != "split":
            for index in np.flatnonzero(lengths > self.config.max_seq_len).tolist():
                lengths[index] = self._shorten(int(lengths[index]), int(rows[index]), file, name, row_log)
        documents, piece_starts, piece_lengths = split_documents(lengths, self.config.max_seq_len)
        row_log.counts["examples"] += int(np.count_nonzero(lengths))
        return make_records(
            row_log,
            file=file,
            row=rows[documents],
            offset=bounds[documents] + piece_starts,
            start=starts[documents] + piece_starts,
            length=piece_lengths,
            trained=piece_lengths - 1,
        )

    def _shorten(self, length: int, row: int, file: int, name: str, row_log: RowLog) -> int:
        """Returns how many tokens `overlong` keeps of a document that is too long, and notes those that are lost."""
        limit = self.config.max_seq_len
        if self.config.overlong == "error":
            raise self.too_long(name, row, length)
        fate, kept = ("truncated", limit) if self.config.overlong == "truncate" else ("dropped", 0)
        row_log.note(file, row, fate, length - kept, f"{length} tokens are over `max_seq_len` of {limit}")
        return kept
