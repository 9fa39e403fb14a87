"""Telling the two answers of a preference row, and their prompt, from its fields."""

import copy
from typing import NamedTuple

import numpy as np

from padless.config.dataset import PreferenceConfig
from padless.data.examples.branches import common_length
from padless.data.examples.chats.reading import CHAT_FIELDS
from padless.data.examples.chats.turns import Conversation, Json, reply_indices
from padless.data.examples.messages import (
    Messages,
    are_same,
    as_messages,
    holds_prompt,
    messages_in,
    other_prompt,
    role_of,
    text_in,
    with_request,
)
from padless.data.examples.schemas import (
    Content,
    LabelledTokens,
    Prompt,
    PromptResponse,
    SchemaReader,
    chat_field_of,
    describe_fields,
    is_token_ids,
)
from padless.data.examples.special_tokens import SpecialTokens
from padless.data.examples.tokenizer import Tokenizer, check_text
from padless.data.sources.rows import Fields
from padless.util.corrections import note_correction
from padless.util.errors import BadRow, UnknownSchema
from padless.util.templates import Template, text_of

_SIDES = ("chosen", "rejected")
_OPENAI_SIDES = ("preferred_output", "non_preferred_output")
_OTHER_PROMPTS = ("question", "query", "input", "context", "problem")
_NAME_THEM = "Name its fields in `prompt_template`, `chosen_template` and `rejected_template`."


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
        kept, names = self._with_both_answers(self._schemas.rules.without_ignored(fields))
        chosen = _read_answer(kept, names[0], self._templates[0])
        rejected = _read_answer(kept, names[1], self._templates[1])
        prompt = None
        if is_token_ids(chosen) or is_token_ids(rejected):
            answers = self._from_tokens(kept, names)
        else:
            prompt = self._read_prompt(kept)
            answers = self._from_prompt(kept, prompt, [chosen, rejected], names)
        self._schemas.check_fields(fields, answers.chosen, prompt.also_read if prompt else ())
        return answers

    def _with_both_answers(self, fields: Fields) -> tuple[Fields, tuple[str, str]]:
        """Returns the row with each answer in a field of its own, and the names of the two."""
        if fields.get(_OPENAI_SIDES[0]) is not None:
            if isinstance(fields.get("input"), dict):
                fields = {**fields, **fields["input"]}
            return self._schemas.rules.without_ignored(fields), _OPENAI_SIDES
        if any(self._templates) or any(fields.get(name) is not None for name in _SIDES):
            return fields, _SIDES
        # ms-swift gives a fine-tuning row, with the rejected answer beside it.
        chat_field = chat_field_of(fields)
        if chat_field and fields.get("rejected_messages"):
            return fields, (chat_field, "rejected_messages")
        if fields.get("rejected_response") is not None:
            for name in ("chosen_response", "response"):
                if fields.get(name) is not None:
                    return fields, (name, "rejected_response")
            if chat_field:
                return _with_last_answer_apart(fields, chat_field), ("chosen", "rejected_response")
        if any(name in fields for name in _SIDES):
            return fields, _SIDES
        raise UnknownSchema(f"The row has {describe_fields(fields)}, but no `chosen` and `rejected`. {_NAME_THEM}")

    def _read_prompt(self, fields: Fields) -> Prompt | None:
        if isinstance(fields.get("prompt"), list) and not self._schemas.prompt_template:
            # Beside it, `messages` is commonly the chosen chat.
            return Prompt(messages_in(fields["prompt"], "prompt") or [], "prompt")
        return self._schemas.read_prompt(fields)

    def _from_prompt(
        self, fields: Fields, prompt: Prompt | None, sides: list[str | Messages], names: tuple[str, str]
    ) -> Answers:
        texts = [side for side in sides if isinstance(side, str)]
        if len(texts) == len(sides):
            if prompt is None:
                return self._from_whole_texts(fields, texts)
            if isinstance(prompt.value, str):
                return Answers(*(PromptResponse(prompt.value, text) for text in _without_echo(prompt.value, texts)))
        answers = [as_messages(side, "assistant") for side in sides]
        prompt = _prompt_to_add(fields, prompt, answers, names)
        if prompt is None:
            chats = [self._schemas.read_chat(side, fields, name) for side, name in zip(answers, names, strict=True)]
        else:
            read = self._schemas.read_answered
            chats = [read(prompt, side, fields, name) for side, name in zip(answers, names, strict=True)]
        chosen, rejected = chats
        if prompt is None or any(role_of(side[0]) in ("system", "user") for side in answers):
            _untrain_shared_turns(chosen, rejected, names)
        if any(turn.weight not in (0, 1) for turn in chosen.turns + rejected.turns):
            raise BadRow(
                "A turn of an answer has a weight other than 0 and 1. Weigh the whole pair, with `weight_field`."
            )
        return Answers(chosen, rejected)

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
    """Returns an answer as the row has it: text, messages or token ids."""
    if template:
        return check_text(template.fill(fields))
    value = fields.get(name)
    if is_token_ids(value):
        return value
    messages = messages_in(value, name)
    return check_text(text_of(fields, name)) if messages is None else messages


