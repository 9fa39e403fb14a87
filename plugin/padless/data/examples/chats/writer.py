"""A chat as text with its replies marked: whole where a scan agrees with the definition, else reply by reply."""

import contextlib
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from padless.data.examples.chats import probes
from padless.data.examples.chats.definition import Definition, Reply
from padless.data.examples.chats.dialect import Dialect
from padless.data.examples.chats.markers import UNCLEAR, Markers
from padless.data.examples.chats.probes import (
    CALL,
    REPLY,
    RESULT,
    SYSTEM,
    USER,
    Kind,
    kind_of,
    labels_in,
    labels_of,
    skeleton,
)
from padless.data.examples.chats.scan import Scanner, Span
from padless.data.examples.chats.template import ChatTemplate
from padless.data.examples.chats.turns import Conversation, Turn
from padless.util.errors import BadRow

_REMEDY = "Set a `chat_template` that writes it, or take it out of the row."
_STANDARD_RESULT_KEYS = ("tool_call_id", "name")


class MarkedText(NamedTuple):
    text: str
    replies: list[Span]
    weights: list[float]  # A reply with 0 is only context.


class _Verdict(NamedTuple):
    """What a template does with one shape of chat."""

    can_scan: bool
    left_out: frozenset[str]  # The labels that a whole rendering lacks.


