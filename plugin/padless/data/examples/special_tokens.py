"""What becomes of special tokens that a row spells: which stay text, and that a sequence has one BOS and one EOS."""

import contextlib
import dataclasses
import re
from collections import Counter
from functools import cached_property
from typing import Literal

from padless.data.examples.chats.turns import Conversation, Json, ToolCall, Turn
from padless.data.examples.escapes import Escaper, can_be_escaped
from padless.data.examples.tokenizer import Tokenizer
from padless.util.corrections import note_correction

# The usual names of tokens that bound a text or a turn. They count even where no template writes them.
_MARKER_NAME = re.compile(
    r"\W+(im_(start|end|sep)|(begin|start|end).?of.?(text|turn|sentence|role|message)(_token)?|(start|end)_header_id|"
    r"eo[stm](_id)?|bos|start|end|call|return|turn|inst|system(_prompt)?|developer|user|assistant|observation|tool|"
    r"tool.(response|result|output|list)s?(.begin|.start|.end)?|message_tool|available_tools)\W+",
    re.IGNORECASE,
)
# Tokens that belong within a reply, though a template may write them in every chat.
_REPLY_TOKEN_NAME = re.compile(r"think|thought|reason|answer|tool.?call", re.IGNORECASE)
_THINK_BLOCK = re.compile(r"(\s*<think>)(.*)(</think>\s*)", re.DOTALL)
_REPLY = "A sample reply"
_STAYS_TEXT = "a special token that is spelled within a text stays text"
_ONE_EOS = "a second EOS is left out"


