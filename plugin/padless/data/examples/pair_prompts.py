"""The prompt of a pair of chats: keeping it the same on both sides, and shortening it."""

import bisect
import dataclasses
from collections.abc import Callable

from padless.data.examples.branches import common_length
from padless.data.examples.chats.turns import Conversation, Turn
from padless.data.examples.chats.writer import MarkedText
from padless.util.corrections import note_correction
from padless.util.errors import BadRow

ChatPair = tuple[Conversation, Conversation]  # The chosen chat and the rejected one, each with the prompt.

_LONGEST_OPENING = 40  # Characters that a template may put between a reply's header and the reply, such as `<think>`.
_LEAST_TEXT = 16  # Characters of each turn that are kept before the system turn loses any.
# The ways to shorten texts, in the order that they are tried: whether the system turn is cut too, and the share of
# `max_seq_len` that the prompt may take at the cost of the answers' ends.
_ATTEMPTS = ((False, 0.0), (False, 0.5), (False, 0.75), (True, 0.5), (True, 0.875))


def are_trained_from_prompt(chats: ChatPair, target_responses: str) -> bool:
    """Whether the first trained reply of each side follows the same turns."""
    prompts = []
    for chat in chats:
        trained = _trained_indices(chat)
        if not trained:
            return False
        prompts.append(chat.turns[: trained[-1 if target_responses == "last" else 0]])
    return prompts[0] == prompts[1]


def with_one_prompt(chosen: MarkedText, rejected: MarkedText) -> tuple[MarkedText, MarkedText]:
    """Returns the two texts, with what a template opens only one reply with, such as `<think>`, as part of it."""
    prompts = [side.text[: side.replies[_first_trained(side)][0]] for side in (chosen, rejected)]
    if prompts[0] == prompts[1]:
        return chosen, rejected
    note_correction("both sides of a pair have the same prompt")
    shared = len(prompts[0][: common_length(*prompts)].rstrip("<[|/"))  # A marker is not split.
    if max(map(len, prompts)) - shared > _LONGEST_OPENING:
        raise BadRow(
            "The chat template writes another prompt for the chosen answer than for the rejected one. If only one "
            "has reasoning, set `ignore_fields: [reasoning]`. Otherwise set another `chat_template`."
        )
    return _trained_from(shared, chosen), _trained_from(shared, rejected)


def with_shorter_prompt(chats: ChatPair, length_of: Callable[[ChatPair], int], room: int, limit: int) -> ChatPair:
    """Returns the pair without its oldest exchanges, and then without some text, so that its prompt fits.

    Args:
        chats: The pair.
        length_of: Gives the number of tokens in a pair's prompt.
        room: How many tokens the prompt should have at most. It gets more if its turns cannot be made that short.
        limit: The most tokens of a prompt with its answer.
    """

    def without_oldest(exchanges: int) -> ChatPair:
        return chats[0].without_oldest(exchanges), chats[1].without_oldest(exchanges)

    prompt_turns = _count_prompt_turns(chats)
    old_exchanges = min(sum(0 < start < prompt_turns for start in chat.exchange_starts()) for chat in chats)
    fewest = bisect.bisect_left(range(old_exchanges), True, key=lambda count: length_of(without_oldest(count)) <= room)
    latest = without_oldest(fewest)
    if length_of(latest) <= room:
        return latest
    for cuts_system, share in _ATTEMPTS:
        shorter = _with_texts_that_fit(latest, length_of, max(room, int(share * limit)), cuts_system=cuts_system)
        if shorter is not None:
            return shorter
    return latest


def _with_texts_that_fit(
    chats: ChatPair, length_of: Callable[[ChatPair], int], room: int, *, cuts_system: bool
) -> ChatPair | None:
    """Cuts the prompt's longest texts to one length, the greatest that fits. Returns None if none does."""
    count = _count_prompt_turns(chats)
    prompt = chats[0].turns[:count]

    def keeping(characters: int) -> ChatPair:
        turns = [_cut(turn, characters) if cuts_system or turn.role != "system" else turn for turn in prompt]
        chosen, rejected = (chat._replace(turns=turns + chat.turns[count:]) for chat in chats)
        return chosen, rejected

    least = 1 if cuts_system else _LEAST_TEXT
    if length_of(keeping(least)) > room:
        return None
    longer = range(least + 1, max((len(turn.text) for turn in prompt), default=0) + 1)
    return keeping(least + bisect.bisect_left(longer, True, key=lambda size: length_of(keeping(size)) > room))


def _cut(turn: Turn, characters: int) -> Turn:
    """A system turn keeps its beginning. Any other keeps its end, which is what asks for the answer."""
    if len(turn.text) <= characters:
        return turn
    text = turn.text.lstrip()[:characters] if turn.role == "system" else turn.text.rstrip()[-characters:]
    return dataclasses.replace(turn, text=text)


def _count_prompt_turns(chats: ChatPair) -> int:
    first_trained = [index for chat in chats for index in _trained_indices(chat)[:1]]
    return min([common_length(chats[0].turns, chats[1].turns), *first_trained])


def _trained_indices(chat: Conversation) -> list[int]:
    return [index for index, turn in enumerate(chat.turns) if turn.is_reply and turn.weight]


def _first_trained(side: MarkedText) -> int:
    return next(index for index, weight in enumerate(side.weights) if weight)


def _trained_from(start: int, side: MarkedText) -> MarkedText:
    replies, first = list(side.replies), _first_trained(side)
    replies[first] = start, replies[first][1]
    return side._replace(replies=replies)
