"""The tokens of one row, with what is trained in them."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

from padless.data.examples.chats.writer import MarkedText
from padless.data.examples.tokenizer import Tokenizer
from padless.util.errors import BadRow

Target = tuple[int, int, float]  # The start and end of some trained tokens, and their weight.


class Branch(NamedTuple):
    """A sequence that begins with `common` tokens of the one before. Targets are at positions in the sequence."""

    tokens: list[int]
    targets: list[Target]  # In order, and not overlapping.
    common: int = 0

    @property
    def end(self) -> int:
        return self.common + len(self.tokens)

    @property
    def is_trained(self) -> bool:
        return any(end > max(start, 1) for start, end, _ in self.targets)  # Nothing predicts the first token.

    def cut(self, limit: int) -> "Branch":
        targets = [(start, min(end, limit), weight) for start, end, weight in self.targets if start < limit]
        return Branch(self.tokens[: max(0, limit - self.common)], targets, min(self.common, limit))


Branches = list[Branch]  # A tree in depth-first order. Most have one branch.


def size_of(example: Branches) -> int:
    return sum(len(branch.tokens) for branch in example)


def as_tree(sequences: Iterable[tuple[list[int], list[Target]]]) -> Branches:
    """A sequence that goes on from the whole of the one before becomes part of it."""
    tree: Branches = []
    previous: list[int] = []
    for tokens, targets in sequences:
        common = min([len(previous), len(tokens), *(start for start, _, _ in targets[:1])])
        common = bisect.bisect_left(range(1, common + 1), True, key=lambda size: tokens[:size] != previous[:size])
        if tree and common == len(previous):
            tree[-1].tokens.extend(tokens[common:])
            tree[-1].targets.extend(targets)
        else:
            tree.append(Branch(tokens[common:], list(targets), common))
        previous = tokens
    return tree


def sequences_of(example: Branches) -> Iterable[tuple[list[int], list[Target]]]:
    tokens: list[int] = []
    for branch in example:
        tokens = tokens[: branch.common] + branch.tokens
        yield tokens, branch.targets


def token_spans(offsets: Sequence[tuple[int, int]], marked: MarkedText) -> list[tuple[int, int]]:
    """For each reply, the tokens that hold any of its characters. So one that joins a header to it is trained."""
    spans = []
    for start, end in marked.replies:
        first = bisect.bisect_right(offsets, start, key=itemgetter(1))
        spans.append((first, bisect.bisect_left(offsets, end, first, key=itemgetter(0))))
    return spans


def tokenise_in_pieces(marked: MarkedText, tokenizer: Tokenizer) -> tuple[list[int], list[tuple[int, int]]]:
    """A Python tokenizer gives no offsets, so the pieces between replies must add up to the whole."""
    edges = [0, *itertools.chain(*marked.replies), len(marked.text)]
    whole, *pieces = tokenizer.encode(
        [marked.text, *(marked.text[a:b] for a, b in itertools.pairwise(edges))], special=False
    )
    if whole != list(itertools.chain(*pieces)):
        raise BadRow("A token spans the edge of a reply, and only a fast tokenizer can say which. Use one.")
    ends = list(itertools.accumulate(map(len, pieces)))
    return whole, list(zip(ends[:-1:2], ends[1::2], strict=True))


def tokenise_in_turn(
    texts: list[MarkedText], tokenizer: Tokenizer
) -> Iterable[tuple[list[int], list[tuple[int, int]]]]:
    """Each text mostly begins as the one before. No token spans a special one, so the rest is tokenised from there."""
    before = ""
    tokens: list[int] = []
    offsets: list[tuple[int, int]] = []
    for marked in texts:
        same = bisect.bisect_left(
            range(len(offsets)), True, key=lambda at: not marked.text.startswith(before[: offsets[at][1]])
        )
        kept = next((at for at in range(same - 2, 0, -1) if tokens[at] in tokenizer.special_ids), 0)
        start = offsets[kept][0] if kept else 0
        ((rest, places),) = tokenizer.encode_with_offsets([marked.text[start:]])
        if kept and rest[:1] != [tokens[kept]]:  # This tokenizer marks the beginning of a text.
            kept, start, ((rest, places),) = 0, 0, tokenizer.encode_with_offsets([marked.text])
        tokens, offsets = tokens[:kept] + rest, offsets[:kept] + [(a + start, b + start) for a, b in places]
        before = marked.text
        yield tokens, token_spans(offsets, marked)
