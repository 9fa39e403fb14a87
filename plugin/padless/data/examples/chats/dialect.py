"""Handing turns to a template in the form that it reads, which is found by probing."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from padless.data.examples.chats.probes import (
    CALL,
    REASONED_CALL,
    REASONED_REPLY,
    REPLY,
    RESULT,
    SYSTEM,
    USER,
    TurnKind,
    placeholder,
    placeholders_in,
    placeholders_of,
    probe_chat,
)
from padless.data.examples.chats.template import ChatTemplate
from padless.data.examples.chats.turns import Json, JsonObject, ToolCall, Tools, Turn
from padless.util.errors import BadRow

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
_SHORTEST_CHAT_WITH = {
    "system": [SYSTEM, USER],
    "user": [USER],
    "assistant": [USER, REPLY],
    "tool": [USER, CALL, RESULT],
}


class _MessageFormat(NamedTuple):
    """The choices on which templates differ in what they expect of a message."""

    is_content_parts: bool = False  # `content` is a list of parts, not text.
    are_arguments_text: bool = False  # A call's `arguments` are JSON text, not an object.
    is_bare_call_null: bool = False  # A call without text has the content None, not "".
    reasoning: str = ""  # Where reasoning goes: a key of the message, `parts`, `tags`, or nowhere.


class Dialect:
    """Renders turns with one template and one set of variables, as messages in the format that the template reads."""

    def __init__(self, template: ChatTemplate, variables: JsonObject) -> None:
        self._template = template
        self._variables = variables
        self._is_key_read: dict[tuple[str, str], bool] = {}  # By role and key.
        self._format = _MessageFormat()
        self._choose_content_format()
        self.takes_calls = self._choose_call_format()
        has_reasoning_field = self._choose_reasoning_format()
        self.has_think_tags = not has_reasoning_field and self._knows_think_tags()
        if self.has_think_tags:
            self._format = self._format._replace(reasoning="tags")
        self.takes_reasoning = has_reasoning_field or self.has_think_tags

    def _choose_content_format(self) -> None:
        self._adopt_first([self._format, self._format._replace(is_content_parts=True)], REPLY)

    def _choose_call_format(self) -> bool:
        formats = [
            self._format._replace(are_arguments_text=are_text, is_bare_call_null=is_null)
            for are_text, is_null in itertools.product((False, True), repeat=2)
        ]
        return self._adopt_first(formats, CALL)

    def _choose_reasoning_format(self) -> bool:
        formats = [self._format._replace(reasoning=where) for where in (*_REASONING_KEYS, "parts")]
        return self._adopt_first(formats, REASONED_REPLY) or self._adopt_first(formats, REASONED_CALL)

    def _adopt_first(self, formats: Iterable[_MessageFormat], kind: TurnKind) -> bool:
        """Keeps the first format in which the template writes a reply of this kind, and says whether there is one."""
        previous = self._format
        turns = probe_chat([USER, kind])
        for candidate in formats:
            self._format = candidate
            text = self.try_render(turns) or ""
            # A template that expects text prints an object as Python does, or a content part as JSON.
            has_printed_object = re.search(r"""\{'(a|type|role)': |"type": ?"(text|thinking)\"""", text) is not None
            if placeholders_in(text) >= placeholders_of(turns[-1]) and not has_printed_object:
                return True
        self._format = previous
        return False

    def _knows_think_tags(self) -> bool:
        """Whether the template opens a think block for the model to go on from, or strips one from earlier replies."""
        prompt = (self.try_render(probe_chat([USER]), add_generation_prompt=True) or "").rstrip()
        history = self.try_render(probe_chat([USER, REASONED_REPLY._replace(has_think_block=True), USER, REPLY])) or ""
        strips_block = placeholder(1) in history and placeholder(1, "thought") not in history
        return prompt.endswith(THINK_OPEN) or (strips_block and not prompt.endswith(THINK_CLOSE))

    def render(self, turns: Sequence[Turn], tools: Tools = None, *, add_generation_prompt: bool = False) -> str:
        """Returns the text of these turns. Raises `BadRow` if the template refuses them."""
        return self.render_messages(self.messages(turns), tools, add_generation_prompt=add_generation_prompt)

    def render_messages(self, messages: list[JsonObject], tools: Tools, *, add_generation_prompt: bool = False) -> str:
        """Returns the text of messages that are already in the template's format."""
        return self._template.render(messages, tools, self._variables, add_generation_prompt=add_generation_prompt)

    def try_render(
        self, turns: Sequence[Turn], tools: Tools = None, *, add_generation_prompt: bool = False
    ) -> str | None:
        """Returns the text of these turns, or None if the template refuses them."""
        try:
            return self.render(turns, tools, add_generation_prompt=add_generation_prompt)
        except BadRow:
            return None

    def messages(self, turns: Sequence[Turn]) -> list[JsonObject]:
        """Returns these turns as messages in the template's format."""
        return [self._message(turn) for turn in turns]

    def _message(self, turn: Turn) -> JsonObject:
        message = {"role": turn.role, "content": self._content(turn), **turn.extras}
        if turn.reasoning and self._format.reasoning in _REASONING_KEYS:
            message[self._format.reasoning] = turn.reasoning
        if turn.calls:
            message["tool_calls"] = [self._call(call) for call in turn.calls]
            if self._format.is_bare_call_null and not turn.text:  # Such a template takes content for the lack of calls.
                message["content"] = None
        return message

    def _content(self, turn: Turn) -> str | list[JsonObject]:
        where, text = self._format.reasoning, turn.text
        if turn.reasoning and where == "parts":
            thinking = {"type": "thinking", "thinking": turn.reasoning}
            return [thinking, {"type": "text", "text": text}] if text else [thinking]
        if turn.think_block and where in ("", "tags"):
            text = turn.think_block + text
        elif turn.reasoning and where == "tags":
            text = f"{self.think_opening}{turn.reasoning}\n{THINK_CLOSE}\n\n{text}"
        return [{"type": "text", "text": text}] if self._format.is_content_parts else text

    def _call(self, call: ToolCall) -> JsonObject:
        arguments: Json = call.arguments
        if self._format.are_arguments_text:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        extras = {key: value for key, value in (call.extras or {}).items() if self.reads_call_key(key)}
        function = {"name": call.name, "arguments": arguments, **extras}
        return {"id": call.id, "type": "function", "function": function, **extras}

    @cached_property
    def think_opening(self) -> str:
        """The tag that opens a think block, with the white space that the template puts after it."""
        prompt = self.try_render(probe_chat([USER]), add_generation_prompt=True) or ""
        if prompt.rstrip().endswith(THINK_OPEN):
            return prompt[prompt.rindex(THINK_OPEN) :]
        return f"{THINK_OPEN}\n"

    def reads_call_key(self, key: str) -> bool:
        """Whether the template's source looks this key up in a tool call."""
        return bool(re.search(rf"(call|function|tool)\w*(\.|\[.|\.get\(.){re.escape(key)}\b", str(self._template.text)))

    def reads_key(self, turn: Turn, key: str) -> bool:
        """Whether this key of a message changes what the template writes."""
        if (turn.role, key) not in self._is_key_read:
            kinds = _SHORTEST_CHAT_WITH[turn.role]
            without_key, with_key = probe_chat(kinds), probe_chat(kinds)
            index = [kind.role for kind in kinds].index(turn.role)
            with_key[index].extras[key] = turn.extras[key]
            self._is_key_read[turn.role, key] = self.try_render(without_key) != self.try_render(with_key)
        return self._is_key_read[turn.role, key]

    def _writes_all_of(self, *kinds: TurnKind) -> bool:
        turns = probe_chat(kinds)
        return placeholders_in(self.try_render(turns) or "") >= placeholders_of(*turns)

    @cached_property
    def _merges_system_turns_from(self) -> int | None:
        """The index from which the template refuses or drops system turns, or None if it writes them anywhere.

        A template that drops a system turn at the start is reported with the row.
        """
        if self.try_render(probe_chat([SYSTEM, USER, REPLY])) is None:
            return 0
        return None if self._writes_all_of(SYSTEM, USER, REPLY, SYSTEM, USER, REPLY) else 1

    @cached_property
    def _takes_one_call(self) -> bool:
        return self.takes_calls and not self._writes_all_of(USER, CALL._replace(calls=2))

    @cached_property
    def _takes_call_text_as_reasoning(self) -> bool:
        """Whether the template refuses a call that has both text and reasoning, as gpt-oss's does."""
        with_both = probe_chat([USER, REASONED_CALL._replace(has_text=True)])
        return self.try_render(with_both) is None and self._writes_all_of(USER, REASONED_CALL)

    @cached_property
    def _needs_result_names(self) -> bool:
        turns = probe_chat([USER, CALL, RESULT])
        del turns[-1].extras["name"]
        return self.try_render(turns) is None

    def adapt(self, turns: list[Turn]) -> list[Turn]:
        """Returns the same chat, in turns that the template can write."""
        has_system_turn = any(turn.role == "system" for turn in turns)
        if has_system_turn and self._merges_system_turns_from is not None:
            turns = _merge_system_turns(turns, self._merges_system_turns_from)
        if not any(turn.calls for turn in turns):
            return turns
        if self._needs_result_names:
            _name_results(turns)
        if self._takes_call_text_as_reasoning:
            turns = [_with_call_text_as_reasoning(turn) for turn in turns]
        if self._takes_one_call:
            turns = _split_calls(turns)
        return turns


