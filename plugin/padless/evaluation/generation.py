"""Generating answers, so that a row's answer does not depend on its batch."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel, StoppingCriteriaList

from padless.config.evaluation import WHERE, EvaluationKeys
from padless.evaluation.questions import Question
from padless.model.hugging_face.caches import protect_cache_from_fsdp
from padless.model.patching import patched_attributes
from padless.util.errors import PadlessError, suggest, warn_once

# Options that padding and neighbours cannot affect.
_SAFE_IN_BATCHES = {
    *("num_beams", "length_penalty", "early_stopping", "min_new_tokens", "repetition_penalty", "use_cache"),
    *("eos_token_id", "pad_token_id", "suppress_tokens", "begin_suppress_tokens", "cache_implementation"),
}
_SET_ELSEWHERE = {
    "max_length": "use `max_new_tokens`, one level up",
    "max_new_tokens": "it belongs one level up",
    "stop_strings": "use `stop`, one level up",
    "num_return_sequences": "a row has one prediction",
    "return_dict_in_generate": "only the text is kept",
}


def check_options(keys: EvaluationKeys) -> None:
    known = [name for name in vars(GenerationConfig()) if not name.startswith("_")]
    for name in keys.generation_kwargs:
        if name not in known:
            raise PadlessError(f"`{WHERE}.generation_kwargs.{name}` is not a generation option. {suggest(name, known)}")
        if name in _SET_ELSEWHERE:
            raise PadlessError(f"Remove `{WHERE}.generation_kwargs.{name}`: {_SET_ELSEWHERE[name]}.")
    try:
        GenerationConfig(**keys.generation_kwargs)
    except (ValueError, TypeError) as error:
        raise PadlessError(f"In `{WHERE}.generation_kwargs`: {error}") from None


def batch_size_for(keys: EvaluationKeys) -> int:
    unsafe = sorted(name for name, value in keys.generation_kwargs.items() if value and name not in _SAFE_IN_BATCHES)
    if unsafe and keys.batch_size > 1:
        warn_once(f"With `{unsafe[0]}`, a batch would change the answers, so they are generated one at a time.")
    return 1 if unsafe else keys.batch_size


class Generator:
    def __init__(
        self, model: Any, tokenizer: Any, keys: EvaluationKeys, questions: Sequence[Question], *, is_sharded: bool
    ) -> None:
        self._model, self._tokenizer, self._stop, self._is_sharded = model, tokenizer, keys.stop, is_sharded
        self._inner = next(each for each in model.modules() if isinstance(each, PreTrainedModel))
        protect_cache_from_fsdp(self._inner)
        own = self._inner.generation_config
        # A chat's reply ends in the template's end-of-turn token, which need not be EOS.
        last_tokens = {question.response_tokens[-1] for question in questions if question.response_tokens}
        ends = {
            self._tokenizer.eos_token_id,
            *last_tokens.intersection(self._tokenizer.added_tokens_decoder),
            *_ids(own.eos_token_id),
        }
        # The model's own defaults are left out, since they often sample.
        defaults = {"eos_token_id": sorted(ends - {None}), "decoder_start_token_id": own.decoder_start_token_id}
        self._config = GenerationConfig(**{**defaults, **keys.generation_kwargs}, max_new_tokens=keys.max_new_tokens)
        self._ends = set(_ids(self._config.eos_token_id))

    def __call__(self, prompts: list[list[int]], device: torch.device) -> list[str]:
        width = max(map(len, prompts))
        # Padding repeats a row's first token, so that a repetition penalty sees no token that the row lacks.
        ids = torch.tensor([prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        first = 1 if self._inner.config.is_encoder_decoder else width

        def has_stopped(rows: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
            texts = map(self._decode, rows[:, first:].tolist())
            return torch.tensor([any(stop in text for stop in self._stop) for text in texts], device=rows.device)

        # transformers fills unset options from the model's own, which often sample.
        with patched_attributes((self._inner, "generation_config", GenerationConfig())):
            rows = self._model.generate(
                ids,
                attention_mask=mask,
                generation_config=self._config,
                pad_token_id=min(self._ends, default=0),
                stopping_criteria=StoppingCriteriaList([has_stopped] if self._stop else []),
                synced_gpus=self._is_sharded,
            )
        texts = map(self._decode, rows[:, first:].tolist())
        return [text[: min((text.index(stop) for stop in self._stop if stop in text), default=None)] for text in texts]

    def _decode(self, tokens: list[int]) -> str:
        end = next((place for place, token in enumerate(tokens) if token in self._ends), None)
        return self._tokenizer.decode(tokens[:end], skip_special_tokens=True, clean_up_tokenization_spaces=False)


def _ids(value: int | list[int] | None) -> list[int]:
    return [] if value is None else [value] if isinstance(value, int) else list(value)
