"""Finding many replies of one chat, each in its own context, with rendering that grows in proportion to the chat.

From one reply to the next, most templates change only the end of the context: they write the new turns, and perhaps
write the latest exchange again without its reasoning. So that change is read from a window of the chat that lacks the
older turns, and applied to the context before. Some replies are then rendered with the whole chat, as a check.
"""

import bisect
import contextlib
import itertools
from collections.abc import Sequence

from padless.data.examples.branches import common_length
from padless.data.examples.chats.probes import kind_of
from padless.data.examples.chats.replies import Reply, ReplyFinder
from padless.data.examples.chats.turns import Tools, Turn, reply_indices
from padless.util.errors import BadRow

_FEW_REPLIES = 8  # Up to here, windows are no faster.


def replies_in_context(
    finder: ReplyFinder, turns: list[Turn], tools: Tools, indices: list[int], switches: Sequence[str]
) -> list[Reply]:
    """Returns what `finder.last_reply` gives for the chat up to each of these replies.

    `switches` are the words that the template looks for in messages, such as `/no_think`.
    """
    if len(indices) > _FEW_REPLIES and not _may_switch_modes(turns, switches):
        with contextlib.suppress(BadRow):  # The template may refuse a window, and still take the chat.
            replies = _from_windows(finder, turns, tools, indices)
            if replies and _agree_with_whole_chat(finder, turns, tools, dict(zip(indices, replies, strict=True))):
                return replies
    return [finder.last_reply(turns[: index + 1], tools) for index in indices]


def _may_switch_modes(turns: list[Turn], switches: Sequence[str]) -> bool:
    """Whether a turn that a window lacks could change how the template writes later ones."""
    later_turns = list(itertools.dropwhile(lambda turn: turn.role == "system", turns))
    if any(turn.role == "system" for turn in later_turns):
        return True
    return any(word in turn.text for turn in later_turns if not turn.is_reply for word in switches)


def _from_windows(finder: ReplyFinder, turns: list[Turn], tools: Tools, indices: list[int]) -> list[Reply] | None:
    """Returns None if a window's change does not fit the context that it is for."""
    windows = _Windows(turns)
    replies = [finder.last_reply(turns[: indices[0] + 1], tools)]
    for previous, index in itertools.pairwise(indices):
        lead = windows.before(previous, index)
        old_context = finder.last_reply([*lead, turns[previous]], tools).context
        reply = finder.last_reply(lead + turns[previous : index + 1], tools)
        unchanged = common_length(old_context, reply.context)
        removed, added = old_context[unchanged:], reply.context[unchanged:]
        if not replies[-1].context.endswith(removed):
            return None
        replies.append(reply._replace(context=replies[-1].context.removesuffix(removed) + added))
    return replies


def _agree_with_whole_chat(finder: ReplyFinder, turns: list[Turn], tools: Tools, replies: dict[int, Reply]) -> bool:
    """Checks the latest reply of each kind. Its context is made of all the changes before it."""
    latest = {(turns[index - 1].role, kind_of(turns[index])): index for index in replies}
    return all(finder.last_reply(turns[: index + 1], tools) == replies[index] for index in latest.values())


class _Windows:
    """Chooses the turns of a chat that stand in for all that comes before a reply."""

    def __init__(self, turns: list[Turn]) -> None:
        self._turns = turns
        self._replies = reply_indices(turns)
        roles = itertools.pairwise(["", *(turn.role for turn in turns)])
        self._exchange_starts = [index for index, (before, role) in enumerate(roles) if role == "user" != before]

    def before(self, reply: int, next_reply: int) -> list[Turn]:
        """Returns the turns to put before `reply`, to see how its context becomes that of `next_reply`."""
        turns, starts = self._turns, self._exchange_starts
        exchange = bisect.bisect_right(starts, reply) - 1
        if exchange < 0:
            return turns[:reply]
        system_turns = turns[: starts[0]]
        is_same_exchange = bisect.bisect_right(starts, next_reply) - 1 == exchange
        first_reply = self._replies[bisect.bisect_left(self._replies, starts[exchange])]
        if is_same_exchange and first_reply < reply:  # One request may have any number of tool calls.
            reply_before = self._replies[bisect.bisect_left(self._replies, reply) - 1]
            return system_turns + turns[starts[exchange] : first_reply] + turns[reply_before:reply]
        return system_turns + turns[starts[max(exchange - 1, 0)] : reply]
