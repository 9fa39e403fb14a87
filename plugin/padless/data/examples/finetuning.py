"""Fine-tuning rows to examples, whose sequences have at most `max_seq_len` tokens."""

import bisect
import copy
import functools
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from padless.config.dataset import FinetuningConfig
from padless.data.examples.chats.reading import read_weight
from padless.data.examples.chats.template import ChatTemplate
from padless.data.examples.chats.turns import Conversation
from padless.data.examples.chats.writer import ChatWriter, MarkedText
from padless.data.examples.encoded import FORK, WEIGHT, Encoded, RowLog, make_records
from padless.data.examples.encoder import Encoder
from padless.data.examples.example import (
    Branch,
    Branches,
    Target,
    as_tree,
    sequences_of,
    size_of,
    token_spans,
    tokenise_in_pieces,
    tokenise_in_turn,
)
from padless.data.examples.schemas import Content, Labelled, Pair, SchemaReader, Turns
from padless.data.examples.tokenizer import Tokenizer, check_text
from padless.data.sources.rows import Fields, Row
from padless.util.errors import BadRow, warn_once
from padless.util.ranges import bounds_of
from padless.util.templates import field_of, text_of


class Draft(NamedTuple):
    """All that can be done for a row before tokenising, which is done in batches."""

    content: Pair | Turns | Labelled | list[MarkedText]
    counts: Counter[str]  # Of what is worth telling about it.
    weight: float = 1.0
    why_dropped: str = ""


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
    stored_name = "FinetuningEncoder"
    rules_version = 2

    def __init__(self, config: FinetuningConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        if config.eos_token_id not in (None, tokenizer.eos):
            warn_once(f"`eos_token_id` has no effect in fine-tuning, as in Foundry. Responses end in {tokenizer.eos}.")
        self._template = ChatTemplate(
            config.chat_template, config.chat_template_kwargs, config.chat_date, tokenizer.original
        )
        self.chat_template_text = self._template.text
        self.schemas = SchemaReader(config, tokenizer, has_chat_template=bool(self._template.text))
        policy = config.target_prompts
        self._trained_prompt = {"none": np.inf, "all": 1}.get(policy) or int(policy.removeprefix("length>="))
        self._writer_with = functools.lru_cache(64)(self._make_writer)

    def writer(self, chat: Conversation) -> ChatWriter:
        return self._writer_with(json.dumps(chat.template_variables or {}, default=str))

    def _make_writer(self, variables: str) -> ChatWriter:
        original = self.tokenizer.original
        added = {*original.get_added_vocab(), *original.all_special_tokens}
        return ChatWriter(self._template, json.loads(variables), added, original.eos_token or "")

    def is_read_as_by_first_rules(self, fields: Fields) -> bool:
        if (processed := self.preprocessing(fields)) is None:
            return False
        content = self.schemas.read(processed)
        return not (
            isinstance(content, Conversation)
            or any(self.schemas.unread_fields(fields, content))
            or self.schemas.has_mask(fields)
        )

    def encode(self, rows: Iterable[Row], file: int, name: str) -> Encoded:
        row_log = RowLog()
        good = list(self.good_rows(rows, self.draft, file, name, row_log))
        kept = []
        for (row, fields, draft), whole in zip(good, self.tokenise([draft for _, _, draft in good]), strict=True):
            try:
                example, reason = ([], draft.why_dropped) if draft.why_dropped else self._fit(whole, fields, name, row)
            except BadRow as fault:
                self.refuse(fault, row, file, name, row_log)
                continue
            row_log.counts["read"] += size_of(whole)
            if not any(branch.is_trained for branch in example):
                row_log.note(
                    file,
                    row,
                    "dropped",
                    size_of(whole),
                    reason or "it has an empty prompt or response, or no token to train on",
                )
                continue
            if size_of(example) < size_of(whole):
                row_log.note(file, row, "truncated", size_of(whole) - size_of(example), reason)
            row_log.counts.update(+draft.counts)
            if draft.counts["empty_replies"]:
                row_log.note(file, row, "flagged", 0, "a reply is empty, and trains only the end of its turn")
            kept.append((row, example, draft.weight))
        return self._as_arrays(kept, file, row_log)

    def draft(self, fields: Fields) -> Draft:
        if name := self.config.truncate_field:
            text_of(fields, name)
            if name not in fields:
                raise BadRow(f"`truncate_field: {name}` must name a field at the top of the row.")
        content = self.schemas.read(fields)
        draft = self.render(content)
        draft.counts.update(f"field:{name}" for name in self.schemas.unread_fields(fields, content))
        try:
            weight = field_of(fields, self.config.weight_field) if self.config.weight_field else None
        except BadRow:
            weight = None
        if weight in (None, ""):
            return draft
        draft.counts["rows_with_weight"] += 1
        weight = read_weight(weight, f"The field `{self.config.weight_field}`")
        return draft._replace(weight=weight, why_dropped=draft.why_dropped if weight else "its weight is 0")

    def render(self, content: Content) -> Draft:
        counts: Counter[str] = Counter()
        if not isinstance(content, Conversation):
            return Draft(content, counts)
        texts = self.writer(content).write(content, self.config.target_responses, counts)
        if len(texts) > 1 and (self.config.target_prompts != "none" or not self.config.decoder_only_format):
            raise BadRow("This template needs a sequence for each reply of this chat. Set `target_prompts: none`.")
        for marked in texts:
            check_text(marked.text)
            if not self.tokenizer.has_offsets:
                tokenise_in_pieces(marked, self.tokenizer)
        return Draft(texts, counts)

    def tokenise(self, drafts: list[Draft]) -> list[Branches]:
        contents = [draft.content for draft in drafts]
        pairs = [each for each in contents if isinstance(each, Pair)]
        prompts = iter(self.tokenizer.encode([pair.prompt for pair in pairs]))
        responses = iter(self.tokenizer.encode([pair.response for pair in pairs], is_target=True))
        whole_chats = [each[0].text for each in contents if isinstance(each, list) and len(each) == 1]
        chats = iter(self.tokenizer.encode_with_offsets(whole_chats) if self.tokenizer.has_offsets else ())
        examples = []
        for content, counts, *_ in drafts:
            if isinstance(content, Pair):
                prompt, response = next(prompts), next(responses)
                has_second_bos = prompt[:1] == response[:1] == [self.tokenizer.bos]
                examples.append([self._from_turns([(prompt, response[has_second_bos:])], counts)])
            elif isinstance(content, Turns):
                examples.append([self._from_turns(content.turns, counts)])
            elif isinstance(content, Labelled):
                edges = np.flatnonzero(np.diff(content.mask, prepend=False, append=False)).tolist()
                examples.append(
                    [Branch(content.tokens, [(a, b, 1.0) for a, b in zip(edges[::2], edges[1::2], strict=True)])]
                )
            elif len(content) == 1 and self.tokenizer.has_offsets:
                tokens, offsets = next(chats)
                examples.append(
                    [Branch(tokens, self._targets(len(tokens), token_spans(offsets, content[0]), content[0].weights))]
                )
            else:
                examples.append(self._from_texts(content))
        return examples

    def _from_texts(self, texts: list[MarkedText]) -> Branches:
        if self.tokenizer.has_offsets:
            tokenised = tokenise_in_turn(texts, self.tokenizer)
        else:
            tokenised = (tokenise_in_pieces(each, self.tokenizer) for each in texts)
        return as_tree(
            (tokens, self._targets(len(tokens), spans, marked.weights))
            for (tokens, spans), marked in zip(tokenised, texts, strict=True)
        )

    def _from_turns(self, turns: list[tuple[list[int], list[int]]], counts: Counter[str]) -> Branch:
        """Foundry's rules: a row with an empty side trains nothing, and the last response ends in one EOS."""
        tokens: list[int] = []
        replies = []
        for prompt, response in turns:
            replies.append((len(tokens) + len(prompt), len(tokens) + len(prompt) + len(response)))
            tokens += prompt + response
        if not all(prompt and response for prompt, response in turns):
            return Branch(tokens, [])
        if self.tokenizer.eos not in (None, tokens[-1]):
            tokens.append(self.tokenizer.eos)
            replies[-1] = replies[-1][0], len(tokens)
        counts["unused_replies"] = unused = len(replies) - 1 if self.config.target_responses == "last" else 0
        return Branch(tokens, self._targets(len(tokens), replies, [0.0] * unused + [1.0] * (len(replies) - unused)))

    def _targets(self, length: int, replies: list[tuple[int, int]], weights: list[float]) -> list[Target]:
        targets = [(start, end, weight) for (start, end), weight in zip(replies, weights, strict=True) if weight]
        if self._trained_prompt == np.inf:
            return targets
        edges = [0, *itertools.chain(*replies), length]
        return sorted(
            targets
            + [(a, b, 1.0) for a, b in zip(edges[::2], edges[1::2], strict=True) if b - a >= self._trained_prompt]
        )

    def _fit(self, whole: Branches, fields: Fields, name: str, row: int) -> tuple[Branches, str]:
        """The example within `max_seq_len`, and why it is not whole."""
        example, config, limit, reason = whole, self.config, self.config.max_seq_len, ""
        if self._width(example) > limit and config.truncate_field:
            shorter = shorten_field(fields, config.truncate_field, lambda each: self._width(self._one(each)) <= limit)
            fields, example = shorter, self._one(shorter)
            reason = f"`{config.truncate_field}` was shortened to fit `max_seq_len`"
        if self._width(example) > limit and config.overlong == "drop_oldest_turns":
            example, reason = (
                self._without_oldest_turns(fields) or example,
                "its oldest turns did not fit `max_seq_len`",
            )
        if self._width(example) <= limit:
            return example, reason
        longest = max(branch.end for branch in whole)
        if config.overlong == "error":
            raise self.too_long(name, row, longest)
        reason = f"{longest} tokens are over `max_seq_len` of {limit}"
        if config.overlong == "drop":
            return [], reason
        example = self._truncate(example, limit)
        return example, reason if any(
            each.targets for each in example
        ) else f"the prompt alone fills `max_seq_len` of {limit}"

    def _one(self, fields: Fields) -> Branches:
        return self.tokenise([self.draft(fields)])[0]

    def _without_oldest_turns(self, fields: Fields) -> Branches | None:
        """The latest exchanges that fit, or else the last alone. None for a row that is no chat."""
        chat = self.schemas.read(fields)
        if not isinstance(chat, Conversation):
            return None
        without = functools.cache(lambda exchanges: self.tokenise([self.render(chat.without_oldest(exchanges))])[0])
        counts = range(len(chat.exchange_starts()) - 1)
        return without(
            bisect.bisect_left(counts, True, key=lambda n: self._width(without(n)) <= self.config.max_seq_len)
        )

    def _width(self, example: Branches) -> int:
        """An encoder and a decoder each have `max_seq_len` to themselves."""
        if self.config.decoder_only_format or not example[0].targets:
            return max(branch.end for branch in example)
        return max(start := example[0].targets[0][0], example[0].end - start)

    def _truncate(self, example: Branches, limit: int) -> Branches:
        if self.config.decoder_only_format or not example[0].targets:
            cut = (Branch(*sequence).cut(limit) for sequence in sequences_of(example))
            return as_tree((branch.tokens, branch.targets) for branch in cut if branch.targets)
        tokens, (start, end, weight) = example[0].tokens, example[0].targets[0]
        ending = [] if self.tokenizer.eos is None else [self.tokenizer.eos]
        context, target = (
            side if len(side) <= limit else side[: limit - len(ending)] + ending
            for side in (tokens[:start], tokens[start:end])
        )
        return [Branch(context + target, [(len(context), len(context) + len(target), weight)])]

    def _as_arrays(self, kept: list[tuple[int, Branches, float]], file: int, row_log: RowLog) -> Encoded:
        bounds = bounds_of([size_of(example) for _, example, _ in kept])
        flat = itertools.chain.from_iterable(branch.tokens for _, example, _ in kept for branch in example)
        tokens = np.fromiter(flat, self.tokenizer.dtype, bounds[-1])
        mask, offset, forks, weights = np.zeros(len(tokens), bool), 0, [], []
        for _, example, row_weight in kept:
            for number, branch in enumerate(example):
                forks += [(offset, branch.common)] if number else []
                for start, end, weight in branch.targets:
                    first, last = (offset - branch.common + each for each in (max(start, 1), end))
                    mask[first:last] = True
                    weights += (
                        [(first, last - first, weight * row_weight)]
                        if weight * row_weight != 1 and last > first
                        else []
                    )
                offset += len(branch.tokens)
        ended = np.diff(bounds_of(mask & (tokens == self.tokenizer.eos))[bounds]) > 0
        row_log.counts.update(examples=len(kept), with_trained_eos=int(ended.sum()))
        row_log.counts.update(+Counter(forks=len(forks), weighted_replies=len(weights)))
        columns = {"offset": bounds[:-1], "length": np.diff(bounds), "trained": np.diff(bounds_of(mask)[bounds])}
        records = make_records(row_log, row=[row for row, _, _ in kept], file=file, **columns)
        return Encoded(records, tokens, mask, row_log, np.array(forks, FORK), np.array(weights, WEIGHT))
