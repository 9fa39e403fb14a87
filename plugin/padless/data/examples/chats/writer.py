"""A chat as text with its replies marked: whole where a scan finds what `ReplyFinder` would, else reply by reply."""

import functools
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from padless.data.examples.chats import probes
from padless.data.examples.chats.dialect import Dialect
from padless.data.examples.chats.markers import REPLIES_UNCLEAR, Markers
from padless.data.examples.chats.message_keys import check_unread_key
from padless.data.examples.chats.parts import OptionalParts, no_place_for
from padless.data.examples.chats.probes import (
    CALL,
    REASONED_CALL,
    REASONED_REPLY,
    REPLY,
    RESULT,
    SYSTEM,
    USER,
    TurnKind,
    kind_of,
    parse_placeholder,
    placeholder,
    placeholders_in,
    placeholders_of,
    probe_chat,
)
from padless.data.examples.chats.replies import Reply, ReplyFinder
from padless.data.examples.chats.scan import Scanner, Span
from padless.data.examples.chats.template import ChatTemplate
from padless.data.examples.chats.turns import Conversation, JsonObject, Tools, Turn, reply_indices
from padless.data.examples.chats.windows import replies_in_context
from padless.util.corrections import note_correction
from padless.util.errors import BadRow

_REMEDY = "Set a `chat_template` that writes it, or take it out of the row."
_STANDARD_RESULT_KEYS = ("tool_call_id", "name")
# Replies that a template may write in several channels.
_COMPOUND_REPLIES = (REASONED_REPLY, REPLY._replace(calls=1), REPLY._replace(calls=2), REASONED_CALL)

_Shape = tuple[TurnKind, ...]  # The kind of each turn of a chat.


class MarkedText(NamedTuple):
    """The text of one sequence, with the characters and the weight of each reply in it."""

    text: str
    replies: list[Span]
    weights: list[float]  # A reply with 0 is only context.


class _ShapeReport(NamedTuple):
    """What a template does with one shape of chat."""

    can_scan: bool
    left_out: frozenset[str]  # The placeholders that a whole rendering lacks.


