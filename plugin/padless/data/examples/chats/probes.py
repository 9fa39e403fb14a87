"""Chats with a label in place of each text, which show what a template does with it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from padless.data.examples.chats.turns import ToolCall, Turn

LABEL = re.compile(r"zq(\d+)(text|thought|call|argument)(\d+)qz")
TOOL_NAME = "zqtoolqz"
TOOLS = [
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


class Kind(NamedTuple):
    """All that a template's way with a turn is taken to depend on."""

    role: str
    has_text: bool = True
    has_reasoning: bool = False
    calls: int = 0
    has_think_block: bool = False


SYSTEM, USER, REPLY, RESULT = Kind("system"), Kind("user"), Kind("assistant"), Kind("tool")
THOUGHTFUL, CALL = Kind("assistant", has_reasoning=True), Kind("assistant", has_text=False, calls=1)


def kind_of(turn: Turn) -> Kind:
    return Kind(turn.role, bool(turn.text.strip()), bool(turn.reasoning), len(turn.calls), bool(turn.think_block))


def label(place: int, part: str = "text", number: int = 0) -> str:
    return f"zq{place}{part}{number}qz"


def skeleton(kinds: Iterable[Kind]) -> list[Turn]:
    turns = []
    unanswered: list[str | None] = []
    for place, kind in enumerate(kinds):
        turn = Turn(kind.role, label(place) * kind.has_text, label(place, "thought") * kind.has_reasoning)
        turn.think_block = f"<think>\n{turn.reasoning}\n</think>\n\n" * kind.has_think_block
        if kind.role == "tool":
            turn.extras = {"tool_call_id": unanswered.pop(0) if unanswered else "call00000", "name": "tool"}
        elif kind.calls:
            turn.calls = [
                ToolCall(label(place, "call", at), {"a": label(place, "argument", at)}, f"c{place:05d}{at:03d}")
                for at in range(kind.calls)
            ]
            unanswered = [call.id for call in turn.calls]
        turns.append(turn)
    return turns


def labels_of(turn: Turn) -> set[str]:
    calls = (each for call in turn.calls for each in (call.name, *call.arguments.values()))
    return {turn.text, turn.reasoning, *calls} - {""}


def labels_in(text: str) -> set[str]:
    return {found[0] for found in LABEL.finditer(text)}


def between(text: str, before: str, after: str | None = None) -> str:
    """Raises `ValueError` if a label is missing."""
    return text[text.rindex(before) + len(before) : text.rindex(after) if after else None]
