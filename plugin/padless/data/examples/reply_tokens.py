"""Tokenising the text of a chat, and finding which tokens each of its replies became."""

import bisect
import itertools
from collections.abc import Iterator
from operator import itemgetter

from padless.data.examples.chats.scan import Span
from padless.data.examples.chats.writer import MarkedText
from padless.data.examples.tokenizer import Offsets, Tokenizer
from padless.util.errors import BadRow


def reply_spans(offsets: Offsets, marked: MarkedText) -> list[Span]:
    """Returns, for each reply, the tokens that hold any of its characters.

    So a token that joins a header to a reply is trained.
    """
    spans = []
    for start, end in marked.replies:
        first = bisect.bisect_right(offsets, start, key=itemgetter(1))
        spans.append((first, bisect.bisect_left(offsets, end, first, key=itemgetter(0))))
    return spans


def tokenise_in_pieces(marked: MarkedText, tokenizer: Tokenizer) -> tuple[list[int], list[Span]]:
    """Returns the tokens of a text, and the span of each reply in them, for a Python tokenizer.

    That gives no offsets, so the replies and the pieces between them must add up to the whole.
    """
    edges = [0, *itertools.chain(*marked.replies), len(marked.text)]
    piece_texts = [marked.text[start:end] for start, end in itertools.pairwise(edges)]
    whole, *pieces = tokenizer.encode([marked.text, *piece_texts], special=False)
    if whole != list(itertools.chain(*pieces)):
        raise BadRow("A token spans the edge of a reply, and only a fast tokenizer can say which. Use one.")
    ends = list(itertools.accumulate(map(len, pieces)))
    return whole, list(zip(ends[:-1:2], ends[1::2], strict=True))


def tokenise_incrementally(texts: list[MarkedText], tokenizer: Tokenizer) -> Iterator[tuple[list[int], list[Span]]]:
    """Yields the tokens of each text, and the span of each reply in them.

    Each text mostly begins as the one before. No token spans a special one, so a text is tokenised only from the last
    special token that the two share.
    """
    previous_text = ""
    tokens: list[int] = []
    offsets: list[Span] = []
    for marked in texts:
        shared = _count_shared_tokens(previous_text, offsets, marked.text)
        kept = _last_special_index(tokens, shared - 2, tokenizer.special_ids)
        resume_at = offsets[kept][0] if kept else 0
        new_tokens, new_offsets = tokenizer.encode_with_offsets([marked.text[resume_at:]])[0]
        if kept and new_tokens[:1] != [tokens[kept]]:  # This tokenizer marks the beginning of a text.
            kept = resume_at = 0
            new_tokens, new_offsets = tokenizer.encode_with_offsets([marked.text])[0]
        tokens = tokens[:kept] + new_tokens
        offsets = offsets[:kept] + [(start + resume_at, end + resume_at) for start, end in new_offsets]
        previous_text = marked.text
        yield tokens, reply_spans(offsets, marked)


def _count_shared_tokens(previous_text: str, previous_offsets: list[Span], text: str) -> int:
    return bisect.bisect_left(previous_offsets, True, key=lambda span: not text.startswith(previous_text[: span[1]]))


def _last_special_index(tokens: list[int], latest: int, special_ids: set[int]) -> int:
    for index in range(latest, 0, -1):
        if tokens[index] in special_ids:
            return index
    return 0
