"""Collators, which turn examples of one sequence each into a batch of tensors."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol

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

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A collator in transformers' style takes a dict of `input_ids` and `labels` for each sequence.
_TransformersCollator = Callable[[list[dict[str, list[int]]]], Mapping[str, object]]

# This stands in where a rank has no sequence, since all ranks must run the model the same number of times.
_FILLER = Example(np.zeros(2, np.int64), np.array([False, True]))


class Collator(Protocol):
    """Turns examples of one sequence each into a batch."""

    def __call__(self, examples: list[Example], epoch: int) -> tuple[Batch, list[int]]:
        """Return the batch, and the number of targets in each example."""


class PaddingFree:
    """Lays the sequences end to end in one flat row."""

    def __init__(self, options: CollatorOptions, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._positions = np.arange(0)  # Each sequence's positions are a slice of this, which grows as needed.

    def __call__(self, examples: list[Example], epoch: int) -> tuple[Batch, list[int]]:
        sequences, masks, *_ = zip(*examples, strict=True)
        lengths = list(map(len, sequences))
        if max(lengths) > len(self._positions):
            self._positions = np.arange(2 * max(lengths))
        tokens = np.concatenate(sequences, dtype=np.int64, casting="unsafe")[None]
        positions = np.concatenate([self._positions[:length] for length in lengths])[None]
        if masks[0] is None:
            is_trained = positions > 0
            target_counts = [length - 1 for length in lengths]
        else:
            is_trained = np.concatenate(masks)
            target_counts = [int(np.count_nonzero(mask)) for mask in masks]
        batch = flat_bounds(lengths)
        batch["input_ids"] = torch.from_numpy(tokens)
        batch["position_ids"] = torch.from_numpy(positions)
        batch["labels"] = torch.from_numpy(np.where(is_trained, tokens, IGNORED))
        return batch, target_counts


class Padded:
    """Gives each sequence a row. What is padding follows from lengths, never from ids, since pad may be EOS."""

    def __init__(self, options: CollatorOptions, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._options = options
        self._tokenizer = tokenizer
        self._pad_id = _pad_id(tokenizer)
        self._pads_left = tokenizer.padding_side == "left" and not options.mlm_probability
        self._special_ids = np.array(tokenizer.all_special_ids)
        if options.mlm_probability and tokenizer.mask_token_id is None:
            raise PadlessError("`mlm_probability` needs a tokenizer with a mask token. Use the model's own.")

    def __call__(self, examples: list[Example], epoch: int) -> tuple[Batch, list[int]]:
        if self._options.is_encoder_decoder:
            batch = self._encoder_decoder_batch(examples)
        elif self._options.mlm_probability:
            batch = self._masked_batch(examples, epoch)
        else:
            batch = self._causal_batch(examples)
        return batch, (batch["labels"] != IGNORED).sum(1).tolist()

    def _padded_batch(self, inputs: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> Batch:
        pads_labels_left = self._pads_left and not self._options.is_encoder_decoder
        return {
            "input_ids": _pad(inputs, self._pad_id, on_left=self._pads_left),
            "attention_mask": _pad([np.ones(len(tokens)) for tokens in inputs], 0, on_left=self._pads_left),
            "labels": _pad(labels, IGNORED, on_left=pads_labels_left),
        }

    def _causal_batch(self, examples: list[Example]) -> Batch:
        batch = self._padded_batch([example.tokens for example in examples], list(map(_labels, examples)))
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
        batch["sequence_id"] = batch["attention_mask"] - 1  # MPT needs it under `attn_uses_sequence_id`.
        return batch

    def _encoder_decoder_batch(self, examples: list[Example]) -> Batch:
        contexts = [example.tokens[~example.trained()] for example in examples]
        targets = [example.tokens[example.trained()].astype(np.int64) for example in examples]
        batch = self._padded_batch(contexts, targets)
        # As in Foundry, the decoder starts from the pad token.
        decoder_inputs = [np.append(self._pad_id, tokens[:-1]) for tokens in targets]
        batch["decoder_input_ids"] = _pad(decoder_inputs, self._pad_id, on_left=False)
        batch["decoder_attention_mask"] = (batch["labels"] != IGNORED).long()
        return batch

    def _masked_batch(self, examples: list[Example], epoch: int) -> Batch:
        inputs, labels = zip(*(self._mask_tokens(example.tokens, epoch) for example in examples), strict=True)
        return self._padded_batch(inputs, labels)

    def _mask_tokens(self, tokens: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the inputs and the labels of one sequence, masked by BERT's recipe.

        The draws follow from the seed, the epoch and the tokens, so a resumed run masks as an unbroken one does.
        """
        tokens = tokens.astype(np.int64)
        key = derive_key("mask", self._options.seed, epoch, xxhash.xxh3_64_hexdigest(tokens.tobytes()))
        draws = scramble(np.arange(3 * len(tokens), dtype=np.uint64) + key).reshape(3, -1) / 2.0**64
        choice_draws, action_draws, token_draws = draws
        # Special tokens come last. The lowest draw is always chosen, so that every sequence has a target.
        choice_draws = choice_draws + np.isin(tokens, self._special_ids)
        is_chosen = (choice_draws < (self._options.mlm_probability or 0)) | (choice_draws == choice_draws.min())
        # Of the chosen tokens, 80% become the mask token, 10% become a random token, and 10% stay.
        random_tokens = (token_draws * len(self._tokenizer)).astype(np.int64)
        random_or_same = np.where(action_draws < 0.9, random_tokens, tokens)
        replacements = np.where(action_draws < 0.8, self._tokenizer.mask_token_id, random_or_same)
        return np.where(is_chosen, replacements, tokens), np.where(is_chosen, tokens, IGNORED)


