"""Generating answers, so that a row's answer does not depend on its batch."""

from collections.abc import Sequence

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase, StoppingCriteriaList

from padless.config.evaluation import CALLBACK_NAME, EvaluationKeys
from padless.evaluation.questions import Question
from padless.model.hugging_face.caches import protect_cache_from_fsdp
from padless.model.patching import patched_attributes
from padless.util.errors import PadlessError, suggest, warn_once

# Options that padding and neighbours cannot affect.
_SAFE_IN_BATCHES = {
    "num_beams",
    "length_penalty",
    "early_stopping",
    "min_new_tokens",
    "repetition_penalty",
    "use_cache",
    "eos_token_id",
    "pad_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
    "cache_implementation",
}
_SET_ELSEWHERE = {
    "max_length": "use `max_new_tokens`, one level up",
    "max_new_tokens": "it belongs one level up",
    "stop_strings": "use `stop`, one level up",
    "num_return_sequences": "a row has one prediction",
    "return_dict_in_generate": "only the text is kept",
}


def check_options(keys: EvaluationKeys) -> None:
    """Refuse `generation_kwargs` that transformers does not take, or that other keys set."""
    known = [name for name in vars(GenerationConfig()) if not name.startswith("_")]
    for name in keys.generation_kwargs:
        if name not in known:
            raise PadlessError(
                f"`{CALLBACK_NAME}.generation_kwargs.{name}` is not a generation option. {suggest(name, known)}"
            )
        if name in _SET_ELSEWHERE:
            raise PadlessError(f"Remove `{CALLBACK_NAME}.generation_kwargs.{name}`: {_SET_ELSEWHERE[name]}.")
    try:
        GenerationConfig(**keys.generation_kwargs)
    except (ValueError, TypeError) as error:
        raise PadlessError(f"In `{CALLBACK_NAME}.generation_kwargs`: {error}") from None


def batch_size_for(keys: EvaluationKeys) -> int:
    """Return `batch_size`, or 1 if a generation option would make an answer depend on its batch."""
    unsafe = sorted(name for name, value in keys.generation_kwargs.items() if value and name not in _SAFE_IN_BATCHES)
    if unsafe and keys.batch_size > 1:
        warn_once(f"With `{unsafe[0]}`, a batch would change the answers, so they are generated one at a time.")
    return 1 if unsafe else keys.batch_size


class Generator:
    """A generator answers batches of prompts. The model is one of transformers, or a wrapper with `generate`."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        keys: EvaluationKeys,
        questions: Sequence[Question],
        *,
        is_sharded: bool,
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._stop_strings = keys.stop
        self._is_sharded = is_sharded
        self._inner = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
        protect_cache_from_fsdp(self._inner)

        model_defaults = self._inner.generation_config
        # A chat's reply ends in the template's end-of-turn token, which need not be EOS.
        last_tokens = {question.response_tokens[-1] for question in questions if question.response_tokens}
        end_tokens = last_tokens.intersection(tokenizer.added_tokens_decoder)
        end_tokens.update(_as_list(tokenizer.eos_token_id), _as_list(model_defaults.eos_token_id))
        # The model's other defaults are left out, since they often sample.
        defaults = {"eos_token_id": sorted(end_tokens), "decoder_start_token_id": model_defaults.decoder_start_token_id}
        self._config = GenerationConfig(**{**defaults, **keys.generation_kwargs}, max_new_tokens=keys.max_new_tokens)
        self._end_tokens = set(_as_list(self._config.eos_token_id))

    def __call__(self, prompts: list[list[int]], device: torch.device) -> list[str]:
        """Return the answer to each prompt, without its end token or stop string."""
        width = max(map(len, prompts))
        # Padding repeats a row's first token, so that a repetition penalty sees no token that the row lacks.
        input_ids = torch.tensor([prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        answer_start = 1 if self._inner.config.is_encoder_decoder else width

        def answers_in(sequences: torch.Tensor) -> list[str]:
            return [self._decode(tokens) for tokens in sequences[:, answer_start:].tolist()]

        def has_stopped(sequences: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
            stopped = [self._first_stop(answer) is not None for answer in answers_in(sequences)]
            return torch.tensor(stopped, device=sequences.device)

        # transformers fills unset options from the model's own, which often sample.
        with patched_attributes((self._inner, "generation_config", GenerationConfig())):
            sequences = self._model.generate(
                input_ids,
                attention_mask=mask,
                generation_config=self._config,
                pad_token_id=min(self._end_tokens, default=0),
                stopping_criteria=StoppingCriteriaList([has_stopped] if self._stop_strings else []),
                synced_gpus=self._is_sharded,
            )
        return [answer[: self._first_stop(answer)] for answer in answers_in(sequences)]

    def _first_stop(self, text: str) -> int | None:
        """Return where the first stop string begins in the text, if any does."""
        return min((text.index(stop) for stop in self._stop_strings if stop in text), default=None)

    def _decode(self, tokens: list[int]) -> str:
        """Decode the tokens before the first end token."""
        end = next((index for index, token in enumerate(tokens) if token in self._end_tokens), None)
        return self._tokenizer.decode(tokens[:end], skip_special_tokens=True, clean_up_tokenization_spaces=False)


def _as_list(token_ids: int | list[int] | None) -> list[int]:
    if token_ids is None:
        return []
    if isinstance(token_ids, int):
        return [token_ids]
    return [token for token in token_ids if token is not None]
