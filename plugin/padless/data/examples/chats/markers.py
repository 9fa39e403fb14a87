"""What a template writes before and after a reply."""

import contextlib
import itertools
import re
from collections.abc import Iterable

from padless.data.examples.chats.dialect import Dialect
from padless.data.examples.chats.probes import (
    CALL,
    REASONED_REPLY,
    REPLY,
    RESULT,
    USER,
    between,
    placeholder,
    probe_chat,
)
from padless.util.errors import BadRow

REPLIES_UNCLEAR = (
    "The replies cannot be told from the rest of what the chat template writes. Set another `chat_template`."
)

_BRACKETED = r"<[^<>\s]+>|\[[^\[\]\s]+\]"


def any_of(strings: Iterable[str]) -> str:
    """Returns a regular expression that matches the longest of these strings. With none, it never matches."""
    longest_first = sorted(strings, key=lambda string: (-len(string), string))
    return "|".join(map(re.escape, longest_first)) or "(?!)"


class Markers:
    """The strings that open and close a reply under one template, learnt from probes.

    A marker is an added token, or a word in angle or square brackets.

    Attributes:
        openings: Each text after which a reply may begin.
        header: The shortest of the openings.
        closings: Each text with which a reply may end.
        stop: What stops generation. It is added where the template does not write it at the end of a chat.
        call_stop: What stops generation after a tool call.
        has_generation_prompt: Whether `add_generation_prompt` changes what the template writes.
        generation_prompt: The text that `add_generation_prompt` adds.
    """

    def __init__(self, dialect: Dialect, added_tokens: set[str], eos: str) -> None:
        self._dialect = dialect
        self._eos = eos
        self._added_tokens = {token for token in added_tokens if token.strip()}
        self._marker = re.compile(f"{any_of(self._added_tokens)}|{_BRACKETED}")
        self._piece = re.compile(rf"{self._marker.pattern}|\w+|.", re.DOTALL)
        self.openings: set[str] = set()
        self.closings: set[str] = set()
        self.stop = self.call_stop = eos
        self._after_closing = ""
        try:
            self._learn_from_replies()
        except BadRow as error:
            raise error from None
        except ValueError:  # The template left a placeholder out.
            raise BadRow(REPLIES_UNCLEAR) from None
        with contextlib.suppress(ValueError):  # The template has no tools, which is reported where it matters.
            self._learn_from_tools()

    def common_prefix(self, first: str, second: str) -> str:
        """Returns the beginning that two texts share. It ends between markers or words, never within one."""
        shared = []
        for piece, other in zip(self._piece.findall(first), self._piece.findall(second), strict=False):
            if piece != other:
                break
            shared.append(piece)
        return "".join(shared)

    def close_reply(self, reply: str, *, is_call: bool) -> tuple[str, str]:
        """Returns a chat's last reply up to its stop token, and the stop token if the template has not written it."""
        endings = (*self.closings, self._eos) if self._eos else tuple(self.closings)
        for text in (reply.removesuffix(self._after_closing), reply.rstrip()):
            if text.endswith(endings):
                return text, ""
        return reply, self.call_stop if is_call else self.stop

    def _learn_from_replies(self) -> None:
        chat = probe_chat([USER, REPLY, USER, REPLY])
        text = self._dialect.render(chat)
        self._learn_closings(between(text, placeholder(1), placeholder(2)), between(text, placeholder(3)))

        unprompted = between(self._dialect.render(chat[:1]), placeholder(0))
        prompted = between(self._dialect.render(chat[:1], add_generation_prompt=True), placeholder(0))
        before_replies = [between(text, placeholder(0), placeholder(1)), between(text, placeholder(2), placeholder(3))]
        if reasoned := self._dialect.try_render(probe_chat([USER, REASONED_REPLY])):
            before_replies.append(between(reasoned, placeholder(0)))
        self._learn_openings(unprompted, prompted, before_replies)

    def _learn_openings(self, unprompted: str, prompted: str, before_replies: list[str]) -> None:
        """Each argument is what follows a user's text: at the end of a chat, with a generation prompt, or a reply."""
        self.has_generation_prompt = unprompted != prompted
        prompt_start = len(self.common_prefix(unprompted, prompted)) if self.has_generation_prompt else 0
        self.generation_prompt = prompted[prompt_start:]
        shared_with_replies = [self.common_prefix(prompted, before_reply) for before_reply in before_replies]
        header = min(shared_with_replies, key=len)[prompt_start:]
        if self.has_generation_prompt and header.strip():
            # Whatever more of the prompt a reply begins with, such as an open thinking block, is not the reply's.
            later_pieces = self._piece.findall(self.generation_prompt[len(header) :])
            self.openings = {_trim_opening(text) for text in itertools.accumulate(later_pieces, initial=header)}
        else:
            user_closing = next((closing for closing in self.closings if closing in unprompted), None)
            header = before_replies[0].partition(user_closing)[2] if user_closing else before_replies[0]
            self.openings = {_trim_opening(header)} - {""}
        self.header = min(self.openings, key=len, default="")

    def _learn_closings(self, after_earlier: str, after_last: str) -> None:
        """The arguments are what the template writes after the text of an earlier reply, and of the last one."""
        shared = self._shared_closing(after_earlier, after_last)
        has_shared_marker = self._marker.search(shared) is not None
        earlier_marker = self._leading_marker(after_earlier)
        last_marker = self._leading_marker(after_last)
        if has_shared_marker:
            self.stop = shared.lstrip()
            self.closings = {self.stop}
            self._after_closing = after_last[len(shared) :]
        elif last_marker:  # The template closes the last reply in another way than earlier ones.
            self.stop = last_marker
            self.closings = {earlier_marker, last_marker} - {""}
            self._after_closing = after_last.partition(last_marker)[2]
        elif earlier_marker in self._added_tokens or earlier_marker.startswith("<|"):  # The next turn's header.
            self.stop = earlier_marker
            self.closings = {earlier_marker}
        self.call_stop = self.stop
        self._closes_last_reply = has_shared_marker or bool(last_marker)

    def _shared_closing(self, after_earlier: str, after_last: str) -> str:
        shared = self.common_prefix(after_last, after_earlier).rstrip()
        if self._eos and self._eos in shared:
            return shared.partition(self._eos)[0] + self._eos
        ends_with_eos = bool(self._eos) and self._eos in after_last
        if self._marker.search(after_last, len(shared)) and not ends_with_eos:
            # The chat ends on a generation prompt, whose beginning is also that of the user's header.
            first_marker = self._marker.search(shared)
            if first_marker:
                return shared[: first_marker.end()]
        return shared

    def _leading_marker(self, text: str) -> str:
        match = self._marker.match(text.lstrip())
        return match[0] if match else ""

    def _last_marker(self, text: str) -> str:
        markers = self._marker.findall(text)
        return markers[-1] if markers else ""

    def _learn_from_tools(self) -> None:
        chat = probe_chat([USER, CALL, RESULT])
        after_call = between(self._dialect.render(chat[:2]), placeholder(1, "argument"))
        before_result = between(self._dialect.render(chat), placeholder(1, "argument"), placeholder(2))
        if not self._closes_last_reply:
            call_end = len(self.common_prefix(after_call.rstrip(), before_result))
            next_marker = self._marker.search(before_result, call_end)
            if next_marker and self.closings:
                self.call_stop = next_marker[0]
                self.closings.add(next_marker[0])
        elif not any(closing in after_call for closing in self.closings):
            # A marker that only ends the call's own syntax stops nothing. One that names an end or a hand-over does.
            marker = self._last_marker(after_call)
            is_call_syntax = re.search(r"/|end|^<\w", marker) is not None
            if marker and after_call.rstrip().endswith(marker) and not is_call_syntax:
                self.closings.add(marker)

        after_result = between(self._dialect.render(chat, add_generation_prompt=True), placeholder(2))
        marker = self._last_marker(after_result)
        if marker and not any(opening in after_result for opening in self.openings):
            self.openings.add(marker)


def _trim_opening(text: str) -> str:
    return text.lstrip().rstrip(" ")  # A space at the end is part of the reply's first token.
