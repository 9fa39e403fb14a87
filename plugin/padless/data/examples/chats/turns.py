"""The one form that every chat is turned into."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Json = Any  # A value of a row, or a part of one, which nothing has checked yet.
JsonObject = dict[str, Json]
Tools = list[JsonObject] | None  # Descriptions of functions, in OpenAI's shape.


class ToolCall(NamedTuple):
    """A call that the assistant makes to a function."""

    name: str
    arguments: JsonObject
    id: str | None = None
    extras: JsonObject | None = None  # Keys that padless does not read, and that a template may.


@dataclass(slots=True)
class Turn:
    """One message of a chat, whichever schema it came in."""

    role: str  # system, user, assistant or tool.
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    weight: float = 1.0  # The weight of a reply's loss. At 0 the reply is only context.
    think_block: str = ""  # The reasoning with its tags, if the row had it in front of the text.
    extras: JsonObject = field(default_factory=dict)  # Keys that padless does not read, and that a template may.
    is_continuation: bool = False  # It is a later part of a reply that was split, for a template that takes one call.
    # The row says that this reply is trained, as with `weight: 1`, so it is even under `target_responses: last`.
    is_marked: bool = field(default=False, compare=False)

    @property
    def is_reply(self) -> bool:
        return self.role == "assistant"


class Conversation(NamedTuple):
    """A row's turns, with the tools and variables that the chat template is given beside them."""

    turns: list[Turn]
    tools: Tools = None
    template_variables: JsonObject | None = None

    def without_oldest(self, exchanges: int) -> "Conversation":
        """Returns the chat without this many of its first exchanges. System turns stay."""
        first_kept = self.exchange_starts()[exchanges]
        system_turns = [turn for turn in self.turns[:first_kept] if turn.role == "system"]
        return self._replace(turns=system_turns + self.turns[first_kept:])

    def exchange_starts(self) -> list[int]:
        """Returns the index of the user's turn that begins each exchange, as far as a trained reply follows."""
        trained = [index for index, turn in enumerate(self.turns) if turn.is_reply and turn.weight]
        roles = [turn.role for turn in self.turns[: max(trained, default=0)]]
        starts = [0]
        for index in range(1, len(roles)):
            is_new_request = roles[index] == "user" and roles[index - 1] != "user"
            if is_new_request and "assistant" in roles[:index]:
                starts.append(index)
        return starts


def reply_indices(turns: list[Turn]) -> list[int]:
    """Returns the indices of the assistant's turns."""
    return [index for index, turn in enumerate(turns) if turn.is_reply]