def _merge_system_turns(turns: list[Turn], first_index: int) -> list[Turn]:
    """Puts each system turn from this index on in front of the text of the user's turn that follows it."""
    backwards: list[Turn] = []
    for index, turn in reversed(list(enumerate(turns))):
        is_before_user = bool(backwards) and backwards[-1].role == "user"
        if turn.role == "system" and index >= first_index and is_before_user:
            backwards[-1] = dataclasses.replace(backwards[-1], text=f"{turn.text}\n\n{backwards[-1].text}")
        else:
            backwards.append(turn)
    return backwards[::-1]


def _name_results(turns: list[Turn]) -> None:
    """Gives each result that has no name that of the function whose call it answers."""
    names = {call.id: call.name for turn in turns for call in turn.calls}
    for turn in turns:
        if turn.role == "tool" and turn.extras.get("tool_call_id") in names:
            turn.extras.setdefault("name", names[turn.extras["tool_call_id"]])


def _with_call_text_as_reasoning(turn: Turn) -> Turn:
    if turn.calls and turn.text and turn.reasoning:
        return dataclasses.replace(turn, text="", reasoning=f"{turn.reasoning}\n\n{turn.text}".rstrip())
    return turn


def _split_calls(turns: list[Turn]) -> list[Turn]:
    """Gives each call a turn. Where every call of a reply has a result of its own, each result follows its call."""
    split: list[Turn] = []
    index = 0
    while index < len(turns):
        turn = turns[index]
        index += 1
        if len(turn.calls) < 2:
            split.append(turn)
            continue
        results = list(itertools.takewhile(lambda later: later.role == "tool", turns[index:]))
        result_by_id = {result.extras.get("tool_call_id"): result for result in results}
        answered_ids = result_by_id.keys() & {call.id for call in turn.calls}
        are_all_answered = len(results) == len(turn.calls) == len(answered_ids)
        for call_index, call in enumerate(turn.calls):
            if call_index == 0:
                split.append(dataclasses.replace(turn, calls=[call]))
            else:
                split.append(Turn("assistant", calls=[call], weight=turn.weight, is_continuation=True))
            if are_all_answered:
                split.append(result_by_id[call.id])
        if are_all_answered:
            index += len(results)
    return split
