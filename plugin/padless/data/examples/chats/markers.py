"""What a template writes before and after a reply."""

import contextlib
import itertools
import re
from collections.abc import Iterable

from padless.data.examples.chats.dialect import Dialect
from padless.data.examples.chats.probes import CALL, REPLY, RESULT, THOUGHTFUL, USER, between, label, skeleton
from padless.util.errors import BadRow

_MARKER = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
UNCLEAR = "The replies cannot be told from the rest of what the chat template writes. Set another `chat_template`."


def alternatives(strings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(strings, key=lambda string: (-len(string), string)))) or "(?!)"


class Markers:
    def __init__(self, dialect: Dialect, added_tokens: set[str], eos: str) -> None:
        self._dialect, self._eos = dialect, eos
        self._added = {token for token in added_tokens if token.strip()}
        self._marker = re.compile(f"{alternatives(self._added)}|{_MARKER}")
        self._piece = re.compile(rf"{self._marker.pattern}|\w+|.", re.DOTALL)
        self.openings: set[str] = set()
        self.closings: set[str] = set()
        # What stops generation, where the template does not write that at the end of a chat.
        self.stop = self.call_stop = eos
        self._after_closing = ""
        try:
            self._learn_from_replies()
        except ValueError as error:
            raise error if isinstance(error, BadRow) else BadRow(UNCLEAR) from None
        with contextlib.suppress(ValueError):  # The template has no tools, which is reported where it matters.
            self._learn_from_tools()

    def common_prefix(self, a: str, b: str) -> str:
        """It ends between markers or words, never within one."""
        pairs = zip(self._piece.findall(a), self._piece.findall(b), strict=False)
        return "".join(piece for piece, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    def closed(self, reply: str, *, is_call: bool) -> tuple[str, str]:
        """The last reply of a chat, up to its stop token; and the stop token, if the template has not written it."""
        for text in (reply.removesuffix(self._after_closing), reply.rstrip()):
            if text.endswith((*self.closings, *filter(None, [self._eos]))):
                return text, ""
        return reply, self.call_stop if is_call else self.stop

    def _learn_from_replies(self) -> None:
        render, chat = self._dialect.render, skeleton([USER, REPLY] * 2)
        text = render(chat)
        middle, last = between(text, label(1), label(2)), between(text, label(3))
        closed, opened = (between(render(chat[:1], opens_reply=opens), label(0)) for opens in (False, True))
        self.has_prompt = closed != opened
        self._learn_closings(self.common_prefix(last, middle).rstrip(), last, middle)
        closing = next((each for each in self.closings if each in closed), None)
        before_replies = [between(text, label(0), label(1)), between(text, label(2), label(3))]
        if thoughtful := self._dialect.try_render(skeleton([USER, THOUGHTFUL])):
            before_replies.append(between(thoughtful, label(0)))
        history = self.common_prefix(closed, opened) if self.has_prompt else ""
        self.prompt = opened[len(history) :]
        header = min((self.common_prefix(opened, each) for each in before_replies), key=len)[len(history) :]
        if self.has_prompt and header.strip():
            # Whatever more of the prompt a reply begins with, such as an open thinking block, is not the reply's.
            more = self._piece.findall(self.prompt[len(header) :])
            self.openings = {each.lstrip().rstrip(" ") for each in itertools.accumulate(more, initial=header)}
        else:
            header = before_replies[0].partition(closing)[2] if closing else before_replies[0]
            self.openings = {header.lstrip().rstrip(" ")} - {""}  # A space is part of the reply's first token.
        self.header = min(self.openings, key=len, default="")

    def _learn_closings(self, common: str, last: str, middle: str) -> None:
        if self._eos and self._eos in common:
            common = "".join(common.partition(self._eos)[:2])
        elif self._marker.search(last, len(common)) and not (self._eos and self._eos in last):
            # The chat ends on a generation prompt, whose beginning is also that of the user's header.
            common = common[: found.end()] if (found := self._marker.search(common)) else common
        first_in_middle, first_in_last = (self._marker.match(each.lstrip()) for each in (middle, last))
        if self._marker.search(common):
            self.closings, self.stop = {common.lstrip()}, common.lstrip()
            self._after_closing = last[len(common) :]
        elif first_in_last:  # It closes the last reply in another way than earlier ones.
            self.closings = {found[0] for found in (first_in_middle, first_in_last) if found}
            self.stop, self._after_closing = first_in_last[0], last.partition(first_in_last[0])[2]
        elif first_in_middle and (first_in_middle[0] in self._added or first_in_middle[0].startswith("<|")):
            self.closings, self.stop = {first_in_middle[0]}, first_in_middle[0]  # The next turn's header.
        self.call_stop, self._closes_last = self.stop, bool(first_in_last or self._marker.search(common))

    def _learn_from_tools(self) -> None:
        render, chat = self._dialect.render, skeleton([USER, CALL, RESULT, REPLY])
        after_call = between(render(chat[:2]), label(1, "argument"))
        before_result = between(render(chat[:3]), label(1, "argument"), label(2))
        if not self._closes_last:
            following = self._marker.search(before_result, len(self.common_prefix(after_call.rstrip(), before_result)))
            if following and self.closings:
                self.call_stop = following[0]
                self.closings.add(following[0])
        elif not any(each in after_call for each in self.closings):
            # A marker that only ends the call's own syntax stops nothing. One that names an end or a hand-over does.
            last = (self._marker.findall(after_call) or [""])[-1]
            if after_call.rstrip().endswith(last) and not re.search(r"/|end|^<\w", last) and last:
                self.closings.add(last)
        after_result = between(render(chat[:3], opens_reply=True), label(2))
        if not any(each in after_result for each in self.openings):
            self.openings.update(self._marker.findall(after_result)[-1:])
