"""Probes: made-up chats with a placeholder for each text, which show what a template does with that text."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from padless.data.examples.chats.turns import JsonObject, ToolCall, Turn

_PLACEHOLDER = re.compile(r"zq(\d+)(text|thought|call|argument)(\d+)qz")
TOOL_NAME = "zqtoolqz"
TOOLS: list[JsonObject] = [
    {
        "type": "function",
        "function": {
            "name": TOOL_NAME,
            "description": "a",
            "parameters": {
                "type": "object",
                "properties": {"a": {"type": "string", "description": "a"}},
                "required": ["a"],
            },
        },
    }
]


class TurnKind(NamedTuple):
    """A turn without its words. A template is taken to treat all turns of one kind alike."""

    role: str
    has_text: bool = True
    has_reasoning: bool = False
    calls: int = 0
    has_think_block: bool = False


SYSTEM = TurnKind("system")
USER = TurnKind("user")
REPLY = TurnKind("assistant")
REASONED_REPLY = TurnKind("assistant", has_reasoning=True)
CALL = TurnKind("assistant", has_text=False, calls=1)
REASONED_CALL = CALL._replace(has_reasoning=True)
RESULT = TurnKind("tool")


def kind_of(turn: Turn) -> TurnKind:
    return TurnKind(turn.role, bool(turn.text.strip()), bool(turn.reasoning), len(turn.calls), bool(turn.think_block))


def placeholder(index: int, part: str = "text", call_index: int = 0) -> str:
    """Returns the word that stands for the `text`, `thought`, `call` or `argument` of the turn with this index."""
    return f"zq{index}{part}{call_index}qz"


def parse_placeholder(word: str) -> tuple[int, str]:
    """Returns the index of the turn that a placeholder is from, and the part that it stands for."""
    index, part, _ = _PLACEHOLDER.findall(word)[0]
    return int(index), part


def probe_chat(kinds: Iterable[TurnKind]) -> list[Turn]:
    """Makes turns of these kinds, with a placeholder for each text."""
    turns = []
    unanswered_ids: list[str | None] = []
    for index, kind in enumerate(kinds):
        turn = Turn(kind.role)
        if kind.has_text:
            turn.text = placeholder(index)
        if kind.has_reasoning:
            turn.reasoning = placeholder(index, "thought")
        if kind.has_think_block:
            turn.think_block = f"<think>\n{turn.reasoning}\n</think>\n\n"
        if kind.role == "tool":
            turn.extras = {"tool_call_id": unanswered_ids.pop(0) if unanswered_ids else "call00000", "name": "tool"}
        elif kind.calls:
            turn.calls = [_probe_call(index, call_index) for call_index in range(kind.calls)]
            unanswered_ids = [call.id for call in turn.calls]
        turns.append(turn)
    return turns


def _probe_call(index: int, call_index: int) -> ToolCall:
    arguments = {"a": placeholder(index, "argument", call_index)}
    return ToolCall(placeholder(index, "call", call_index), arguments, f"c{index:05d}{call_index:03d}")


def placeholders_of(*turns: Turn) -> set[str]:
    """Returns the placeholders that these turns of a probe hold."""
    words: set[str] = set()
    for turn in turns:
        words.update((turn.text, turn.reasoning))
        for call in turn.calls:
            words.update((call.name, *call.arguments.values()))
    return words - {""}


def placeholders_in(text: str) -> set[str]:
    """Returns the placeholders that a template wrote into this text."""
    return {match[0] for match in _PLACEHOLDER.finditer(text)}


def between(text: str, before: str, after: str | None = None) -> str:
    """Returns the text between two placeholders, or from one to the end. Raises `ValueError` if one is missing."""
    start = text.rindex(before) + len(before)
    end = text.rindex(after) if after else len(text)
    return text[start:end]
