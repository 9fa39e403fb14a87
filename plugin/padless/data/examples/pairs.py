"""Telling the two answers of a preference row, and their prompt, from its fields."""

from typing import NamedTuple

import numpy as np

from padless.config.dataset import PreferenceConfig
from padless.data.examples.branches import common_length
from padless.data.examples.chats.reading import is_reply, read_conversation, read_message_list
from padless.data.examples.chats.turns import Conversation, Json, JsonObject, reply_indices
from padless.data.examples.schemas import (
    Content,
    LabelledTokens,
    PromptResponse,
    SchemaReader,
    chat_field_of,
    describe_fields,
)
from padless.data.examples.special_tokens import SpecialTokens
from padless.data.examples.tokenizer import Tokenizer, check_text
from padless.data.sources.rows import Fields
from padless.util.errors import BadRow, UnknownSchema
from padless.util.templates import Template, text_of

_SIDES = ("chosen", "rejected")
_OPENAI_SIDES = ("preferred_output", "non_preferred_output")
_OTHER_PROMPTS = ("question", "query", "input", "context", "problem")
_NAME_THEM = "Name its fields in `prompt_template`, `chosen_template` and `rejected_template`."

_Prompt = str | list[Json] | None  # Text, messages, or none where each answer holds the prompt.


class Answers(NamedTuple):
    """The two answers of a row. Each comes with the prompt, as a fine-tuning row would give it."""

    chosen: Content
    rejected: Content


class PairReader:
    """Reads a preference row in any schema that padless knows, or through the user's templates."""

    def __init__(self, config: PreferenceConfig, tokenizer: Tokenizer, *, has_chat_template: bool) -> None:
        self._tokenizer = tokenizer
        self._special_tokens = SpecialTokens(config.special_tokens, tokenizer, tokenizer.eos)
        self._schemas = SchemaReader(config, tokenizer, has_chat_template=has_chat_template)
        self._templates = (
            Template(config.chosen_template, "chosen_template") if config.chosen_template else None,
            Template(config.rejected_template, "rejected_template") if config.rejected_template else None,
        )

    def read(self, fields: Fields) -> Answers:
        """Returns the answers of a row. Raises `BadRow` if it has none, or they cannot be told from the prompt."""
        names = _SIDES
        if fields.get(_OPENAI_SIDES[0]) is not None:
            names = _OPENAI_SIDES
            if isinstance(fields.get("input"), dict):
                fields = {**fields, **fields["input"]}
        if not any(self._templates) and not any(name in fields for name in names):
            raise UnknownSchema(f"The row has {describe_fields(fields)}, but no `chosen` and `rejected`. {_NAME_THEM}")
        chosen = _read_answer(fields, names[0], self._templates[0])
        rejected = _read_answer(fields, names[1], self._templates[1])
        if _is_tokens(chosen) or _is_tokens(rejected):
            return self._from_tokens(fields, names)
        prompt = self._read_prompt(fields)
        if isinstance(chosen, str) and isinstance(rejected, str):
            if isinstance(prompt, str):
                return Answers(PromptResponse(prompt, chosen), PromptResponse(prompt, rejected))
            if prompt is None:
                return self._from_whole_texts(fields, [chosen, rejected])
        return _from_messages(fields, prompt, [_answer_messages(chosen), _answer_messages(rejected)], names)

    def unread_fields(self, fields: Fields, answers: Answers) -> list[str]:
        """Returns the fields that look as if they were meant to change what is trained, and do not."""
        if any(self._templates):  # The user has named the fields that matter.
            return []
        return self._schemas.unread_fields(fields, answers.chosen)

    def _read_prompt(self, fields: Fields) -> _Prompt:
        if self._schemas.prompt_template:
            return self._schemas.prompt_of(fields)
        if isinstance(fields.get("prompt"), list):
            return fields["prompt"]
        if chat_field := chat_field_of(fields):
            return read_message_list(fields[chat_field], chat_field)
        if fields.get("prompt") is not None:
            return self._schemas.prompt_of(fields)
        if fields.get("instruction") is None:
            return None
        alpaca = self._schemas.read_alpaca({**fields, "output": "."})
        if isinstance(alpaca, PromptResponse):
            return alpaca.prompt
        return [{"role": turn.role, "content": turn.text} for turn in alpaca.turns[:-1]]

    def _from_tokens(self, fields: Fields, names: tuple[str, str]) -> Answers:
        """Reads token ids, as compose-rl stores them. No EOS is added."""
        chosen, rejected = (self._schemas.token_ids(fields, name).tolist() for name in names)
        if fields.get("prompt") is None:
            return _after_common_beginning(chosen, rejected)
        prompt = self._schemas.token_ids(fields, "prompt").tolist()
        return Answers(_trained_from(len(prompt), prompt + chosen), _trained_from(len(prompt), prompt + rejected))

    def _from_whole_texts(self, fields: Fields, texts: list[str]) -> Answers:
        """Reads two texts that each begin with the prompt."""
        for name in _OTHER_PROMPTS:
            value = fields.get(name)
            if isinstance(value, str) and not all(value.strip() in text for text in texts):
                raise BadRow(f"The row has `{name}`, but no `prompt`. {_NAME_THEM}")
        if all(texts) and texts[0][0] != texts[1][0]:
            raise BadRow(f"The row has no `prompt`, and `chosen` and `rejected` have no common beginning. {_NAME_THEM}")
        eos = self._tokenizer.eos
        encoded = self._tokenizer.encode([self._special_tokens.in_whole_text(text) for text in texts])
        sides = [self._tokenizer.without_second_bos(tokens) for tokens in encoded]
        for text, tokens in zip(texts, sides, strict=True):
            if text and eos is not None and tokens[-1:] != [eos]:
                tokens.append(eos)
        return _after_common_beginning(*sides)