class ChatWriter:
    """For one template, with one set of variables."""

    def __init__(self, template: ChatTemplate, variables: dict[str, Any], added_tokens: set[str], eos: str) -> None:
        self._dialect = Dialect(template, variables)
        self._markers = Markers(self._dialect, added_tokens, eos)
        self._definition = Definition(self._dialect, self._markers)
        self._sample = functools.cache(self._sample_reply)
        kinds = (Kind("assistant", True, thinks, calls) for thinks, calls in ((True, 0), (False, 1), (False, 2)))
        samples = filter(None, (self._sample("user", kind) for kind in (*kinds, CALL._replace(has_reasoning=True))))
        self._scanner = Scanner(self._dialect, self._markers, [each.text for each in samples])
        self._verdict, self._agrees = functools.lru_cache(10_000)(self._judge), functools.cache(self._scan_agrees)
        self._keeps_history = functools.cache(self._probe_history)

    def write(self, chat: Conversation, target_responses: str, ledger: Counter[str]) -> list[MarkedText]:
        """One text, or one for each trained reply. `ledger` counts what is not trained as the row has it."""
        self._count_unread_keys(chat.turns, ledger)
        turns = self._dialect.arranged(chat.turns)
        ledger.update(chats=1, split_calls=sum(turn.continues for turn in turns))
        wanted = _trained_places(turns, target_responses, ledger)
        if wanted and (turns[wanted[-1]].reasoning or not self._markers.closings):
            turns = turns[: wanted[-1] + 1]  # What follows would make it history, without reasoning or a stop token.
        shape = tuple(map(kind_of, turns))
        self._check_tools(chat.tools, ledger)
        ledger["reasoning_without_place"] += sum(not self._has_place(turns, place) for place in wanted)
        is_rewritten = target_responses == "each" and not self._keeps_history(frozenset(shape), bool(chat.tools))
        if not is_rewritten and (whole := self._whole(turns, shape, chat.tools, wanted, ledger)):
            return [whole]
        replies = [self.in_context(turns[: place + 1], chat.tools) for place in wanted]
        self._check_nothing_is_left_out(shape, bool(chat.tools), wanted)
        weights = [turns[place].weight for place in wanted]
        if target_responses != "each" and replies and (chain := _as_one_text(replies, weights)):
            return [chain]
        texts = [_as_one_text([reply], [weight]) for reply, weight in zip(replies, weights, strict=True)]
        return list(filter(None, texts)) or [MarkedText(self._dialect.render(turns, chat.tools), [], [])]

    def last_reply(self, chat: Conversation) -> Reply:
        """The chat ends with it."""
        turns = self._dialect.arranged(chat.turns)
        self._check_tools(chat.tools, Counter())
        self._check_nothing_is_left_out(tuple(map(kind_of, turns)), bool(chat.tools), [len(turns) - 1])
        return self.in_context(turns, chat.tools)

    def in_context(self, turns: Sequence[Turn], tools: Any) -> Reply:
        """The last turn, in the context that the model would have had, and with its reasoning."""
        reply = self._definition.last_reply(turns, tools)
        if self._needs_reasoning_put_back(turns, len(turns) - 1):
            return Reply(*self._definition.with_reasoning(reply.context, reply.text, turns[-1]), reply.added_stop)
        return reply

    def _whole(
        self, turns: list[Turn], shape: tuple[Kind, ...], tools: Any, wanted: list[int], ledger: Counter[str]
    ) -> MarkedText | None:
        messages, places = self._dialect.messages(turns), [at for at, turn in enumerate(turns) if turn.is_reply]
        text = self._dialect.render_messages(messages, tools)
        verdict = self._verdict(shape, bool(tools))
        if not verdict.can_scan or len(spans := self._scanner.spans(messages, tools, text)) != len(places):
            return None
        if spans[-1][1] == len(text):
            reply, stop = self._markers.closed(text[spans[-1][0] :], is_call=bool(turns[places[-1]].calls))
            text += stop
            spans[-1] = spans[-1][0], spans[-1][0] + len(reply + stop)
        lost = [at for at in wanted if {probes.label(at), probes.label(at, "thought")} & verdict.left_out]
        if lost and lost[-1] == places[-1] and self._needs_reasoning_put_back(turns, lost.pop()):
            start, end = spans[-1]
            context, reply = self._definition.with_reasoning(text[:start], text[start:end], turns[places[-1]])
            text, spans[-1] = context + reply + text[end:], (len(context), len(context + reply))
        ledger["reasoning_dropped"] += sum(self._has_place(turns, at) for at in lost)
        trained = set(wanted)
        return MarkedText(text, spans, [turns[at].weight * (at in trained) for at in places])

    def _sample_reply(self, after: str, kind: Kind) -> Reply | None:
        with contextlib.suppress(BadRow):
            return self._definition.last_reply(skeleton(_shortest_chat(after, kind)), None)
        return None

    def _is_written_when_last(self, shape: Sequence[Kind], place: int, part: str) -> bool:
        after = shape[place - 1].role if place else "user"
        sample = self._sample(after, shape[place])
        return sample is not None and probes.label(len(_shortest_chat(after, REPLY)) - 1, part) in sample.text

    def _strips_reasoning(self, turns: Sequence[Turn], place: int) -> bool:
        """Even from the last reply."""
        kinds = [kind_of(turn) for turn in turns[max(place - 1, 0) : place + 1]]
        return bool(turns[place].reasoning) and not self._is_written_when_last(kinds, len(kinds) - 1, "thought")

    def _needs_reasoning_put_back(self, turns: Sequence[Turn], place: int) -> bool:
        return self._dialect.has_think_tags and self._strips_reasoning(turns, place)

    def _has_place(self, turns: Sequence[Turn], place: int) -> bool:
        return self._dialect.has_think_tags or not self._strips_reasoning(turns, place)

    def _scan_agrees(self, after: str, kind: Kind) -> bool:
        """On a reply of this kind at the end of a short chat."""
        turns, sample = skeleton(_shortest_chat(after, kind)), self._sample(after, kind)
        if sample is None:
            return False
        text = self._dialect.render(turns)
        spans = self._scanner.spans([], None, text)
        return bool(spans) and text[slice(*spans[-1])].strip() == sample.text.strip()

    def _judge(self, shape: tuple[Kind, ...], has_tools: bool) -> _Verdict:
        """With a label in place of each text, each reply's span must hold its own labels and no others."""
        turns = skeleton(shape)
        text = self._dialect.try_render(turns, probes.TOOLS if has_tools else None) or ""
        written, places = labels_in(text), [at for at, kind in enumerate(shape) if kind.role == "assistant"]
        left_out = frozenset(each for turn in turns for each in labels_of(turn)) - written
        spans = self._scanner.spans([], None, text)
        can_scan = (
            [labels_in(text[start:end]) for start, end in spans] == [labels_of(turns[at]) & written for at in places]
            and all(self._agrees(shape[at - 1].role if at else "user", shape[at]) for at in places)
            and all(self._may_be_left_out(shape, each) for each in left_out)
        )
        return _Verdict(can_scan, left_out)

    def _may_be_left_out(self, shape: Sequence[Kind], label: str) -> bool:
        """Reasoning may, which is counted. So may a call's text, where the template treats that as reasoning."""
        place, part, _ = probes.LABEL.findall(label)[0]
        is_a_calls_text = part == "text" and shape[int(place)].calls > 0
        return part == "thought" or (is_a_calls_text and self._is_written_when_last(shape, int(place), part))

    def _check_nothing_is_left_out(self, shape: tuple[Kind, ...], has_tools: bool, wanted: list[int]) -> None:
        shape = shape[: wanted[-1] + 1] if wanted else ()
        turns = skeleton(shape)
        written = labels_in("".join(self.in_context(turns, probes.TOOLS if has_tools else None))) if turns else set()
        for place, turn in enumerate(turns):
            for label in sorted(labels_of(turn) - written, key=lambda each: "call" not in each):
                if not self._may_be_left_out(shape, label):
                    what = "the text" if "text" in label else "a tool call"
                    raise BadRow(f"The chat template leaves out {what} of message {place + 1} ({turn.role}). {_REMEDY}")
            if place in wanted and place and not self._sample(shape[place - 1].role, shape[place]):
                raise BadRow(UNCLEAR)

    def _probe_history(self, kinds: frozenset[Kind], has_tools: bool) -> bool:
        """Whether replies of these kinds stay as they were generated, whatever follows them."""
        shape = [SYSTEM] * (SYSTEM in kinds)
        for kind in 2 * sorted(each for each in kinds if each.role == "assistant"):
            shape += [USER, kind, *[RESULT] * kind.calls, *[REPLY] * (kind.calls > 0)]
        turns, tools = skeleton([*shape, USER, REPLY]), probes.TOOLS if has_tools else None
        try:
            whole = self._dialect.render(turns, tools) + self._markers.stop
            replies = [self.in_context(turns[: at + 1], tools) for at, turn in enumerate(turns) if turn.is_reply]
        except BadRow:
            return False
        return all(whole.startswith("".join(reply)) for reply in replies)

    @functools.cached_property
    def _writes_tools(self) -> bool:
        return probes.TOOL_NAME in self._dialect.render(skeleton([USER]), probes.TOOLS, opens_reply=True)

    def _check_tools(self, tools: Any, ledger: Counter[str]) -> None:
        if tools and not self._writes_tools:
            if not self._dialect.takes_calls:
                raise BadRow(f"The chat template leaves out the field `tools`. {_REMEDY}")
            ledger["tools_without_place"] += 1

    def _count_unread_keys(self, turns: list[Turn], ledger: Counter[str]) -> None:
        for turn in turns:
            for key in turn.extras:
                if not (turn.role == "tool" and key in _STANDARD_RESULT_KEYS) and not self._dialect.reads_key(
                    turn, key
                ):
                    ledger[f"unread:{key}"] += 1
            for key in (key for call in turn.calls for key in call.extras or ()):
                ledger[f"unread:{key}"] += not self._dialect.reads_call_key(key)


def _shortest_chat(after: str, kind: Kind) -> list[Kind]:
    return [USER, CALL, RESULT, kind] if after == "tool" else [USER, kind]


def _trained_places(turns: list[Turn], target_responses: str, ledger: Counter[str]) -> list[int]:
    wanted = [place for place, turn in enumerate(turns) if turn.is_reply and turn.weight]
    firsts = [place for place in wanted if not turns[place].continues]
    if target_responses == "last" and firsts:
        ledger["unused_replies"] += len(firsts) - 1
        wanted = wanted[wanted.index(firsts[-1]) :]
    ledger["empty_replies"] += sum(
        not (turns[at].text.strip() or turns[at].calls or turns[at].reasoning) for at in wanted
    )
    return wanted


def _as_one_text(replies: list[Reply], weights: list[float]) -> MarkedText | None:
    """None unless the last reply's context holds each earlier one as it was generated."""
    text, spans = "".join(replies[-1]), []
    for reply in replies:
        if not text.startswith(reply.context + reply.text):
            return None
        end = len(reply.context + reply.text)
        spans.append((len(reply.context), end + len(reply.added_stop) * text.startswith(reply.added_stop, end)))
    return MarkedText(text, spans, weights)
