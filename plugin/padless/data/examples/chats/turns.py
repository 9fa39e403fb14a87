"""The one form that every chat is turned into."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str | None = None
    extras: dict[str, Any] | None = None  # Keys that padless does not read, and that a template may.


@dataclass(slots=True)
class Turn:
    role: str  # system, user, assistant or tool.
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    weight: float = 1.0  # Of a reply's loss. At 0 it is only context.
    think_block: str = ""  # The reasoning with its tags, if the row had it in front of the text.
    extras: dict[str, Any] = field(default_factory=dict)
    continues: bool = False  # It is a later part of a reply that was split, for a template that takes one call.

    @property
    def is_reply(self) -> bool:
        return self.role == "assistant"


class Conversation(NamedTuple):
    turns: list[Turn]
    tools: list[dict[str, Any]] | None = None
    template_variables: dict[str, Any] | None = None

    def without_oldest(self, exchanges: int) -> "Conversation":
        """An exchange begins with a user's turn. System turns stay."""
        first = self.exchange_starts()[exchanges]
        return self._replace(turns=[each for each in self.turns[:first] if each.role == "system"] + self.turns[first:])

    def exchange_starts(self) -> list[int]:
        """Where each begins, as far as a trained reply follows."""
        last = max((place for place, turn in enumerate(self.turns) if turn.is_reply and turn.weight), default=0)
        roles = [turn.role for turn in self.turns[:last]]
        return [0] + [at for at in range(1, last) if roles[at] == "user" != roles[at - 1] and "assistant" in roles[:at]]