class ChatWriter:
    """Writes chats with one template and one set of variables, and marks their replies."""

    def __init__(
        self,
        template: ChatTemplate,
        variables: JsonObject,
        added_tokens: set[str],
        eos: str,
        ignore_fields: Collection[str] = (),
    ) -> None:
        self._template = template
        self._dialect = Dialect(template, variables)
        self._parts = OptionalParts(self._dialect, ignore_fields)
        self._markers = Markers(self._dialect, added_tokens, eos)
        self._finder = ReplyFinder(self._dialect, self._markers)
        # A probe's answer depends on the kinds of turns alone, so many chats share it.
        self._sample_reply = functools.cache(self._probe_reply)
        self._scan_agrees = functools.cache(self._probe_scan)
        self._shape_report = functools.lru_cache(10_000)(self._probe_shape)
        self._keeps_history = functools.cache(self._probe_history)
        samples = [self._sample_reply("user", kind) for kind in _COMPOUND_REPLIES]
        self._scanner = Scanner(self._dialect, self._markers, [sample.text for sample in samples if sample])

    def write(self, chat: Conversation, target_responses: str, counts: Counter[str]) -> list[MarkedText]:
        """Returns one text, or one for each trained reply. What is not trained as the row has it goes in `counts`."""
        chat = self._parts.without_ignored(chat)
        if self._template.adds_eos:
            note_correction("the tokenizer's EOS follows a reply in ChatML")
        if not reply_indices(chat.turns):  # Each was a call, which `ignore_fields` left out.
            counts["chats"] += 1
            return [MarkedText("", [], [])]
        self._count_unread_keys(chat.turns, counts)
        turns = self._dialect.adapt(chat.turns)
        counts.update(chats=1, split_calls=sum(turn.is_continuation for turn in turns))
        trained = _trained_indices(turns, target_responses, counts)
        if trained and (turns[trained[-1]].reasoning or not self._markers.closings):
            turns = turns[: trained[-1] + 1]  # What follows would make it history, without reasoning or a stop token.
        shape = tuple(map(kind_of, turns))
        has_tools = bool(chat.tools)
        if trained:
            self._parts.check(turns[: trained[-1] + 1], chat.tools)
            self._check_reasoning(turns, trained)

        needs_text_per_reply = target_responses == "each" and not self._keeps_history(frozenset(shape), has_tools)
        if not needs_text_per_reply:
            whole = self._write_whole(turns, shape, chat.tools, trained)
            if whole is not None:
                return [whole]

        written = replies_in_context(self._finder, turns, chat.tools, trained, self._template.switches)
        replies = [self._with_reasoning(reply, turns, index) for reply, index in zip(written, trained, strict=True)]
        self._check_nothing_is_left_out(shape, has_tools, trained)
        if not replies:
            return [MarkedText(self._dialect.render(turns, chat.tools), [], [])]
        weights = [turns[index].weight for index in trained]
        if target_responses != "each" and _are_nested(replies):
            return [_as_one_text(replies, weights)]
        return [_as_one_text([reply], [weight]) for reply, weight in zip(replies, weights, strict=True)]

    def last_reply(self, chat: Conversation) -> Reply:
        """Returns the reply that this chat ends with, in the context that the model would have had."""
        chat = self._parts.without_ignored(chat)
        if not chat.turns or not chat.turns[-1].is_reply:
            raise BadRow("The last reply is a tool call, which `ignore_fields` leaves out. Remove the row.")
        turns = self._dialect.adapt(chat.turns)
        self._parts.check(turns, chat.tools)
        self._check_nothing_is_left_out(tuple(map(kind_of, turns)), bool(chat.tools), [len(turns) - 1])
        return self._reply_in_context(turns, chat.tools)

    def _reply_in_context(self, turns: Sequence[Turn], tools: Tools) -> Reply:
        """Returns the last turn, in the context that the model would have had, and with its reasoning."""
        return self._with_reasoning(self._finder.last_reply(turns, tools), turns, len(turns) - 1)

    def _with_reasoning(self, reply: Reply, turns: Sequence[Turn], index: int) -> Reply:
        """Returns the reply of the turn with this index, with its reasoning put back if the template stripped it."""
        if self._needs_reasoning_put_back(turns, index):
            context, text = self._finder.with_reasoning(reply.context, reply.text, turns[index])
            return Reply(context, text, reply.added_stop)
        return reply

    def _write_whole(self, turns: list[Turn], shape: _Shape, tools: Tools, trained: list[int]) -> MarkedText | None:
        """Renders the chat once and scans it for replies.

        Returns None where the scan cannot be trusted, or where that text lacks a part of a trained reply.
        """
        messages = self._dialect.messages(turns)
        text = self._dialect.render_messages(messages, tools)
        report = self._shape_report(shape, bool(tools))
        if not report.can_scan:
            return None
        replies = reply_indices(turns)
        spans = self._scanner.spans(messages, tools, text)
        if len(spans) != len(replies):
            return None

        last = replies[-1]
        start, end = spans[-1]
        if end == len(text):
            reply, added_stop = self._markers.close_reply(text[start:], is_call=bool(turns[last].calls))
            text += added_stop
            end = start + len(reply) + len(added_stop)
        stripped = [index for index in trained if {placeholder(index), placeholder(index, "thought")} & report.left_out]
        if last in stripped and self._needs_reasoning_put_back(turns, last):
            stripped.remove(last)
            context, reply = self._finder.with_reasoning(text[:start], text[start:end], turns[last])
            text = context + reply + text[end:]
            start, end = len(context), len(context) + len(reply)
        if stripped:
            note_correction("an earlier reply is trained with the reasoning that the chat template drops from history")
            return None
        spans[-1] = start, end
        trained_set = set(trained)
        return MarkedText(text, spans, [turns[index].weight if index in trained_set else 0.0 for index in replies])

    def _probe_reply(self, previous_role: str, kind: TurnKind) -> Reply | None:
        """Returns a reply of this kind at the end of a short chat, or None if the template cannot write one."""
        try:
            return self._finder.last_reply(probe_chat(_shortest_chat(previous_role, kind)), None)
        except BadRow:
            return None

    def _is_written_when_last(self, shape: Sequence[TurnKind], index: int, part: str) -> bool:
        """Whether the template writes this part of a reply when that reply ends the chat."""
        previous_role = _role_before(shape, index)
        sample = self._sample_reply(previous_role, shape[index])
        index_in_sample = len(_shortest_chat(previous_role, REPLY)) - 1
        return sample is not None and placeholder(index_in_sample, part) in sample.text

    def _strips_reasoning(self, turns: Sequence[Turn], index: int) -> bool:
        """Whether this turn has reasoning that the template strips even from the last reply."""
        if not turns[index].reasoning:
            return False
        kinds = [kind_of(turn) for turn in turns[max(index - 1, 0) : index + 1]]
        return not self._is_written_when_last(kinds, len(kinds) - 1, "thought")

    def _needs_reasoning_put_back(self, turns: Sequence[Turn], index: int) -> bool:
        return self._dialect.has_think_tags and self._strips_reasoning(turns, index)

    def _check_reasoning(self, turns: Sequence[Turn], trained: list[int]) -> None:
        """Refuses reasoning that the template cannot write.

        A template that has a place for reasoning may drop it from replies that are only context, as it does in use.
        """
        if self._dialect.has_think_tags:
            return
        for index in trained if self._dialect.takes_reasoning else range(trained[-1] + 1):
            if not self._strips_reasoning(turns, index):
                continue
            if self._sample_reply(turns[index - 1].role if index else "user", kind_of(turns[index])) is None:
                continue  # The template takes no such reply at all, which is reported with its own cause.
            note_correction("reasoning that the chat template leaves out is refused")
            raise no_place_for(f"the reasoning of message {index + 1}", "reasoning")

    def _probe_scan(self, previous_role: str, kind: TurnKind) -> bool:
        """Whether a scan and `ReplyFinder` agree on a reply of this kind at the end of a short chat."""
        sample = self._sample_reply(previous_role, kind)
        if sample is None:
            return False
        text = self._dialect.render(probe_chat(_shortest_chat(previous_role, kind)))
        spans = self._scanner.scan(text)
        if not spans:
            return False
        start, end = spans[-1]
        return text[start:end].strip() == sample.text.strip()

    def _probe_shape(self, shape: _Shape, has_tools: bool) -> _ShapeReport:
        """Scans a probe of this shape. Each reply's span must hold its own placeholders and no others."""
        turns = probe_chat(shape)
        text = self._dialect.try_render(turns, _probe_tools(has_tools)) or ""
        written = placeholders_in(text)
        left_out = frozenset(placeholders_of(*turns) - written)
        replies = reply_indices(turns)
        scanned = [placeholders_in(text[start:end]) for start, end in self._scanner.scan(text)]
        expected = [placeholders_of(turns[index]) & written for index in replies]
        can_scan = (
            scanned == expected
            and all(self._scan_agrees(_role_before(shape, index), shape[index]) for index in replies)
            and all(self._may_be_left_out(shape, word) for word in left_out)
        )
        return _ShapeReport(can_scan, left_out)

    def _may_be_left_out(self, shape: _Shape, word: str) -> bool:
        """Whether a template may omit what this placeholder stands for.

        From history it may omit reasoning, and a call's text, where it treats that as reasoning.
        """
        index, part = parse_placeholder(word)
        if part == "text" and shape[index].calls:
            return self._is_written_when_last(shape, index, part)
        return part == "thought"

    def _check_nothing_is_left_out(self, shape: _Shape, has_tools: bool, trained: list[int]) -> None:
        if not trained:
            return
        shape = shape[: trained[-1] + 1]
        turns = probe_chat(shape)
        written = placeholders_in(self._reply_in_context(turns, _probe_tools(has_tools)).with_context)
        trained_set = set(trained)
        for index, turn in enumerate(turns):
            calls_first = sorted(placeholders_of(turn) - written, key=lambda word: "call" not in word)
            for word in calls_first:
                if not self._may_be_left_out(shape, word):
                    what = "the text" if "text" in word else "a tool call"
                    raise BadRow(f"The chat template leaves out {what} of message {index + 1} ({turn.role}). {_REMEDY}")
            if index > 0 and index in trained_set and self._sample_reply(shape[index - 1].role, shape[index]) is None:
                raise BadRow(REPLIES_UNCLEAR)

    def _probe_history(self, kinds: frozenset[TurnKind], has_tools: bool) -> bool:
        """Whether replies of these kinds stay as they were generated, whatever follows them."""
        shape = [SYSTEM] if SYSTEM in kinds else []
        reply_kinds = sorted(kind for kind in kinds if kind.role == "assistant")
        for kind in 2 * reply_kinds:
            shape += [USER, kind]
            if kind.calls:
                shape += [RESULT] * kind.calls + [REPLY]
        turns = probe_chat([*shape, USER, REPLY])
        tools = _probe_tools(has_tools)
        try:
            whole = self._dialect.render(turns, tools) + self._markers.stop
            replies = [self._reply_in_context(turns[: index + 1], tools) for index in reply_indices(turns)]
        except BadRow:
            return False
        return all(whole.startswith(reply.with_context) for reply in replies)

    def _count_unread_keys(self, turns: list[Turn], counts: Counter[str]) -> None:
        """Counts the metadata that nothing reads, and refuses any other key that nothing reads."""
        for number, turn in enumerate(turns, 1):
            for key in turn.extras:
                is_standard = turn.role == "tool" and key in _STANDARD_RESULT_KEYS
                if not is_standard and not self._dialect.reads_key(turn, key):
                    check_unread_key(turn, key, turn.extras[key], f"message {number} ({turn.role})")
                    counts[f"unread:{key}"] += 1
            for call in turn.calls:
                for key, value in (call.extras or {}).items():
                    if not self._dialect.reads_call_key(key):
                        check_unread_key(turn, key, value, f"a call in message {number}")
                        counts[f"unread:{key}"] += 1