def _read_answer(fields: Fields, name: str, template: Template | None) -> Json:
    """Returns an answer as the row has it: text, a message, messages or token ids."""
    if template:
        return check_text(template.fill(fields))
    value = fields.get(name)
    if isinstance(value, list | dict | bytes | np.ndarray):
        return value
    return check_text(text_of(fields, name))


def _is_tokens(answer: object) -> bool:
    if isinstance(answer, list):
        return bool(answer) and type(answer[0]) is int
    return isinstance(answer, bytes | np.ndarray)


def _trained_from(start: int, tokens: list[int]) -> LabelledTokens:
    return LabelledTokens(tokens, np.arange(len(tokens)) >= start)


def _after_common_beginning(chosen: list[int], rejected: list[int]) -> Answers:
    """Takes what two sequences have in common as their prompt."""
    prompt_length = common_length(chosen, rejected)
    if chosen == rejected:  # They keep their last token, so that they are reported as equal, not as empty.
        prompt_length -= 1
    return Answers(_trained_from(prompt_length, chosen), _trained_from(prompt_length, rejected))


def _answer_messages(answer: str | JsonObject | list[Json]) -> list[Json]:
    if isinstance(answer, str) or not answer:
        return [{"role": "assistant", "content": answer or ""}]
    return [answer] if isinstance(answer, dict) else answer


def _from_messages(fields: Fields, prompt: _Prompt, sides: list[list[Json]], names: tuple[str, str]) -> Answers:
    if isinstance(prompt, list) and prompt:
        do_sides_hold_prompt = all(messages[0] == prompt[0] for messages in sides)
    else:
        do_sides_hold_prompt = not any(is_reply(messages[0]) for messages in sides)
    context = [] if do_sides_hold_prompt else _context_messages(prompt)
    chosen = read_conversation(context + sides[0], fields, names[0])
    rejected = read_conversation(context + sides[1], fields, names[1])
    if do_sides_hold_prompt:
        _untrain_shared_turns(chosen, rejected, names)
    if any(turn.weight not in (0, 1) for turn in chosen.turns + rejected.turns):
        raise BadRow("A turn of an answer has a weight other than 0 and 1. Weigh the whole pair, with `weight_field`.")
    return Answers(chosen, rejected)


def _context_messages(prompt: _Prompt) -> list[Json]:
    """Returns the prompt as messages, none of which is trained."""
    if not prompt:
        raise BadRow("The row has answers, but no `prompt`. Add it, or give each answer the messages before it.")
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return [{**message, "weight": 0} if is_reply(message) else message for message in prompt]


def _untrain_shared_turns(chosen: Conversation, rejected: Conversation, names: tuple[str, str]) -> None:
    """Takes the turns that two chats begin with as their prompt. Each keeps at least its last reply."""
    last_replies = [reply_indices(chat.turns)[-1] for chat in (chosen, rejected)]
    shared = min(common_length(chosen.turns, rejected.turns), *last_replies)
    if not (chosen.turns[shared].is_reply and rejected.turns[shared].is_reply):
        raise BadRow(
            f"`{names[0]}` and `{names[1]}` first differ in message {shared + 1}, which is not the assistant's. "
            "Give both the same prompt."
        )
    for turn in chosen.turns[:shared] + rejected.turns[:shared]:
        turn.weight = 0
