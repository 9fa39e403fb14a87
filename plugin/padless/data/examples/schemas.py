"""Telling which kind of fine-tuning row this is, from its fields."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from padless.config.dataset import FinetuningConfig
from padless.data.examples.chats.reading import CHAT_FIELDS, SYSTEM_FIELDS, alpaca_messages, read_conversation
from padless.data.examples.chats.turns import Conversation
from padless.data.examples.tokenizer import Tokenizer, check_text
from padless.data.sources.rows import Fields
from padless.util.errors import BadRow, UnknownSchema
from padless.util.labels import IGNORED
from padless.util.templates import Template, text_of


class Pair(NamedTuple):
    prompt: str
    response: str


class Turns(NamedTuple):
    """Prompts and responses that are already tokens, as Foundry's converter writes them."""

    turns: list[tuple[list[int], list[int]]]


class Labelled(NamedTuple):
    tokens: list[int]
    mask: np.ndarray


Content = Pair | Conversation | Turns | Labelled

_MASK_FIELDS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
_MEANINGFUL = re.compile(
    r"label|(\w*_)?weight|(?!attention_)\w*masks?|system\w*|"
    r"tools|chat_template_kwargs|reasoning(_content)?|(enable_)?thinking"
)


class SchemaReader:
    def __init__(self, config: FinetuningConfig, tokenizer: Tokenizer, *, has_chat_template: bool) -> None:
        self._config, self._tokenizer, self._has_chat_template = config, tokenizer, has_chat_template
        self.prompt = Template(config.prompt_template, "prompt_template") if config.prompt_template else None
        self.response = Template(config.response_template, "response_template") if config.response_template else None

    def read(self, fields: Fields) -> Content:
        if self.prompt or self.response:
            return self._pair(fields)
        for name in CHAT_FIELDS:
            if fields.get(name) not in (None, ""):
                return read_conversation(fields[name], fields, name)
        if fields.get("turns") is not None and "prompt" not in fields:
            return self._turns(fields["turns"])
        if fields.get("input_ids") is not None and (
            "labels" in fields or "prompt" not in fields or self.has_mask(fields)
        ):
            return (
                self._turns([fields])
                if not self.has_mask(fields) and _labels_are_response(fields)
                else self._labelled(fields)
            )
        if isinstance(fields.get("prompt"), list) and isinstance(fields.get("completion"), list):
            context = [{**turn, "weight": 0} if isinstance(turn, dict) else turn for turn in fields["prompt"]]
            return read_conversation(context + fields["completion"], fields, "prompt")
        if "instruction" in fields and "output" in fields and fields.get("prompt") is None:
            return self._alpaca(fields)
        if "prompt" in fields:
            return self._pair(fields)
        raise UnknownSchema(
            f"The row has {', '.join(f'`{name}`' for name in list(fields)[:12]) or 'no fields'}, but no `prompt` and "
            "`response`, `messages`, `conversations`, `contents`, `instruction` and `output`, or `input_ids`. "
            "Name its fields in `prompt_template` and `response_template`."
        )

    @staticmethod
    def has_mask(fields: Fields) -> bool:
        return any(fields.get(name) is not None for name in _MASK_FIELDS)

    def unread_fields(self, fields: Fields, content: Content) -> Iterator[str]:
        """Those that look as if they were meant to change what is trained, and do not."""
        if self.prompt or self.response:  # The user has named the fields that matter.
            return
        for name, value in fields.items():
            if not _MEANINGFUL.fullmatch(str(name)) or name == self._config.weight_field or value is None:
                continue
            if name == "label" and not (isinstance(value, bool) or str(value).lower() in ("true", "false")):
                continue
            is_read_in_chats = name in (*SYSTEM_FIELDS, "tools", "chat_template_kwargs")
            is_read = (
                isinstance(content, Conversation)
                if is_read_in_chats
                else name in _MASK_FIELDS and isinstance(content, Labelled)
            )
            if not is_read and not (isinstance(value, str | list) and not value):
                yield name

    def prompt_of(self, fields: Fields) -> str:
        return check_text(self.prompt.fill(fields) if self.prompt else text_of(fields, "prompt"))

    def _pair(self, fields: Fields) -> Pair:
        prompt = self.prompt_of(fields)
        if self.response:
            return Pair(prompt, check_text(self.response.fill(fields)))
        names = [name for name in ("response", "completion") if fields.get(name) is not None]
        if len(names) > 1 and fields["response"] != fields["completion"]:
            raise BadRow("The row has both `response` and `completion`. Choose one with `response_template`.")
        name = names[0] if names else "completion" if "completion" in fields else "response"
        return Pair(prompt, check_text(text_of(fields, name)))

    def _alpaca(self, fields: Fields) -> Pair | Conversation:
        request = text_of(fields, "instruction")
        if fields.get("input") not in (None, ""):
            request += "\n\n" + text_of(fields, "input")
        if self._has_chat_template or fields.get("history") or any(map(fields.get, SYSTEM_FIELDS)):
            return read_conversation(alpaca_messages(fields, request), fields, "instruction")
        return Pair(
            check_text(f"### Instruction:\n{request}\n\n### Response:\n"), check_text(text_of(fields, "output"))
        )

    def _ids(self, fields: Fields, name: str, ignored: int | None = None) -> np.ndarray:
        return self._tokenizer.checked_ids(fields.get(name), name, self._config.token_encoding_type, ignored=ignored)

    def _turns(self, turns: Any) -> Turns:
        if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
            raise BadRow("The field `turns` must be a list of objects with `input_ids` and `labels`.")
        return Turns([(self._ids(turn, "input_ids").tolist(), self._ids(turn, "labels").tolist()) for turn in turns])

    def _labelled(self, fields: Fields) -> Labelled:
        tokens = self._ids(fields, "input_ids")
        if fields.get("labels") is None and not self.has_mask(fields):
            raise BadRow("The row has `input_ids` but no `labels`. Add them, or train all tokens with `padless_text`.")
        labels = tokens if fields.get("labels") is None else self._ids(fields, "labels", IGNORED)
        if len(labels) != len(tokens) or np.any((labels != IGNORED) & (labels != tokens)):
            raise BadRow("The field `labels` must be `input_ids`, unshifted, with -100 where a token is not trained.")
        for name in (each for each in _MASK_FIELDS if fields.get(each) is not None):
            labels = np.where(_mask(fields, name, len(tokens)), labels, IGNORED)
        if fields.get("attention_mask") is not None:
            is_real = _mask(fields, "attention_mask", len(tokens))
            tokens, labels = tokens[is_real], labels[is_real]
        return Labelled(tokens.tolist(), labels != IGNORED)


def _mask(fields: Fields, name: str, length: int) -> np.ndarray:
    values = fields[name]
    if not isinstance(values, list | np.ndarray) or len(values) != length or any(each not in (0, 1) for each in values):
        raise BadRow(f"The field `{name}` must be as long as `input_ids`, and hold only 0 and 1.")
    return np.asarray(values) != 0


def _labels_are_response(fields: Fields) -> bool:
    """Old MDS shards keep a prompt in `input_ids` and its response in `labels`, as bytes or arrays."""
    ids, labels = fields["input_ids"], fields.get("labels")
    if isinstance(ids, np.ndarray) and isinstance(labels, np.ndarray):
        return not (len(ids) == len(labels) and np.all((labels == ids) | (labels == IGNORED)))
    return isinstance(ids, bytes)
