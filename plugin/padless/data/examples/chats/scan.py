"""The fast way to find the replies of a whole chat: one rendering, and one scan for the template's markers."""

import re
from collections.abc import Sequence

from padless.data.examples.chats.dialect import Dialect
from padless.data.examples.chats.markers import Markers, any_of
from padless.data.examples.chats.turns import Json, JsonObject, Tools

Span = tuple[int, int]  # A start and an end, in characters or in tokens.

_PRIVATE_USE_CHARACTER = "\ue002"


class Scanner:
    """Finds the replies in a rendered chat, by the openings and closings of its template."""

    def __init__(self, dialect: Dialect, markers: Markers, sample_replies: Sequence[str]) -> None:
        self._dialect = dialect
        self._header = markers.header
        self._opening_or_closing = re.compile(f"(?P<opening>{any_of(markers.openings)})|{any_of(markers.closings)}")
        self._quoted_marker = re.compile(any_of({marker.strip() for marker in markers.openings | markers.closings}))
        self._call_closings = markers.closings - {markers.stop}

        def is_in_a_reply(text: str) -> bool:
            return any(text in reply for reply in sample_replies)

        # A reply in several channels has headers within it, and perhaps a closing before each.
        self._has_inner_headers = bool(self._header) and is_in_a_reply(self._header)
        self._inner_closings = {closing for closing in markers.closings if is_in_a_reply(closing + self._header)}

    def spans(self, messages: list[JsonObject], tools: Tools, text: str) -> list[Span]:
        """Returns the characters of each reply, with its closing, in the text that these messages rendered to.

        The last reply runs to the end of the text if it has no closing.
        """
        if not self._quotes_a_marker([messages, tools]):
            return self.scan(text)
        escaped = self._dialect.render_messages(self._escape_markers(messages), self._escape_markers(tools))
        return self.scan(escaped) if len(escaped) == len(text) else []

    def scan(self, text: str) -> list[Span]:
        """Returns the characters of each reply, in the text of a chat whose messages quote no marker."""
        spans: list[Span] = []
        start = None  # Where the open reply began.
        for marker in self._opening_or_closing.finditer(text):
            if marker["opening"]:
                if start is None or not self._has_inner_headers:
                    start = marker.end()
                continue
            if start is None:
                continue
            if marker[0] in self._inner_closings and text.startswith(self._header, marker.end()):
                continue
            # What ends a call may also begin each of its results.
            begins_a_result = start == marker.start() and marker[0] in self._call_closings
            if not begins_a_result:
                spans.append((start, marker.end()))
            start = None
        if start is not None and text[start:].strip():
            spans.append((start, len(text)))
        return spans

    def _quotes_a_marker(self, value: Json) -> bool:
        if isinstance(value, str):
            return self._quoted_marker.search(value) is not None
        if isinstance(value, dict):
            return any(self._quotes_a_marker(item) for key, item in value.items() if key != "role")
        return isinstance(value, list) and any(map(self._quotes_a_marker, value))

    def _escape_markers(self, value: Json) -> Json:
        """Returns a copy in which markers that the messages merely quote are no longer markers, at the same length."""
        if isinstance(value, str):
            return self._quoted_marker.sub(lambda marker: _PRIVATE_USE_CHARACTER + marker[0][1:], value)
        if isinstance(value, dict):
            return {key: item if key == "role" else self._escape_markers(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape_markers(item) for item in value]
        return value
