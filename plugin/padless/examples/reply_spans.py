"""Finding the replies in a rendered chat, on an unmodified template, in time proportional to its length.

Probes show what a template writes before and after a reply. A scan for those markers then finds the replies, however
the template rewrites them. The scan is trusted only for a shape of chat on which it has been checked: with a label in
place of each text, every label must come out, and a reply's span must hold its own labels and no others.
"""

import contextlib
import functools
import re
from typing import Any

from padless.examples.chat_template import ChatTemplate
from padless.examples.conversations import Conversation, Message
from padless.util.errors import BadRow

Span = tuple[int, int]
Shape = tuple[tuple[str, bool, int], ...]  # For each message: its role, whether it has text, and its tool calls.

_OPEN, _CLOSE, _NEUTRAL = "\ue000", "\ue001", "\ue002"  # Private-use characters.
_LABEL = re.compile(r"zq(\d+)(text|call)(\d+)qz")
_MARKER = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
_UNCLEAR = "The replies cannot be told from the rest of what the chat template writes. Set another `chat_template`."


def _label(message: int, part: str = "text", number: int = 0) -> str:
    return f"zq{message}{part}{number}qz"


def _skeleton(shape: Shape) -> list[Message]:
    messages: list[Message] = []
    for place, (role, has_text, calls) in enumerate(shape):
        messages.append({"role": role, "content": _label(place) if has_text else ""})
        if role == "tool":
            messages[-1].update(tool_call_id="call00001", name="tool")
        if calls:
            functions = [{"name": _label(place, "call", number), "arguments": {"a": 1}} for number in range(calls)]
            messages[-1]["tool_calls"] = [{"id": "call00001", "type": "function", "function": f} for f in functions]
    return messages


def _between(text: str, before: str, after: str | None) -> str:
    return text[text.rindex(before) + len(before) : text.rindex(after) if after else None]


def _alternatives(strings: set[str]) -> str:
    return "|".join(map(re.escape, sorted(strings, key=lambda string: (-len(string), string))))


