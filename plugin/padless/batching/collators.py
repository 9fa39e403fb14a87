"""Sequences to tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
import xxhash

from padless.batching.flat import Batch, flat_bounds
from padless.config.options import CollatorOptions
from padless.data.examples.encoded import Example
from padless.order.permutation import derive_key, scramble
from padless.util.errors import PadlessError
from padless.util.extensions import choose
from padless.util.labels import IGNORED
from padless.util.ranges import bounds_of

# Stands in where a rank has no sequence, since all ranks must run the model the same number of times.
_FILLER = Example(np.zeros(2, np.int64), np.array([False, True]))


class Collator(Protocol):
    def __call__(self, sequences: list[Example], epoch: int) -> tuple[Batch, list[int]]:
        """The batch, and the number of targets in each sequence."""


class PaddingFree:
    def __init__(self, options: CollatorOptions, tokenizer: Any) -> None:
        self._positions = np.arange(0)

    def __call__(self, sequences: list[Example], epoch: int) -> tuple[Batch, list[int]]:
        pieces, masks, *_ = zip(*sequences, strict=True)
        lengths = list(map(len, pieces))
        if max(lengths) > len(self._positions):
            self._positions = np.arange(2 * max(lengths))
        tokens = np.concatenate(pieces, dtype=np.int64, casting="unsafe")[None]
        positions = np.concatenate([self._positions[:length] for length in lengths])[None]
        if masks[0] is None:
            is_trained, targets = positions > 0, [length - 1 for length in lengths]
        else:
            is_trained, targets = np.concatenate(masks), [int(np.count_nonzero(mask)) for mask in masks]
        batch = flat_bounds(lengths)
        batch["input_ids"], batch["position_ids"] = torch.from_numpy(tokens), torch.from_numpy(positions)
        batch["labels"] = torch.from_numpy(np.where(is_trained, tokens, IGNORED))
        return batch, targets


class Padded:
    """A row for each sequence. What is padding follows from lengths, never from ids, since pad may be EOS."""

    def __init__(self, options: CollatorOptions, tokenizer: Any) -> None:
        self._options, self._tokenizer = options, tokenizer
        self._pad = next((each for each in (tokenizer.pad_token_id, tokenizer.eos_token_id) if each is not None), 0)
        self._is_left = tokenizer.padding_side == "left" and not options.mlm_probability
        self._special = np.array(tokenizer.all_special_ids)
        if options.mlm_probability and tokenizer.mask_token_id is None:
            raise PadlessError("`mlm_probability` needs a tokenizer with a mask token. Use the model's own.")

    def __call__(self, sequences: list[Example], epoch: int) -> tuple[Batch, list[int]]:
        if self._options.is_encoder_decoder:
            batch = self._encoder_decoder(sequences)
        elif self._options.mlm_probability:
            inputs, labels = zip(*(self._masked(each.tokens, epoch) for each in sequences), strict=True)
            batch = self._inputs(inputs, labels)
        else:
            labels = tuple(map(_labels, sequences))
            batch = self._inputs([each.tokens for each in sequences], labels)
            batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
            batch["sequence_id"] = batch["attention_mask"] - 1  # MPT needs it under `attn_uses_sequence_id`.
        return batch, (batch["labels"] != IGNORED).sum(1).tolist()

    def _inputs(self, tokens: Any, labels: Any) -> Batch:
        return {
            "input_ids": _rows(tokens, self._pad, self._is_left),
            "attention_mask": _rows([np.ones(len(each)) for each in tokens], 0, self._is_left),
            "labels": _rows(labels, IGNORED, self._is_left and not self._options.is_encoder_decoder),
        }

    def _encoder_decoder(self, sequences: list[Example]) -> Batch:
        targets = [each.tokens[each.trained()].astype(np.int64) for each in sequences]
        batch = self._inputs([each.tokens[~each.trained()] for each in sequences], targets)
        # As in Foundry, the decoder starts from the pad token.
        batch["decoder_input_ids"] = _rows([np.append(self._pad, each[:-1]) for each in targets], self._pad, False)
        batch["decoder_attention_mask"] = (batch["labels"] != IGNORED).long()
        return batch

    def _masked(self, tokens: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """BERT's recipe. The draws follow from seed, epoch and tokens, so a resumed run masks as the unbroken one."""
        tokens = tokens.astype(np.int64)
        key = derive_key("mask", self._options.seed, epoch, xxhash.xxh3_64_hexdigest(tokens.tobytes()))
        draws = scramble(np.arange(3 * len(tokens), dtype=np.uint64) + key).reshape(3, -1) / 2.0**64
        chance = draws[0] + np.isin(tokens, self._special)
        is_chosen = (chance < (self._options.mlm_probability or 0)) | (chance == chance.min())
        other = np.where(draws[1] < 0.9, (draws[2] * len(self._tokenizer)).astype(np.int64), tokens)
        hidden = np.where(draws[1] < 0.8, self._tokenizer.mask_token_id, other)
        return np.where(is_chosen, hidden, tokens), np.where(is_chosen, tokens, IGNORED)


def _labels(sequence: Example) -> np.ndarray:
    return np.where(sequence.trained(), sequence.tokens.astype(np.int64), IGNORED)


def _rows(rows: Any, fill: int, is_left: bool) -> torch.Tensor:
    table = np.full((len(rows), max(map(len, rows))), fill, np.int64)
    for line, row in zip(table, rows, strict=True):
        line[slice(len(line) - len(row), None) if is_left else slice(len(row))] = row
    return torch.from_numpy(table)


class Plugged:
    """Another package's collator, which takes examples as transformers' collators do."""

    def __init__(self, factory: Callable[[Any], Callable[..., Any]], options: CollatorOptions, tokenizer: Any) -> None:
        self._collate, self._name = factory(tokenizer), options.name
        self._is_causal = options.is_causal
        self._makes_one_row = len(self._batch([_FILLER, _FILLER])["input_ids"]) == 1

    def _batch(self, sequences: list[Example]) -> Batch:
        examples = [{"input_ids": each.tokens.tolist(), "labels": _labels(each).tolist()} for each in sequences]
        return dict(self._collate(examples))

    def __call__(self, sequences: list[Example], epoch: int) -> tuple[Batch, list[int]]:
        batch, lengths = self._batch(sequences), [len(each.tokens) for each in sequences]
        is_target = (batch["labels"] != IGNORED).numpy()
        if not self._makes_one_row:
            return batch, is_target[:, int(self._is_causal) :].sum(1).tolist()
        starts = bounds_of(lengths)[:-1]
        if is_target.shape != (1, sum(lengths)) or is_target[0, starts].any():
            raise PadlessError(
                f"The collator `{self._name}` must lay sequences end to end, with -100 on each first label."
            )
        return {**batch, **flat_bounds(lengths)}, np.add.reduceat(is_target[0], starts, dtype=np.int64).tolist()


BUILT_IN = {"padding_free": PaddingFree, "padded": Padded}


def collator_factory(name: str) -> Callable[[CollatorOptions, Any], Collator]:
    chosen = choose("collator", name, BUILT_IN)
    return chosen if name in BUILT_IN else partial(Plugged, chosen)


def filler(collator: Collator) -> Batch:
    batch, _ = collator([_FILLER], 0)
    return {**batch, "labels": torch.full_like(batch["labels"], IGNORED)}
