"""The fast way to find the replies of a whole chat: one rendering, and one scan for the template's markers."""

import re
from collections.abc import Sequence
from typing import Any

from padless.data.examples.chats.dialect import Dialect
from padless.data.examples.chats.markers import Markers, alternatives

Span = tuple[int, int]

_NEUTRAL = "\ue002"  # A private-use character.


class Scanner:
    def __init__(self, dialect: Dialect, markers: Markers, sample_replies: Sequence[str]) -> None:
        self._dialect, self._header = dialect, markers.header
        self._pattern = re.compile(f"({alternatives(markers.openings)})|{alternatives(markers.closings)}")
        self._quoted = re.compile(alternatives({each.strip() for each in markers.openings | markers.closings}))
        # A reply in several channels has headers within it, and perhaps a closing before each.
        self._has_inner_headers = bool(self._header) and any(self._header in each for each in sample_replies)
        self._inner_closings = {c for c in markers.closings if any(c + self._header in each for each in sample_replies)}
        self._call_closings = markers.closings - {markers.stop}

    def spans(self, messages: list[dict[str, Any]], tools: Any, text: str) -> list[Span]:
        """Each with its closing. The last runs to the end of the text if it has none."""
        if self._quotes_a_marker([messages, tools]):
            neutral = self._dialect.render_messages(*self._neutralised([messages, tools]))
            if len(neutral) != len(text):
                return []
            text = neutral
        spans: list[Span] = []
        start = None
        for marker in self._pattern.finditer(text):
            if marker[1]:
                start = start if start is not None and self._has_inner_headers else marker.end()
            elif start is None or (marker[0] in self._inner_closings and text.startswith(self._header, marker.end())):
                continue
            else:
                # What ends a call may also begin each of its results.
                spans += [] if start == marker.start() and marker[0] in self._call_closings else [(start, marker.end())]
                start = None
        return spans if start is None or not text[start:].strip() else [*spans, (start, len(text))]

    def _quotes_a_marker(self, value: Any) -> bool:
        if isinstance(value, str):
            return self._quoted.search(value) is not None
        if isinstance(value, dict):
            return any(self._quotes_a_marker(item) for key, item in value.items() if key != "role")
        return isinstance(value, list) and any(map(self._quotes_a_marker, value))

    def _neutralised(self, value: Any) -> Any:
        """A copy in which markers that the messages merely quote are no longer markers, at the same length."""
        if isinstance(value, str):
            return self._quoted.sub(lambda found: _NEUTRAL + found[0][1:], value)
        if isinstance(value, dict):
            return {key: item if key == "role" else self._neutralised(item) for key, item in value.items()}
        return [self._neutralised(item) for item in value] if isinstance(value, list) else value
