"""The parts of a chat that a template may have no place for, and that `ignore_fields` leaves out."""

import dataclasses
import functools
from collections.abc import Collection, Sequence

from padless.data.examples.chats import probes
from padless.data.examples.chats.dialect import THINK_CLOSE, THINK_OPEN, Dialect
from padless.data.examples.chats.probes import (
    CALL,
    REPLY,
    RESULT,
    SYSTEM,
    USER,
    TurnKind,
    placeholders_in,
    placeholders_of,
    probe_chat,
)
from padless.data.examples.chats.turns import Conversation, Tools, Turn
from padless.util.corrections import note_correction
from padless.util.errors import BadRow


def no_place_for(what: str, ignored_name: str) -> BadRow:
    """Returns the error for a part that the template does not write, and that this name in `ignore_fields` covers."""
    return BadRow(
        f"The chat template leaves out {what}. Set a `chat_template` that writes it, or set "
        f"`ignore_fields: [{ignored_name}]` to go without it."
    )


class OptionalParts:
    """Knows whether one template writes tools, calls, results and a system turn."""

    def __init__(self, dialect: Dialect, ignore_fields: Collection[str]) -> None:
        self._dialect = dialect
        self._ignored = ignore_fields
        self._writes_tools = functools.cache(self._probe_tools)

    def without_ignored(self, chat: Conversation) -> Conversation:
        """Returns the chat without the parts that `ignore_fields` names.

        Reasoning and the descriptions of tools always go. Calls, results and system turns go only if the template has
        no place for them, since the same name may stand in `ignore_fields` for the row's field alone.
        """
        turns, tools = chat.turns, chat.tools
        if "reasoning" in self._ignored and any(turn.reasoning or turn.think_block for turn in turns):
            was_written = self._dialect.takes_reasoning or any(turn.think_block for turn in turns)
            if was_written or not turns[-1].is_reply:  # A chat is cut after a last reply that has reasoning.
                note_correction("`ignore_fields` leaves out reasoning")
            turns = [dataclasses.replace(turn, reasoning="", think_block="") for turn in turns]
        if "tools" in self._ignored:
            if tools and self._writes_tools(turns[0].role == "system"):
                note_correction("`ignore_fields` leaves out `tools`")
            tools = None
            if self._first_unwritten_tool_turn(turns):
                turns = _without_tool_turns(turns)
        if "system" in self._ignored and not self._writes_system_turn:
            turns = [turn for turn in turns if turn.role != "system"]
        return chat._replace(turns=turns, tools=tools)

    def check(self, turns: Sequence[Turn], tools: Tools) -> None:
        """Raises `BadRow` if the template has no place for these tools, or for a call, result or system turn."""
        if what := self._first_unwritten_tool_turn(turns):
            raise no_place_for(what, "tools")
        has_system_turn = bool(turns) and turns[0].role == "system"
        if tools and not self._writes_tools(has_system_turn):
            if self._dialect.takes_calls:
                note_correction("`tools` that the chat template leaves out are refused")
            raise no_place_for("the field `tools`", "tools")
        if has_system_turn and turns[0].text.strip() and not self._writes_system_turn:
            raise no_place_for("the text of message 1 (system)", "system")

    def _first_unwritten_tool_turn(self, turns: Sequence[Turn]) -> str:
        """Describes the first call or result that the template has no place for. Returns "" if there is none."""
        for number, turn in enumerate(turns, 1):
            if turn.calls and not self._writes_calls:
                return f"a tool call of message {number} (assistant)"
            if turn.role == "tool" and not self._writes_results:
                return f"the text of message {number} (tool)"
        return ""

    @functools.cached_property
    def _writes_calls(self) -> bool:
        return self._dialect.takes_calls or self._writes_turn([USER, CALL], 1)

    @functools.cached_property
    def _writes_results(self) -> bool:
        return any(
            self._writes_turn([USER, *before, RESULT, REPLY], len(before) + 1) for before in ([CALL], [REPLY], [])
        )

    @functools.cached_property
    def _writes_system_turn(self) -> bool:
        return self._writes_turn([SYSTEM, USER, REPLY], 0) or self._writes_turn([SYSTEM, USER], 0)

    def _writes_turn(self, kinds: list[TurnKind], index: int) -> bool:
        """Whether the template writes one turn of a chat of these kinds, with or without `tools`."""
        turns = probe_chat(kinds)
        wanted = placeholders_of(turns[index])
        texts = [self._dialect.try_render(self._dialect.adapt(turns), tools) for tools in (None, probes.TOOLS)]
        return any(wanted <= placeholders_in(text or "") for text in texts)

    def _probe_tools(self, has_system_turn: bool) -> bool:
        """Whether the template writes `tools`. Some do so only within a system turn, and some only without one."""
        turns = probe_chat([SYSTEM, USER] if has_system_turn else [USER])
        return probes.TOOL_NAME in (self._dialect.try_render(turns, probes.TOOLS, add_generation_prompt=True) or "")


def _without_tool_turns(turns: Sequence[Turn]) -> list[Turn]:
    """Leaves out calls and results. What the assistant said and thought on the way is joined to its answer."""
    kept: list[Turn] = []
    for turn in turns:
        if turn.role == "tool":
            continue
        goes_on_from_call = bool(kept) and bool(kept[-1].calls) and turn.is_reply
        if goes_on_from_call and kept[-1].weight == turn.weight:
            kept[-1] = _joined(kept[-1], turn)
        else:
            kept.append(turn)
    return [dataclasses.replace(turn, calls=[]) for turn in kept if turn.text.strip() or not turn.calls]


def _joined(first: Turn, second: Turn) -> Turn:
    """Returns the second reply, with the text and the reasoning of the first before its own."""
    text = "\n\n".join(filter(str.strip, (first.text, second.text)))
    reasoning = "\n\n".join(filter(None, (first.reasoning, second.reasoning)))
    think_block = second.think_block
    if first.reasoning and (first.think_block or second.think_block):
        think_block = f"{THINK_OPEN}\n{reasoning}\n{THINK_CLOSE}\n\n"
    return dataclasses.replace(second, text=text, reasoning=reasoning, think_block=think_block)
