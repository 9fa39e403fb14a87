"""Fine-tuning rows to examples, and examples to sequences of at most `max_seq_len`."""

import bisect
import copy
import itertools
from collections.abc import Callable, Iterable
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from padless.config.dataset import FinetuningConfig
from padless.examples.chat_template import ChatTemplate
from padless.examples.conversations import Conversation
from padless.examples.encoded import Account, Encoded, make_records
from padless.examples.encoder import Encoder
from padless.examples.reply_spans import ReplyFinder, Span
from padless.examples.schemas import Content, Labelled, Pair, SchemaReader, Turns
from padless.examples.tokenizer import Tokenizer, check_text
from padless.sources.rows import Fields, Row
from padless.util.errors import BadRow
from padless.util.ranges import bounds_of
from padless.util.templates import text_of


class Example(NamedTuple):
    tokens: list[int]
    trained: list[Span]  # In order, and not overlapping.
    unused_replies: int = 0  # Left out by `target_responses: last`.


class Chat(NamedTuple):
    text: str
    replies: list[Span]
    weights: list[bool]


Draft = Pair | Chat | Turns | Labelled


def shorten_field(fields: Fields, name: str, fits: Callable[[Fields], bool]) -> Fields:
    """The row with as much of the field's beginning as fits, or with none of it."""
    text = text_of(fields, name)

    def keeping(characters: int) -> Fields:
        shorter = copy.copy(fields)
        shorter[name] = text[:characters]
        return shorter

    return keeping(bisect.bisect_left(range(1, len(text)), True, key=lambda size: not fits(keeping(size))))


