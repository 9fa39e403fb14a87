"""Handing turns to a template in the form that it reads, which is found by probing."""

import dataclasses
import itertools
import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from padless.data.examples.chats import probes
from padless.data.examples.chats.probes import (
    CALL,
    REPLY,
    RESULT,
    SYSTEM,
    THOUGHTFUL,
    USER,
    Kind,
    label,
    labels_in,
    skeleton,
)
from padless.data.examples.chats.template import ChatTemplate
from padless.data.examples.chats.turns import ToolCall, Turn
from padless.util.errors import BadRow

_REASONING_FORMS = ("reasoning_content", "thinking", "reasoning", "thought", "parts")
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


class Dialect:
    def __init__(self, template: ChatTemplate, variables: dict[str, Any]) -> None:
        self._template, self._variables = template, variables
        self._reads_key: dict[tuple[str, str], bool] = {}
        # Each is tried in turn, and the first form with which the template writes its probe is kept.
        self._takes_parts, self._reasoning_form = False, ""
        self._call_form: tuple[bool, str | None] = False, ""  # Whether arguments are text, and a bare call's content.
        self._choose("_takes_parts", (False, True), [USER, REPLY])
        self.takes_calls = self._choose("_call_form", list(itertools.product((False, True), ("", None))), [USER, CALL])
        thinking_call = CALL._replace(has_reasoning=True)
        self.has_reasoning_field = any(
            self._choose("_reasoning_form", _REASONING_FORMS, [USER, kind]) for kind in (THOUGHTFUL, thinking_call)
        )
        self.has_think_tags = not self.has_reasoning_field and self._knows_think_tags()
        if self.has_think_tags:
            self._reasoning_form = "tags"

    def _choose(self, name: str, forms: Sequence[Any], kinds: list[Kind]) -> bool:
        before = getattr(self, name)
        for form in forms:
            setattr(self, name, form)
            text = self.try_render(turns := skeleton(kinds)) or ""
            # A template that expects text prints an object as Python does.
            if labels_in(text) >= probes.labels_of(turns[-1]) and not re.search(r"\{'(a|type|role)': ", text):
                return True
        setattr(self, name, before)
        return False

    def _knows_think_tags(self) -> bool:
        """It opens a block for the model to go on from, or takes one out of earlier replies."""
        prompt = (self.try_render(skeleton([USER]), opens_reply=True) or "").rstrip()
        history = self.try_render(skeleton([USER, THOUGHTFUL._replace(has_think_block=True), USER, REPLY]))
        strips = history is not None and label(1, "thought") not in history and label(1) in history
        return prompt.endswith(THINK_OPEN) or (strips and not prompt.endswith(THINK_CLOSE))

    def render(self, turns: Sequence[Turn], tools: Any = None, *, opens_reply: bool = False) -> str:
        return self.render_messages(self.messages(turns), tools, opens_reply=opens_reply)

    def render_messages(self, messages: list[dict[str, Any]], tools: Any, *, opens_reply: bool = False) -> str:
        return self._template.render(messages, tools, self._variables, opens_reply=opens_reply)

    def try_render(self, turns: Sequence[Turn], tools: Any = None, *, opens_reply: bool = False) -> str | None:
        try:
            return self.render(turns, tools, opens_reply=opens_reply)
        except BadRow:
            return None

    def messages(self, turns: Sequence[Turn]) -> list[dict[str, Any]]:
        return list(map(self._message, turns))

    def _message(self, turn: Turn) -> dict[str, Any]:
        form, text = self._reasoning_form, turn.text
        if form in ("", "tags"):
            made = f"{self.think_opening}{turn.reasoning}\n{THINK_CLOSE}\n\n" if form and turn.reasoning else ""
            text = (turn.think_block or made) + text
        content: Any = [{"type": "text", "text": text}] if self._takes_parts else text
        if turn.reasoning and form == "parts":
            content = [{"type": "thinking", "thinking": turn.reasoning}, *[{"type": "text", "text": text}] * bool(text)]
        message = {"role": turn.role, "content": content, **turn.extras}
        if turn.reasoning and form not in ("", "tags", "parts"):
            message[form] = turn.reasoning
        if turn.calls:
            message["tool_calls"] = list(map(self._call, turn.calls))
            if self._call_form[1] is None and not turn.text:  # Such a template takes content for the lack of calls.
                message["content"] = None
        return message

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = (
            json.dumps(call.arguments, ensure_ascii=False, default=str) if self._call_form[0] else call.arguments
        )
        read = {key: value for key, value in (call.extras or {}).items() if self.reads_call_key(key)}
        return {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": arguments, **read},
            **read,
        }

    @cached_property
    def think_opening(self) -> str:
        prompt = self.try_render(skeleton([USER]), opens_reply=True) or ""
        return prompt[prompt.rindex(THINK_OPEN) :] if prompt.rstrip().endswith(THINK_OPEN) else f"{THINK_OPEN}\n"

    def reads_call_key(self, key: str) -> bool:
        return bool(re.search(rf"(call|function|tool)\w*(\.|\[.|\.get\(.){re.escape(key)}\b", str(self._template.text)))

    def reads_key(self, turn: Turn, key: str) -> bool:
        """Whether this key of a message changes what the template writes."""
        if (turn.role, key) not in self._reads_key:
            kinds = {"system": [SYSTEM, USER], "user": [USER], "assistant": [USER, REPLY], "tool": [USER, CALL, RESULT]}
            plain, marked = skeleton(kinds[turn.role]), skeleton(kinds[turn.role])
            next(each for each in marked if each.role == turn.role).extras[key] = turn.extras[key]
            self._reads_key[turn.role, key] = self.try_render(plain) != self.try_render(marked)
        return self._reads_key[turn.role, key]

    def _writes(self, *kinds: Kind) -> bool:
        turns = skeleton(kinds)
        return labels_in(self.try_render(turns) or "") >= {each for turn in turns for each in probes.labels_of(turn)}

    @cached_property
    def _folded_system_turns(self) -> slice:
        """Those that it refuses or drops in their place. If it drops the first, that is reported with the row."""
        if self.try_render(skeleton([SYSTEM, USER, REPLY])) is None:
            return slice(None)
        return slice(0) if self._writes(SYSTEM, USER, REPLY, SYSTEM, USER, REPLY) else slice(1, None)

    @cached_property
    def _takes_one_call(self) -> bool:
        return self.takes_calls and not self._writes(USER, CALL._replace(calls=2))

    @cached_property
    def _takes_a_calls_text_as_reasoning(self) -> bool:
        """As gpt-oss's does, which refuses a call that has both."""
        both = skeleton([USER, Kind("assistant", True, True, 1)])
        return self.try_render(both) is None and self._writes(USER, CALL._replace(has_reasoning=True))

    @cached_property
    def _needs_names_of_results(self) -> bool:
        turns = skeleton([USER, CALL, RESULT])
        del turns[-1].extras["name"]
        return self.try_render(turns) is None

    def arranged(self, turns: list[Turn]) -> list[Turn]:
        """The same chat, in turns that the template can write."""
        if any(turn.role == "system" for turn in turns):
            turns = _fold_system_turns(turns, range(len(turns))[self._folded_system_turns])
        if not any(turn.calls for turn in turns):
            return turns
        if self._needs_names_of_results:
            names = {call.id: call.name for turn in turns for call in turn.calls}
            for turn in (each for each in turns if each.role == "tool" and each.extras.get("tool_call_id") in names):
                turn.extras.setdefault("name", names[turn.extras["tool_call_id"]])
        if self._takes_a_calls_text_as_reasoning:
            turns = [
                dataclasses.replace(each, text="", reasoning=f"{each.reasoning}\n\n{each.text}".rstrip())
                if each.calls and each.text and each.reasoning
                else each
                for each in turns
            ]
        return _one_call_a_turn(turns) if self._takes_one_call else turns