def _probe_tools(has_tools: bool) -> Tools:
    return probes.TOOLS if has_tools else None


def _role_before(shape: Sequence[TurnKind], index: int) -> str:
    return shape[index - 1].role if index else "user"


def _shortest_chat(previous_role: str, kind: TurnKind) -> list[TurnKind]:
    return [USER, CALL, RESULT, kind] if previous_role == "tool" else [USER, kind]


def _trained_indices(turns: list[Turn], target_responses: str, counts: Counter[str]) -> list[int]:
    """Returns the indices of the replies to train, and counts those that are passed over or empty."""
    trained = [index for index, turn in enumerate(turns) if turn.is_reply and turn.weight]
    reply_starts = [index for index in trained if not turns[index].is_continuation]
    if target_responses == "last" and reply_starts:
        marked = _marked_indices(turns, [index for index in trained if index < reply_starts[-1]])
        if marked:
            note_correction("an earlier reply that is marked as trained is trained")
        counts["unused_replies"] += sum(not turns[index].is_marked for index in reply_starts[:-1])
        trained = marked + [index for index in trained if index >= reply_starts[-1]]
    counts["empty_replies"] += sum(_is_empty(turns[index]) for index in trained)
    return trained


def _marked_indices(turns: list[Turn], indices: list[int]) -> list[int]:
    """Returns those of these replies that the row marks as trained, with the later parts of any that was split."""
    marked = []
    is_marked = False
    for index in indices:
        if not turns[index].is_continuation:
            is_marked = turns[index].is_marked
        if is_marked:
            marked.append(index)
    return marked


def _is_empty(turn: Turn) -> bool:
    return not (turn.text.strip() or turn.calls or turn.reasoning)


def _are_nested(replies: list[Reply]) -> bool:
    """Whether the last reply's context holds each earlier one as it was generated."""
    text = replies[-1].with_context
    return all(text.startswith(reply.context + reply.text) for reply in replies)


def _as_one_text(replies: list[Reply], weights: list[float]) -> MarkedText:
    """Marks replies that are nested in the text of the last one."""
    text = replies[-1].with_context
    spans = []
    for reply in replies:
        start = len(reply.context)
        end = start + len(reply.text)
        if text.startswith(reply.added_stop, end):
            end += len(reply.added_stop)
        spans.append((start, end))
    return MarkedText(text, spans, weights)