class FinetuningEncoder(Encoder):
    config: FinetuningConfig

    def __init__(self, config: FinetuningConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.chat_template = ChatTemplate(config, tokenizer.original)
        self.chat_template_text = self.chat_template.text
        self.schemas = SchemaReader(config, tokenizer, has_chat_template=bool(self.chat_template.text))
        policy = config.target_prompts
        self._trained_prompt = {"none": np.inf, "all": 1}.get(policy) or int(policy.removeprefix("length>="))

    @cached_property
    def finder(self) -> ReplyFinder:
        original = self.tokenizer.original
        return ReplyFinder(self.chat_template, {*original.get_added_vocab(), *original.all_special_tokens})

    def encode(self, rows: Iterable[Row], file: int, name: str) -> Encoded:
        account = Account()
        good = list(self.good_rows(rows, self.draft, file, name, account))
        kept = []
        for (row, fields, _), example in zip(good, self.tokenise([draft for _, _, draft in good]), strict=True):
            try:
                if fitted := self._fit(example, fields, row, file, name, account):
                    kept.append((row, fitted))
            except BadRow as fault:
                self.refuse(fault, row, file, name, account)
        return self._lay_out(kept, file, account)

    def draft(self, fields: Fields) -> Draft:
        """All that can be done for a row before tokenising, which is done in batches."""
        if self.config.truncate_field:
            self._check_truncate_field(fields, self.config.truncate_field)
        return self.render(self.schemas.read(fields))

    def render(self, content: Content) -> Draft:
        if not isinstance(content, Conversation):
            return content
        text, replies = self.finder.find(content)
        if not self.tokenizer.has_offsets:
            return self._in_pieces(check_text(text), replies, content.weights)
        return Chat(check_text(text), replies, content.weights)

    @staticmethod
    def _check_truncate_field(fields: Fields, name: str) -> None:
        text_of(fields, name)
        if name not in fields:
            raise BadRow(f"`truncate_field: {name}` must name a field at the top of the row.")

    def tokenise(self, drafts: list[Draft]) -> list[Example]:
        pairs = [draft for draft in drafts if isinstance(draft, Pair)]
        prompts = iter(self.tokenizer.encode([pair.prompt for pair in pairs]))
        responses = iter(self.tokenizer.encode([pair.response for pair in pairs], is_target=True))
        texts = [draft.text for draft in drafts if isinstance(draft, Chat)]
        chats = iter(self.tokenizer.encode_with_offsets(texts) if texts else ())
        examples = []
        for draft in drafts:
            if isinstance(draft, Pair):
                prompt, response = next(prompts), next(responses)
                has_second_bos = prompt[:1] == response[:1] == [self.tokenizer.bos]
                examples.append(self._from_turns([(prompt, response[has_second_bos:])]))
            elif isinstance(draft, Chat):
                tokens, offsets = next(chats)
                examples.append(self._targets(tokens, [_overlap(offsets, s) for s in draft.replies], draft.weights))
            elif isinstance(draft, Turns):
                examples.append(self._from_turns(draft.turns))
            else:
                edges = np.flatnonzero(np.diff(draft.mask, prepend=False, append=False)).tolist()
                examples.append(Example(draft.tokens, list(zip(edges[::2], edges[1::2], strict=True))))
        return examples

    def _from_turns(self, turns: list[tuple[list[int], list[int]]]) -> Example:
        """Foundry's rules: a row with an empty side trains nothing, and the last response ends in one EOS."""
        tokens: list[int] = []
        replies = []
        for prompt, response in turns:
            replies.append((len(tokens) + len(prompt), len(tokens) + len(prompt) + len(response)))
            tokens += prompt + response
        if not all(prompt and response for prompt, response in turns):
            return Example(tokens, [])
        if self.tokenizer.eos not in (None, tokens[-1]):
            tokens.append(self.tokenizer.eos)
            replies[-1] = replies[-1][0], len(tokens)
        return self._targets(tokens, replies, [True] * len(replies))

    def _in_pieces(self, text: str, replies: list[Span], weights: list[bool]) -> Labelled:
        """A Python tokenizer gives no offsets, so the pieces between replies must add up to the whole."""
        edges = [0, *itertools.chain(*replies), len(text)]
        whole, *pieces = self.tokenizer.encode(
            [text, *(text[a:b] for a, b in itertools.pairwise(edges))], special=False
        )
        if whole != list(itertools.chain(*pieces)):
            raise BadRow("A token spans the edge of a reply, and only a fast tokenizer can say which. Use one.")
        ends = bounds_of([len(piece) for piece in pieces]).tolist()
        mask = np.zeros(len(whole), bool)
        for start, end in self._targets(whole, list(zip(ends[1:-1:2], ends[2::2], strict=True)), weights).trained:
            mask[start:end] = True
        return Labelled(whole, mask)

    def _targets(self, tokens: list[int], replies: list[Span], weights: list[bool]) -> Example:
        wanted = [reply for reply, weight in zip(replies, weights, strict=True) if weight]
        trained = wanted if self.config.target_responses == "all" else wanted[-1:]
        unused = len(wanted) - len(trained)
        if self._trained_prompt != np.inf:
            edges = [0, *itertools.chain(*replies), len(tokens)]
            prompts = [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if b - a >= self._trained_prompt]
            trained = sorted(trained + prompts)
        return Example(tokens, trained, unused)

    def _fit(self, whole: Example, fields: Fields, row: int, file: int, name: str, account: Account) -> Example | None:
        """The example within `max_seq_len`, or None if it is dropped."""
        example, limit = whole, self.config.max_seq_len
        if self._width(example) > limit and self.config.truncate_field:
            shorter = shorten_field(fields, self.config.truncate_field, lambda f: self._width(self._one(f)) <= limit)
            example = self._one(shorter)
        reason = f"`{self.config.truncate_field}` was shortened to fit `max_seq_len`"
        is_too_long = self._width(example) > limit
        if is_too_long:
            if self.config.overlong == "error":
                raise self.too_long(name, row, len(whole.tokens))
            reason = f"{len(whole.tokens)} tokens are over `max_seq_len` of {limit}"
            example = self._truncate(example, limit) if self.config.overlong == "truncate" else Example([], [])
            if example.tokens and not example.trained:
                reason = f"the prompt alone fills `max_seq_len` of {limit}"

        account.ledger["read"] += len(whole.tokens)
        if not any(end > max(start, 1) for start, end in example.trained):
            empty = "it has an empty prompt or response, or no token to train on"
            account.note(file, row, "dropped", len(whole.tokens), reason if is_too_long else empty)
            return None
        if len(example.tokens) < len(whole.tokens):
            account.note(file, row, "truncated", len(whole.tokens) - len(example.tokens), reason)
        return example

    def _one(self, fields: Fields) -> Example:
        return self.tokenise([self.draft(fields)])[0]

    def _width(self, example: Example) -> int:
        """An encoder and a decoder each have `max_seq_len` to themselves."""
        if self.config.decoder_only_format or not example.trained:
            return len(example.tokens)
        return max(example.trained[0][0], len(example.tokens) - example.trained[0][0])

    def _truncate(self, example: Example, limit: int) -> Example:
        if self.config.decoder_only_format or not example.trained:
            trained = [(start, min(end, limit)) for start, end in example.trained if start < limit]
            return example._replace(tokens=example.tokens[:limit], trained=trained)
        start, end = example.trained[0]
        ending = [] if self.tokenizer.eos is None else [self.tokenizer.eos]
        context, target = (
            side if len(side) <= limit else side[: limit - len(ending)] + ending
            for side in (example.tokens[:start], example.tokens[start:end])
        )
        return example._replace(tokens=context + target, trained=[(len(context), len(context) + len(target))])

    def _lay_out(self, kept: list[tuple[int, Example]], file: int, account: Account) -> Encoded:
        bounds = bounds_of([len(example.tokens) for _, example in kept])
        flat = itertools.chain.from_iterable(example.tokens for _, example in kept)
        tokens = np.fromiter(flat, self.tokenizer.dtype, bounds[-1])
        mask = np.zeros(len(tokens), bool)
        for first, (_, example) in zip(bounds.tolist(), kept, strict=False):
            for start, end in example.trained:
                mask[first + max(start, 1) : first + end] = True  # Nothing predicts a sequence's first token.
        ended = np.diff(bounds_of(mask & (tokens == self.tokenizer.eos))[bounds]) > 0
        unused = sum(example.unused_replies for _, example in kept)
        account.ledger.update(examples=len(kept), with_trained_eos=int(ended.sum()), unused_replies=unused)
        columns = {"offset": bounds[:-1], "length": np.diff(bounds), "trained": np.diff(bounds_of(mask)[bounds])}
        return Encoded(make_records(account, row=[row for row, _ in kept], file=file, **columns), tokens, mask, account)


def _overlap(offsets: list[tuple[int, int]], characters: Span) -> Span:
    """The tokens that hold any of these characters, so one that joins a header to its reply is trained."""
    start, end = characters
    first = bisect.bisect_right(offsets, start, key=itemgetter(1))
    return first, bisect.bisect_left(offsets, end, first, key=itemgetter(0))