def _fold_system_turns(turns: list[Turn], places: range) -> list[Turn]:
    """Each goes in front of the text of the user's turn that follows it."""
    folded: list[Turn] = []
    for place, turn in reversed(list(enumerate(turns))):
        if turn.role == "system" and place in places and folded and folded[-1].role == "user":
            folded[-1] = dataclasses.replace(folded[-1], text=f"{turn.text}\n\n{folded[-1].text}")
        else:
            folded.append(turn)
    return folded[::-1]


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each call is followed by its result, where every one of them has a result of its own."""
    arranged: list[Turn] = []
    moved: set[int] = set()
    for place, turn in enumerate(turns):
        if len(turn.calls) < 2:
            arranged += [] if place in moved else [turn]
            continue
        following = list(itertools.takewhile(lambda at: turns[at].role == "tool", range(place + 1, len(turns))))
        results = {turns[at].extras.get("tool_call_id"): turns[at] for at in following}
        has_results = len(following) == len(turn.calls) == len(results.keys() & {call.id for call in turn.calls})
        moved.update(following if has_results else ())
        for number, call in enumerate(turn.calls):
            later = Turn("assistant", calls=[call], weight=turn.weight, continues=True)
            arranged.append(later if number else dataclasses.replace(turn, calls=[call]))
            arranged += [results[call.id]] if has_results else []
    return arranged