class ReplyFinder:
    def __init__(self, template: ChatTemplate, added_tokens: set[str]) -> None:
        self._template = template
        self._checked: set[tuple[Shape, bool]] = set()
        self._openings: set[str] = set()
        self._endings: set[str] = set()
        try:
            self._learn_from_replies({token for token in added_tokens if token.strip()})
        except ValueError as error:
            raise error if isinstance(error, BadRow) else BadRow(_UNCLEAR) from None
        if self._endings:
            with contextlib.suppress(ValueError):  # The template has no tools, which `_check` reports where it matters.
                self._learn_from_tools()
        self._markers = re.compile(f"({_alternatives(self._openings)})|{_alternatives(self._endings)}")
        self._in_content = re.compile(_alternatives({marker.strip() for marker in self._openings | self._endings}))

    def _learn_from_replies(self, added_tokens: set[str]) -> None:
        chat = _skeleton((("user", True, 0), ("assistant", True, 0)) * 2)
        text = self._template.render(chat)
        middle, self._last = _between(text, _label(1), _label(2)), _between(text, _label(3), None)
        known = re.search(_alternatives(added_tokens), self._last) if added_tokens else None
        guess = re.search(rf"{_MARKER}|\S+", self._last)
        ending = next((found[0] for found in (known, guess) if found and found[0] in middle), None)
        opening = self._opening(_between(text, _label(0), _label(1)), ending)
        if not ending or not opening:
            return
        closed, opened = (self._template.render(chat[:1], opens_reply=opens) for opens in (False, True))
        # What the template writes for the model to go on from, such as an empty thinking block, is not trained.
        prompt = opened[opened.rindex(opening) :] if opened.count(opening) > closed.count(opening) else ""
        self._endings, self._openings = {ending}, {opening, prompt.rstrip(" ") or opening}

    @staticmethod
    def _opening(before_reply: str, ending: str | None) -> str:
        # A space before the reply is part of its first token.
        return (before_reply.rpartition(ending)[2] if ending else before_reply).lstrip().rstrip(" ")

    def _learn_from_tools(self) -> None:
        chat = _skeleton((("user", True, 0), ("assistant", False, 1), ("tool", True, 0), ("assistant", True, 0)))
        after_call = _between(self._template.render(chat[:2]), _label(1, "call"), None)
        if not any(ending in after_call for ending in self._endings):
            self._endings.update(re.findall(_MARKER, after_call)[-1:])
        after_result = _between(self._template.render([*chat, *_skeleton((("user", False, 0),))]), _label(2), _label(3))
        if not any(opening in after_result for opening in self._openings):
            self._openings.update(re.findall(_MARKER, after_result)[-1:])

    def find(self, chat: Conversation) -> tuple[str, list[Span]]:
        """The rendered chat, and the characters of each reply with its end-of-turn token."""
        text = self._template.render(chat.messages, chat.tools)
        self._check(chat)
        spans = self._spans(chat.messages, chat.tools, text)
        if len(spans) != len(chat.weights):
            raise BadRow(_UNCLEAR)
        return text, spans

    def _spans(self, messages: list[Message], tools: Any, text: str) -> list[Span]:
        if not self._endings:
            return self._bracket(messages, tools, text)
        quoted = [messages, tools]
        if (neutral := self._neutralise(quoted)) != quoted:
            text, length = self._template.render(*neutral), len(text)
            if len(text) != length:
                raise BadRow(_UNCLEAR)
        spans, start = [], None
        for marker in self._markers.finditer(text):
            if marker[1]:
                start = marker.end()
            elif start is not None:
                spans.append((start, marker.end()))
                start = None
        return spans

    def _neutralise(self, value: Any) -> Any:
        """A copy in which markers that the messages merely quote are no longer markers, at the same length."""
        if isinstance(value, str):
            return self._in_content.sub(lambda found: _NEUTRAL + found[0][1:], value)
        if isinstance(value, dict):
            return {key: item if key == "role" else self._neutralise(item) for key, item in value.items()}
        return [self._neutralise(item) for item in value] if isinstance(value, list) else value

    def _bracket(self, messages: list[Message], tools: Any, text: str) -> list[Span]:
        """For a template with no end-of-turn marker: see where brackets around each reply come out."""
        bracket = functools.partial(re.sub, r"(?s)\S.*\S|\S", lambda found: _OPEN + found[0] + _CLOSE)
        marked = [{**m, "content": bracket(m["content"])} if m["role"] == "assistant" else m for m in messages]
        pieces = re.split(f"[{_OPEN}{_CLOSE}]", self._template.render(marked, tools))
        if "".join(pieces) != text or len(pieces) < 3:
            raise BadRow(_UNCLEAR)
        edges = [0]
        for piece in pieces[:-1]:
            edges.append(edges[-1] + len(piece))
        if pieces[-1] == self._last:
            edges[-1] += len(self._last.rstrip())
        return list(zip(edges[1::2], edges[2::2], strict=False))

    def _check(self, chat: Conversation) -> None:
        shape = tuple((m["role"], bool(m["content"].strip()), len(m.get("tool_calls", ()))) for m in chat.messages)
        if (shape, bool(chat.tools)) in self._checked:
            return
        skeleton = _skeleton(shape)
        schema = {"type": "object", "properties": {"a": {"type": "integer", "description": "a"}}, "required": ["a"]}
        tool = {"type": "function", "function": {"name": "zqtoolqz", "description": "a", "parameters": schema}}
        tools = [tool] if chat.tools else None
        text = self._template.render(skeleton, tools)

        remedy = "Set a `chat_template` that writes it, or take it out of the row."
        if tools and "zqtoolqz" not in text:
            raise BadRow(f"The chat template leaves out the field `tools`. {remedy}")
        written = set(_LABEL.findall(text))
        for place, part, number in _LABEL.findall(repr(skeleton)):
            if (place, part, number) not in written:
                what = "a tool call" if part == "call" else "the text"
                role = shape[int(place)][0]
                raise BadRow(f"The chat template leaves out {what} of message {int(place) + 1} ({role}). {remedy}")
        found = [set(_LABEL.findall(text, start, end)) for start, end in self._spans(skeleton, tools, text)]
        if found != [set(_LABEL.findall(repr(skeleton[place]))) for place in chat.replies]:
            raise BadRow(_UNCLEAR)
        if len(self._checked) < 10_000:
            self._checked.add((shape, bool(chat.tools)))
