"""What a reply is: all that follows the generation prompt for the turns before it, up to and with its stop token."""

from collections.abc import Sequence
from typing import NamedTuple

from padless.data.examples.chats.dialect import THINK_CLOSE, THINK_OPEN, Dialect
from padless.data.examples.chats.markers import REPLIES_UNCLEAR, Markers
from padless.data.examples.chats.probes import CALL, RESULT, USER, probe_chat
from padless.data.examples.chats.turns import Tools, Turn
from padless.util.errors import BadRow


class Reply(NamedTuple):
    """A reply as its template writes it, after the text that the model would have been prompted with."""

    context: str
    text: str
    added_stop: str  # The stop token, where the template writes none at the end of a chat.

    @property
    def with_context(self) -> str:
        return self.context + self.text + self.added_stop


class _Split(NamedTuple):
    """A rendered chat, split where it parts from the generation prompt for its last reply."""

    unused_prompt: str  # The end of the generation prompt that the reply does not begin with.
    reply: str


class ReplyFinder:
    """Finds a reply by rendering the chat with it and without it. This is exact, and slower than `Scanner`."""

    def __init__(self, dialect: Dialect, markers: Markers) -> None:
        self._dialect = dialect
        self._markers = markers

    def last_reply(self, turns: Sequence[Turn], tools: Tools) -> Reply:
        """Returns the last of these turns as the template writes it."""
        markers = self._markers
        whole = self._dialect.render(turns, tools)
        if len(turns) > 1:
            prompt = self._dialect.render(turns[:-1], tools, add_generation_prompt=True)
        elif markers.header and markers.header in whole:  # The chat opens with a reply. Templates take no empty chat.
            before, header, _ = whole.partition(markers.header)
            prompt = before + header
        else:
            prompt = ""
        unused_prompt, text = self._split(prompt, whole) or self._split_shorter_chat(turns, prompt, whole)
        context = prompt.removesuffix(unused_prompt)
        lacks_header = not markers.has_generation_prompt and not context.rstrip(" ").endswith(markers.header)
        if lacks_header and markers.header in text:  # The header stands in for a generation prompt.
            before, header, text = text.partition(markers.header)
            context += before + header
        text, added_stop = markers.close_reply(text, is_call=bool(turns[-1].calls))
        return Reply(context, text, added_stop)

    def _split(self, prompt: str, whole: str) -> _Split | None:
        """Returns None if the two texts already differ before the generation prompt."""
        if whole.startswith(prompt):
            return _Split("", whole[len(prompt) :])
        generation_prompt = self._markers.generation_prompt
        start = len(prompt) - len(generation_prompt)
        if not prompt.endswith(generation_prompt) or not whole.startswith(prompt[:start]):
            return None
        end = start + len(self._markers.common_prefix(prompt[start:], whole[start:]))
        return _Split(prompt[end:], whole[end:])

    def _split_shorter_chat(self, turns: Sequence[Turn], prompt: str, whole: str) -> _Split:
        """Takes the reply from a short chat, where a template writes earlier turns otherwise once it follows them."""
        lead = probe_chat([USER, CALL, RESULT] if turns[-2].role == "tool" else [USER])
        short_prompt = self._dialect.render(lead, add_generation_prompt=True)
        split = self._split(short_prompt, self._dialect.render([*lead, turns[-1]]))
        if split is None or not whole.endswith(split.reply) or not prompt.endswith(split.unused_prompt):
            raise BadRow(REPLIES_UNCLEAR)
        return split

    def with_reasoning(self, context: str, reply: str, turn: Turn) -> tuple[str, str]:
        """Returns the context and the reply with the turn's reasoning put back.

        Some templates strip reasoning even from the last reply, though their model writes some.
        """
        opening = self._dialect.think_opening
        context = context.removesuffix(opening).removesuffix(THINK_OPEN)
        reply = reply.lstrip("\n").removeprefix(THINK_CLOSE).lstrip("\n")
        reasoned_reply = f"{turn.reasoning}\n{THINK_CLOSE}\n\n{reply}"
        if self._markers.generation_prompt.endswith(opening):
            return context + opening, reasoned_reply
        return context, opening + reasoned_reply