def _pad_id(tokenizer: "PreTrainedTokenizerBase") -> int:
    for token_id in (tokenizer.pad_token_id, tokenizer.eos_token_id):
        if token_id is not None:
            return token_id
    return 0


def _labels(example: Example) -> np.ndarray:
    return np.where(example.trained(), example.tokens.astype(np.int64), IGNORED)


def _pad(sequences: Sequence[np.ndarray], fill: int, *, on_left: bool) -> torch.Tensor:
    width = max(map(len, sequences))
    rows = np.full((len(sequences), width), fill, np.int64)
    for row, sequence in zip(rows, sequences, strict=True):
        if on_left:
            row[width - len(sequence) :] = sequence
        else:
            row[: len(sequence)] = sequence
    return torch.from_numpy(rows)


class ThirdParty:
    """Adapts another package's collator, which takes its examples as transformers' collators do."""

    def __init__(
        self,
        factory: Callable[["PreTrainedTokenizerBase"], _TransformersCollator],
        options: CollatorOptions,
        tokenizer: "PreTrainedTokenizerBase",
    ) -> None:
        self._collate = factory(tokenizer)
        self._name = options.name
        self._is_causal = options.is_causal
        self._makes_one_row = len(self._batch([_FILLER, _FILLER])["input_ids"]) == 1

    def _batch(self, examples: list[Example]) -> Batch:
        features = [{"input_ids": example.tokens.tolist(), "labels": _labels(example).tolist()} for example in examples]
        return dict(self._collate(features))

    def __call__(self, examples: list[Example], epoch: int) -> tuple[Batch, list[int]]:
        batch = self._batch(examples)
        is_target = (batch["labels"] != IGNORED).numpy()
        if not self._makes_one_row:
            first_predicted = 1 if self._is_causal else 0
            return batch, is_target[:, first_predicted:].sum(1).tolist()
        lengths = [len(example.tokens) for example in examples]
        starts = bounds_of(lengths)[:-1]
        if is_target.shape != (1, sum(lengths)) or is_target[0, starts].any():
            raise PadlessError(
                f"The collator `{self._name}` must lay sequences end to end, with -100 on each first label."
            )
        target_counts = np.add.reduceat(is_target[0], starts, dtype=np.int64).tolist()
        return {**batch, **flat_bounds(lengths)}, target_counts


BUILT_IN = {"padding_free": PaddingFree, "padded": Padded}


def collator_factory(name: str) -> Callable[[CollatorOptions, "PreTrainedTokenizerBase"], Collator]:
    """Return what makes the collator of this name, which is built in or comes from another package's entry point."""
    factory = choose("collator", name, BUILT_IN, takes=["tokenizer"])
    return factory if name in BUILT_IN else partial(ThirdParty, factory)


def filler(collator: Collator) -> Batch:
    """Return a tiny batch without targets, for a rank that must run the model and has no sequence."""
    batch, _ = collator([_FILLER], 0)
    return {**batch, "labels": torch.full_like(batch["labels"], IGNORED)}
