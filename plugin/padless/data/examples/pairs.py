"""Telling the two answers of a preference row, and their prompt, from its fields."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from padless.config.dataset import PreferenceConfig
from padless.data.examples.chats.reading import CHAT_FIELDS, decoded, is_reply, read_conversation
from padless.data.examples.chats.turns import Conversation
from padless.data.examples.schemas import Content, Labelled, Pair, SchemaReader
from padless.data.examples.tokenizer import Tokenizer, check_text
from padless.data.sources.rows import Fields
from padless.util.errors import BadRow, UnknownSchema
from padless.util.templates import Template, text_of

_SIDES = ("chosen", "rejected")
_OPENAI_SIDES = ("preferred_output", "non_preferred_output")
_OTHER_PROMPTS = ("question", "query", "input", "context", "problem")
_NAME_THEM = "Name its fields in `prompt_template`, `chosen_template` and `rejected_template`."


class Answers(NamedTuple):
    """Each with the prompt, as a fine-tuning row would give it."""

    chosen: Content
    rejected: Content


class PairReader(SchemaReader):
    def __init__(self, config: PreferenceConfig, tokenizer: Tokenizer, *, has_chat_template: bool) -> None:
        super().__init__(config, tokenizer, has_chat_template=has_chat_template)
        keys = (f"{side}_template" for side in _SIDES)
        self._templates = [Template(text, key) if (text := getattr(config, key)) else None for key in keys]

    def read(self, fields: Fields) -> Any:
        names = _OPENAI_SIDES if fields.get(_OPENAI_SIDES[0]) is not None else _SIDES
        if names == _OPENAI_SIDES and isinstance(fields.get("input"), dict):
            fields = {**fields, **fields["input"]}
        if not any(self._templates) and not any(name in fields for name in names):
            shown = ", ".join(f"`{name}`" for name in list(fields)[:12]) or "no fields"
            raise UnknownSchema(f"The row has {shown}, but no `chosen` and `rejected`. {_NAME_THEM}")
        answers = [self._answer(fields, *each) for each in zip(names, self._templates, strict=True)]
        if any(map(_is_tokens, answers)):
            return self._from_tokens(fields, names)
        prompt = self._prompt(fields)
        if all(isinstance(each, str) for each in answers):
            if isinstance(prompt, str):
                return Answers(*(Pair(prompt, each) for each in answers))
            if prompt is None:
                return self._from_whole_texts(fields, answers)
        return Answers(*_chats(fields, prompt, answers, names))

    def unread_fields(self, fields: Fields, content: Any) -> Iterator[str]:
        return iter(()) if any(self._templates) else super().unread_fields(fields, content.chosen)

    def _answer(self, fields: Fields, name: str, template: Template | None) -> Any:
        if template:
            return check_text(template.fill(fields))
        value = fields.get(name)
        return value if isinstance(value, list | dict | bytes | np.ndarray) else check_text(text_of(fields, name))

    def _prompt(self, fields: Fields) -> str | list[Any] | None:
        """Text, or messages."""
        if self.prompt:
            return self.prompt_of(fields)
        if isinstance(fields.get("prompt"), list):
            return fields["prompt"]
        for name in (name for name in CHAT_FIELDS if fields.get(name) not in (None, "")):
            if not isinstance(messages := decoded(fields[name], f"The field `{name}`"), list):
                raise BadRow(f"The field `{name}` must be a list of messages.")
            return messages
        if fields.get("prompt") is None and fields.get("instruction") is not None:
            alpaca = self._alpaca({**fields, "output": "."})
            return alpaca.prompt if isinstance(alpaca, Pair) else _messages_of(alpaca)[:-1]
        return None if fields.get("prompt") is None else self.prompt_of(fields)

    def _from_tokens(self, fields: Fields, names: tuple[str, str]) -> Answers:
        """As compose-rl stores them. No EOS is added."""
        sides = [self._ids(fields, name).tolist() for name in names]
        if fields.get("prompt") is None:
            return _after_common_beginning(sides)
        prompt = self._ids(fields, "prompt").tolist()
        return Answers(*(_trained_from(len(prompt), prompt + each) for each in sides))

    def _from_whole_texts(self, fields: Fields, texts: list[str]) -> Answers:
        for name in (name for name in _OTHER_PROMPTS if isinstance(fields.get(name), str)):
            if not all(fields[name].strip() in text for text in texts):
                raise BadRow(f"The row has `{name}`, but no `prompt`. {_NAME_THEM}")
        if all(texts) and texts[0][0] != texts[1][0]:
            raise BadRow(f"The row has no `prompt`, and `chosen` and `rejected` have no common beginning. {_NAME_THEM}")
        eos = self._tokenizer.eos
        sides = [
            each if eos is None or each[-1:] == [eos] or not text else [*each, eos]
            for text, each in zip(texts, self._tokenizer.encode(texts), strict=True)
        ]
        return _after_common_beginning(sides)


def common_length(a: list[Any], b: list[Any]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda both: both[0] == both[1], zip(a, b, strict=False)))


def _is_tokens(value: Any) -> bool:
    return isinstance(value, bytes | np.ndarray) or (isinstance(value, list) and type(next(iter(value), "")) is int)


def _trained_from(start: int, tokens: list[int]) -> Labelled:
    return Labelled(tokens, np.arange(len(tokens)) >= start)


def _after_common_beginning(sides: list[list[int]]) -> Answers:
    """Equal answers keep their last token, so that they are reported as equal, not as empty."""
    common = common_length(*sides) - (sides[0] == sides[1])
    return Answers(*(_trained_from(common, each) for each in sides))


def _messages_of(chat: Conversation) -> list[dict[str, str]]:
    return [{"role": turn.role, "content": turn.text} for turn in chat.turns]


def _chats(fields: Fields, prompt: Any, answers: list[Any], names: tuple[str, str]) -> list[Conversation]:
    sides = [
        [{"role": "assistant", "content": each or ""}] if isinstance(each, str) or not each else each
        for each in answers
    ]
    sides = [[each] if isinstance(each, dict) else each for each in sides]
    if isinstance(prompt, list) and prompt:
        is_whole = all(each[0] == prompt[0] for each in sides)
    else:
        is_whole = not any(is_reply(each[0]) for each in sides)
    if not (is_whole or prompt):
        raise BadRow("The row has answers, but no `prompt`. Add it, or give each answer the messages before it.")
    given = [] if is_whole else [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    context = [{**each, "weight": 0} if is_reply(each) else each for each in given]
    chats = [read_conversation(context + side, fields, name) for side, name in zip(sides, names, strict=True)]
    if is_whole:
        lasts = (max(place for place, turn in enumerate(chat.turns) if turn.is_reply) for chat in chats)
        common = min(common_length(chats[0].turns, chats[1].turns), *lasts)
        if not all(chat.turns[common].is_reply for chat in chats):
            raise BadRow(
                f"`{names[0]}` and `{names[1]}` first differ in message {common + 1}, which is not the assistant's. "
                "Give both the same prompt."
            )
        for turn in (turn for chat in chats for turn in chat.turns[:common]):
            turn.weight = 0
    if any(turn.weight not in (0, 1) for chat in chats for turn in chat.turns):
        raise BadRow("A turn of an answer has a weight other than 0 and 1. Weigh the whole pair, with `weight_field`.")
    return chats
