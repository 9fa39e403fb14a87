"""What a reply is: all that follows the generation prompt for the turns before it, up to and with its stop token."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from padless.data.examples.chats.dialect import THINK_CLOSE, THINK_OPEN, Dialect
from padless.data.examples.chats.markers import UNCLEAR, Markers
from padless.data.examples.chats.probes import CALL, RESULT, USER, skeleton
from padless.data.examples.chats.turns import Turn
from padless.util.errors import BadRow


class Reply(NamedTuple):
    context: str
    text: str
    added_stop: str  # Where the template writes none at the end of a chat.


class Definition:
    def __init__(self, dialect: Dialect, markers: Markers) -> None:
        self._dialect, self._markers = dialect, markers

    def last_reply(self, turns: Sequence[Turn], tools: Any) -> Reply:
        """As the template writes it."""
        dialect, markers = self._dialect, self._markers
        whole = dialect.render(turns, tools)
        if len(turns) == 1:  # The chat opens with a reply, and templates take no empty chat.
            prompt = "".join(whole.partition(markers.header)[:2]) if markers.header in whole else ""
        else:
            prompt = dialect.render(turns[:-1], tools, opens_reply=True)
        unwritten, text = self._difference(prompt, whole)
        if unwritten is None:
            # Earlier turns are written otherwise once this reply follows them, so take it from a shorter chat.
            lead = skeleton([USER, CALL, RESULT] if turns[-2].role == "tool" else [USER])
            unwritten, text = self._difference(
                dialect.render(lead, opens_reply=True), dialect.render([*lead, turns[-1]])
            )
            if unwritten is None or not (whole.endswith(text) and prompt.endswith(unwritten)):
                raise BadRow(UNCLEAR)
        context = prompt.removesuffix(unwritten)
        if not markers.has_prompt and not context.rstrip(" ").endswith(markers.header) and markers.header in text:
            before, header, text = text.partition(markers.header)  # The header stands in for a generation prompt.
            context += before + header
        return Reply(context, *markers.closed(text, is_call=bool(turns[-1].calls)))

    def _difference(self, prompt: str, whole: str) -> tuple[str | None, str]:
        """The end of the generation prompt that the reply does not begin with, if only that differs; and the reply."""
        if whole.startswith(prompt):
            return "", whole[len(prompt) :]
        start = len(prompt) - len(self._markers.prompt)
        if not prompt.endswith(self._markers.prompt) or not whole.startswith(prompt[:start]):
            return None, ""
        end = start + len(self._markers.common_prefix(prompt[start:], whole[start:]))
        return prompt[end:], whole[end:]

    def with_reasoning(self, context: str, reply: str, turn: Turn) -> tuple[str, str]:
        """For a template that strips reasoning even from the last reply, though its model writes some."""
        opening = self._dialect.think_opening
        context = context.removesuffix(opening).removesuffix(THINK_OPEN)
        reply = reply.lstrip("\n").removeprefix(THINK_CLOSE).lstrip("\n")
        thought = f"{turn.reasoning}\n{THINK_CLOSE}\n\n{reply}"
        is_prompted = self._markers.prompt.endswith(opening)
        return (context + opening, thought) if is_prompted else (context, opening + thought)
