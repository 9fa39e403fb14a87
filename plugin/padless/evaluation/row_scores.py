"""Each row's log-probabilities or rewards, in the files' order. Rows are read a few at a time, and none is stored."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from padless.batching.collators import PaddingFree
from padless.batching.distributed import all_finish_together, gather_objects, rank_and_world_size
from padless.batching.flat import Batch
from padless.batching.layout import LayoutOptions
from padless.batching.metadata import METADATA
from padless.batching.microbatches import Splitter
from padless.batching.rank_batches import make_batch
from padless.config.options import CollatorOptions
from padless.data.examples.encoded import Encoded, Example, join
from padless.data.examples.encoder import Encoder
from padless.data.sources.rows import Input, Row
from padless.data.sources.token_arrays import TokenArray
from padless.util.json_value import JsonValue

# Prefixes are shared among a rank's neighbouring rows: up to so many, or until they have so many tokens.
_ROWS_AT_ONCE, _TOKENS_AT_ONCE = 128, 1 << 16
_ROWS_TOKENISED_AT_ONCE = 8
Line = dict[str, JsonValue]


class RowScorer:
    """Scores the rows of files with one model. All ranks use theirs together, and each holds the whole model.

    Args:
        score: Returns a number for each sequence of a flat microbatch.
        options: What the model does with a flat row.
        microbatch_size: A microbatch computes up to this many times `max_seq_len` tokens.
        gives_rewards: Whether the numbers are rewards. Otherwise they are summed log-probabilities.
        counts_stop_token: Whether the token that ends an answer is part of its log-probability.
    """

    def __init__(
        self,
        score: Callable[[Batch], Tensor],
        options: LayoutOptions,
        microbatch_size: int,
        *,
        gives_rewards: bool,
        counts_stop_token: bool,
    ) -> None:
        self._score, self._options, self._microbatch_size = score, options, microbatch_size
        self._gives_rewards, self._counts_stop_token = gives_rewards, counts_stop_token

    def lines(self, encoder: Encoder, source: Input) -> Iterator[list[Line]]:
        """Yield the lines of a file, some at a time. Every rank gets them all."""
        rank, world_size = rank_and_world_size()
        rows = itertools.chain.from_iterable(block.rows() for block in encoder.blocks(source))
        # A token array gives many documents in the place of one row.
        while window := list(
            itertools.islice(rows, world_size * (1 if isinstance(source, TokenArray) else _ROWS_AT_ONCE))
        ):
            own_rows = window[len(window) * rank // world_size : len(window) * (rank + 1) // world_size]
            with all_finish_together():
                parts = _encoded_parts(own_rows, encoder, source)
                own_lines = [line for encoded in parts for line in self._lines_of(encoded, encoder, source)]
            yield [line for lines in gather_objects(own_lines) for line in lines]

    def _lines_of(self, encoded: Encoded, encoder: Encoder, source: Input) -> list[Line]:
        if isinstance(source, TokenArray):
            encoded.tokens = source.open().reshape(-1)
        sequences, row_numbers = [], []
        for row, example in zip(encoded.records["row"].tolist(), encoded.sequences(), strict=True):
            for sequence in example.sequences():
                sequences.append(sequence if self._counts_stop_token else _without_stop_tokens(sequence, encoder))
                row_numbers.append(row)
        names = ["reward"] if self._gives_rewards else ["logprob", "tokens"]
        by_row: dict[int, Line] = defaultdict(lambda: {name: [] for name in names})
        for row, sequence, score in zip(row_numbers, sequences, self._scores(sequences, encoder), strict=True):
            by_row[row][names[0]].append(score)
            if not self._gives_rewards:
                by_row[row]["tokens"].append(int(sequence.trained().sum()))
        for note in encoded.row_log.notes:
            by_row[note["row"]].update(fate=note["fate"], reason=note["reason"])
        return [{"file": source.name, "row": row, **by_row[row]} for row in sorted(by_row)]

    def _scores(self, sequences: Sequence[Example], encoder: Encoder) -> list[float]:
        if not sequences:
            return []
        collator = PaddingFree(CollatorOptions(name="padding_free"), encoder.tokenizer.original)
        # Weights and columns are no part of a score.
        batch = make_batch([Example(tokens, mask) for tokens, mask, *_ in sequences], [0] * len(sequences), collator)
        metadata = batch[METADATA]
        metadata.rank_loads, metadata.step = [], metadata.own_counts  # So no other rank is asked.
        split = Splitter(collator, encoder.config.max_seq_len, finds_prefixes=True)
        scores = torch.empty(len(sequences), dtype=torch.float64)
        for microbatch in split(batch, self._microbatch_size, self._options):
            if examples := microbatch[METADATA].examples:
                scores[examples] = self._score(microbatch).cpu().double()
        return scores.tolist()


def _encoded_parts(rows: list[Row], encoder: Encoder, source: Input) -> Iterator[Encoded]:
    """Tokenise rows, and yield them in parts whose sequences take a bounded amount of memory."""
    waiting, tokens = [], 0
    for first in range(0, len(rows), _ROWS_TOKENISED_AT_ONCE):
        waiting.append(encoder.encode(rows[first : first + _ROWS_TOKENISED_AT_ONCE], 0, source.name))
        tokens += int(waiting[-1].records["length"].sum()) + int(waiting[-1].forks["common"].sum())
        if tokens >= _TOKENS_AT_ONCE:
            yield join(waiting)
            waiting, tokens = [], 0
    if waiting:
        yield join(waiting)


def _without_stop_tokens(sequence: Example, encoder: Encoder) -> Example:
    """Leave out each special token that ends a run of targets."""
    stop_tokens = [token for token in (*encoder.tokenizer.special_ids, encoder.tokenizer.eos) if token is not None]
    is_trained = sequence.trained()
    ends_run = is_trained & ~np.append(is_trained[1:], False)
    return sequence._replace(mask=is_trained & ~(ends_run & np.isin(sequence.tokens, stop_tokens)))