def _trained_from(start: int, tokens: list[int]) -> LabelledTokens:
    return LabelledTokens(tokens, np.arange(len(tokens)) >= start)


def _after_common_beginning(chosen: list[int], rejected: list[int]) -> Answers:
    """Takes what two sequences have in common as their prompt."""
    prompt_length = common_length(chosen, rejected)
    if chosen == rejected:  # They keep their last token, so that they are reported as equal, not as empty.
        prompt_length -= 1
    return Answers(_trained_from(prompt_length, chosen), _trained_from(prompt_length, rejected))


def _with_last_answer_apart(fields: Fields, chat_field: str) -> Fields:
    """Returns the row with all that follows the user's last turn as `chosen`."""
    messages = messages_in(fields[chat_field], chat_field) or []
    requests = [index for index, message in enumerate(messages) if role_of(message) == "user"]
    if not requests or requests[-1] == len(messages) - 1:
        raise BadRow(f"The row has `rejected_response`, but `{chat_field}` ends in no reply to prefer. Add it.")
    apart = copy.copy(fields)
    apart[chat_field], apart["chosen"] = messages[: requests[-1] + 1], messages[requests[-1] + 1 :]
    return apart


def _without_echo(prompt: str, texts: list[str]) -> list[str]:
    """Returns the answers without the prompt, if both begin with it."""
    echo = prompt if all(text.startswith(prompt) for text in texts) else prompt.rstrip()
    if not echo.strip() or not all(text.startswith(echo) for text in texts):
        return texts
    for text in texts:
        edge = text[len(echo) - 1 : len(echo) + 1]
        if len(edge) == 2 and edge.isascii() and edge.isalnum():  # It only begins with the same letters.
            return texts
    note_correction("a prompt that its answer repeats is fed once")
    return [text[len(echo) :] for text in texts]


def _prompt_to_add(
    fields: Fields, prompt: Prompt | None, sides: list[Messages], names: tuple[str, str]
) -> Prompt | None:
    """Returns the prompt to put before both answers, or None if each is a whole chat that has it."""
    are_whole = all(role_of(side[0]) != "assistant" for side in sides)
    if prompt is None or not prompt.value:
        if not are_whole:
            raise BadRow("The row has answers, but no `prompt`. Add it, or give each answer the messages before it.")
        return None
    if isinstance(prompt.value, str):
        if not are_whole:
            return prompt
        request = prompt.value.strip()
        texts = [text_in(message) for message in sides[0]]
        if not any(request in text or (text and text in request) for text in texts):
            raise other_prompt(prompt.field, names[0])
        return None
    history = prompt.value
    if any(are_same(history, side) for side in sides) and are_whole:
        return None
    ends_with_answer = any(are_same(history[-1:], side[-1:]) for side in sides) and text_in(history[-1])
    if len(history) > 1 and ends_with_answer:
        if not are_whole:
            note_correction("an answer that also ends the prompt is fed once")
        history = history[:-1]
    elif prompt.field in CHAT_FIELDS and not are_whole:
        history = with_request(history, fields.get("prompt"))
    if all(holds_prompt(side, history) for side in sides):
        if any(side[0] != history[0] for side in sides):
            note_correction("a prompt that its answer repeats is fed once")
        return None
    return prompt._replace(value=history)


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