class SpecialTokens:
    """Applies the key `special_tokens` to texts and chats, by escaping the spellings that are to stay text.

    Args:
        setting: The key's value.
        tokenizer: The tokenizer whose tokens these are.
        eos: The id that ends a sequence.
        chat_template: The template that writes chats, from which its turn markers are learnt.
    """

    def __init__(
        self,
        setting: Literal["auto", "text", "tokens"],
        tokenizer: Tokenizer,
        eos: int | None,
        chat_template: str | dict[str, str] | None = None,
    ) -> None:
        self._setting = setting
        self._tokenizer = tokenizer
        self._eos_id = eos
        self._chat_template = chat_template.get("default") if isinstance(chat_template, dict) else chat_template
        self._added: dict[str, bool] = {}  # Whether each added token is special.
        spellings = {}
        if not tokenizer.original.split_special_tokens:
            for token_id, token in tokenizer.original.added_tokens_decoder.items():
                if can_be_escaped(token.content, is_special=token.special):
                    self._added[token.content] = token.special
                    spellings[token_id] = token.content
        self._special = tuple(token for token, is_special in self._added.items() if is_special)
        self._bos = spellings.get(tokenizer.bos, "")
        self._eos = spellings.get(eos, "")

    def in_prompt(self, text: str) -> str:
        """Returns a prompt as it is to be tokenised."""
        if self._setting == "text":
            return self._escaped(text)
        if self._bos and text.startswith(self._bos) and self._tokenizer.adds_bos:
            note_correction("a second BOS is left out")  # By `Tokenizer.without_second_bos`.
        return text

    def in_response(self, text: str) -> str:
        """Returns a response as it is to be tokenised: an EOS at its end stands there once, with nothing after it."""
        if self._setting == "text":
            return self._escaped(text)
        if not self._eos or not text.rstrip().endswith(self._eos):
            return text
        body = _without_endings(text, (self._eos,))
        ending = "" if self._eos_id in self._tokenizer.added_around()[1] else self._eos
        written_ending = text[len(body) :]
        if written_ending == ending:
            return text
        written_ids, ids = self._tokenizer.encode([written_ending, ending], special=False)
        if written_ids != ids:  # Some tokenizers drop white space.
            note_correction(_ONE_EOS)
        return body + ending

    def in_whole_text(self, text: str) -> str:
        """Returns a text that holds both a prompt and its response, as it is to be tokenised."""
        return self._escaped(text) if self._setting == "text" else self.in_response(self.in_prompt(text))

    def in_document(self, text: str) -> str:
        """Returns a document as it is to be tokenised. One that begins or ends with a marker means its markers."""
        if self._setting == "auto" and self._escaper.finds_any(text):
            bare, markers = text.strip(), (*self._escaper.tokens, *self._special)
            if not bare.startswith(markers) and not bare.endswith(markers):
                return self._escaped(text)
        return self.in_whole_text(text)

    def in_chat(self, chat: Conversation, counts: Counter[str]) -> Conversation:
        """Returns a chat as it is to be written, and counts it if some spelling stays text."""
        variables = chat.template_variables or {}
        parts: list[Json] = [chat.tools, variables]
        for turn in chat.turns:
            parts += (turn.text, turn.reasoning, turn.calls, turn.extras)
        if not self._holds_spelling(parts):
            return chat
        if self._setting != "text":
            chat = chat._replace(turns=[self._without_stop(turn) for turn in chat.turns])
        if self._setting == "tokens":
            return chat
        # A variable such as `eos_token` is there to hold a token.
        texts = {name: value for name, value in variables.items() if not name.endswith("_token")}
        escaped = chat._replace(
            turns=[self._escaped_turn(turn) for turn in chat.turns],
            tools=self._escaped_json(chat.tools),
            template_variables=chat.template_variables and {**variables, **self._escaped_json(texts)},
        )
        if self._setting == "auto" and escaped != chat:
            counts["spelled_markers"] += 1
        return escaped

    def without_eos(self, text: str) -> str:
        """Returns a response without the EOS that it ends in, as generation would give it."""
        return _without_endings(text, (self._eos,)) if self._eos and self._setting != "text" else text

    @cached_property
    def _sample_chat(self) -> str:
        """A short chat as the template writes it, or nothing where there is no template that can."""
        if not self._chat_template:
            return ""
        turns = [("system", "A"), ("user", "B"), ("assistant", _REPLY), ("user", "C"), ("assistant", _REPLY)]
        as_text: list[Json] = [{"role": role, "content": text} for role, text in turns]
        as_parts: list[Json] = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
        for messages in (as_text, as_text[1:], as_parts, as_parts[1:]):
            with contextlib.suppress(Exception):  # A template can fail in any way that Python can.
                original = self._tokenizer.original
                text = original.apply_chat_template(messages, chat_template=self._chat_template, tokenize=False)
                if _REPLY in text:
                    return text
        return ""

    @cached_property
    def _escaper(self) -> Escaper:
        """The escaper of turn markers, BOS and EOS, and under `special_tokens: text` of all special tokens."""
        tokens = {self._bos, self._eos, *(self._special if self._setting == "text" else ())} - {""}
        for token, is_special in self._added.items():
            has_marker_name = _MARKER_NAME.fullmatch(token) and (is_special or token.startswith(("<|", "<\uff5c")))
            if has_marker_name or (token in self._sample_chat and not _REPLY_TOKEN_NAME.search(token)):
                tokens.add(token)
        return Escaper(tokens)

    @cached_property
    def _stops(self) -> tuple[str, ...]:
        """The spellings of EOS, and of the tokens with which the template ends an earlier reply and the last."""
        stops = {self._eos} - {""}
        for after_reply in self._sample_chat.split(_REPLY)[1:]:
            stops.update(filter(after_reply.lstrip().startswith, self._escaper.tokens))
        return tuple(sorted(stops))

    def _holds_spelling(self, value: Json) -> bool:
        if isinstance(value, str):
            return self._escaper.finds_any(value)
        if isinstance(value, dict):
            value = [*value, *value.values()]
        return isinstance(value, list | tuple) and any(map(self._holds_spelling, filter(None, value)))

    def _without_stop(self, turn: Turn) -> Turn:
        """Takes a stop token from the end of a reply, since the template writes one."""
        if not turn.is_reply or turn.calls or not turn.text.rstrip().endswith(self._stops):
            return turn
        note_correction(_ONE_EOS)
        return dataclasses.replace(turn, text=_without_endings(turn.text, self._stops))

    def _escaped(self, text: str) -> str:
        escaped = self._escaper.escape_all(text)
        if len(escaped) != len(text):
            note_correction(_STAYS_TEXT)
        return escaped

    def _escaped_json(self, value: Json) -> Json:
        if isinstance(value, str):
            return self._escaped(value)
        if isinstance(value, dict):
            return {self._escaped_json(key): self._escaped_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped_json(item) for item in value]
        return value

    def _escaped_turn(self, turn: Turn) -> Turn:
        block = _THINK_BLOCK.fullmatch(turn.think_block)  # Its tags are structure, not text.
        return dataclasses.replace(
            turn,
            text=self._escaped(turn.text),
            reasoning=self._escaped(turn.reasoning),
            think_block=block[1] + self._escaped(block[2]) + block[3] if block else self._escaped(turn.think_block),
            calls=[ToolCall(*map(self._escaped_json, call)) for call in turn.calls],
            extras=self._escaped_json(turn.extras),
        )


def _without_endings(text: str, endings: tuple[str, ...]) -> str:
    """Returns the text before the run of these tokens that it ends in. White space within or after that goes too."""
    while ending := next(filter(text.rstrip().endswith, endings), None):
        text = text.rstrip().removesuffix(ending)
    return text
