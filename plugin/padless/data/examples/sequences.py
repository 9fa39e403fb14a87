"""From what a row says to its sequences: chats are rendered, texts are tokenised, and targets are marked."""

import functools
import itertools
import json
from collections import Counter

import numpy as np

from padless.config.dataset import FinetuningConfig
from padless.data.examples.branches import Branch, Branches, Target, as_tree
from padless.data.examples.chats.scan import Span
from padless.data.examples.chats.template import ChatTemplate
from padless.data.examples.chats.turns import Conversation
from padless.data.examples.chats.writer import ChatWriter, MarkedText
from padless.data.examples.reply_tokens import reply_spans, tokenise_in_pieces, tokenise_incrementally
from padless.data.examples.schemas import Content, LabelledTokens, PromptResponse, TokenTurns
from padless.data.examples.special_tokens import SpecialTokens
from padless.data.examples.tokenizer import Tokenizer, check_text
from padless.util.corrections import note_correction
from padless.util.errors import BadRow

Rendered = PromptResponse | TokenTurns | LabelledTokens | list[MarkedText]  # `Content`, with a chat as its texts.


class SequenceBuilder:
    """Makes sequences in two stages: `render` takes one row and may refuse it, and `tokenise` takes a batch."""

    def __init__(self, config: FinetuningConfig, tokenizer: Tokenizer) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self.chat_template = ChatTemplate(
            config.chat_template, config.chat_template_kwargs, config.chat_date, tokenizer.original
        )
        self.special_tokens = SpecialTokens(config.special_tokens, tokenizer, tokenizer.eos, self.chat_template.text)
        self._min_trained_prompt = _min_trained_prompt(config.target_prompts)
        self._writer_for = functools.lru_cache(64)(self._make_writer)

    def writer(self, chat: Conversation) -> ChatWriter:
        """Returns the writer for this chat's template variables."""
        return self._writer_for(json.dumps(chat.template_variables or {}, default=str))

    def _make_writer(self, variables_json: str) -> ChatWriter:
        original = self._tokenizer.original
        added_tokens = {*original.get_added_vocab(), *original.all_special_tokens}
        return ChatWriter(
            self.chat_template,
            json.loads(variables_json),
            added_tokens,
            original.eos_token or "",
            self._config.ignore_fields,
        )

    def render(self, content: Content, counts: Counter[str]) -> Rendered:
        """Writes a chat as text, and passes the rest on. What is not trained as the row has it goes in `counts`."""
        config = self._config
        if isinstance(content, TokenTurns):
            counts["unused_replies"] += self._count_unused_replies(len(content.turns))
        if isinstance(content, PromptResponse):
            return self._render_prompt_and_response(content, counts)
        if not isinstance(content, Conversation):
            return content
        content = self.special_tokens.in_chat(content, counts)
        texts = self.writer(content).write(content, config.target_responses, counts)
        if len(texts) > 1 and (config.target_prompts != "none" or not config.decoder_only_format):
            raise BadRow("This template needs a sequence for each reply of this chat. Set `target_prompts: none`.")
        if not config.decoder_only_format and _has_marked_earlier_reply(content):
            raise BadRow(
                "The row marks several replies as trained, and `decoder_only_format: false` trains one. Give the "
                "earlier ones `weight: 0`, or list the key that marks them in `ignore_fields`."
            )
        for marked in texts:
            check_text(marked.text)
            if not self._tokenizer.has_offsets:
                tokenise_in_pieces(marked, self._tokenizer)  # If it refuses the row, it must do so before `tokenise`.
        return texts

    def _render_prompt_and_response(self, content: PromptResponse, counts: Counter[str]) -> PromptResponse:
        prompt = self.special_tokens.in_prompt(content.prompt)
        response = self.special_tokens.in_response(content.response)
        spaces = self._tokenizer.spaces
        if self._config.decoder_only_format:
            if spaces.adds_first:
                prompt, response = self._without_doubled_space(prompt, response)
            if spaces.keeps_last and prompt.endswith(" "):
                counts["space_ends_prompt"] += 1
        return PromptResponse(prompt, response)

    def _without_doubled_space(self, prompt: str, response: str) -> tuple[str, str]:
        """Lets the space that the tokenizer puts before a response stand for one that the row has at the boundary."""
        if not prompt.strip() or not response.strip():
            return prompt, response
        written = prompt, response
        if prompt.endswith(" "):
            prompt, response = prompt[:-1], f" {response}"
        if self._tokenizer.spaces.doubles_first and response.startswith(" "):
            response = response[1:]
            if self._tokenizer.begins_with_added_token(response):  # No space is put before that.
                return written
        if (prompt, response) != written:
            note_correction("a space between a prompt and its response is not doubled")
        return prompt, response

    def tokenise(self, batch: list[Rendered]) -> list[Branches]:
        """Returns a tree for each entry. Texts of one kind go to the tokenizer together, which is faster."""
        tokenizer = self._tokenizer
        plain = [content for content in batch if isinstance(content, PromptResponse)]
        prompts = map(tokenizer.without_second_bos, tokenizer.encode([content.prompt for content in plain]))
        responses = iter(tokenizer.encode([content.response for content in plain], is_target=True))
        whole_chats = [content[0].text for content in batch if isinstance(content, list) and len(content) == 1]
        chats = iter(tokenizer.encode_with_offsets(whole_chats) if tokenizer.has_offsets else ())
        trees = []
        for content in batch:
            if isinstance(content, PromptResponse):
                trees.append([self._from_prompt_and_response(next(prompts), next(responses))])
            elif isinstance(content, TokenTurns):
                trees.append([self._from_turns(content.turns)])
            elif isinstance(content, LabelledTokens):
                trees.append([_from_labelled_tokens(content)])
            elif len(content) == 1 and tokenizer.has_offsets:
                tokens, offsets = next(chats)
                trees.append([self._with_targets(tokens, reply_spans(offsets, content[0]), content[0].weights)])
            else:
                trees.append(self._from_texts(content))
        return trees

    def _from_texts(self, texts: list[MarkedText]) -> Branches:
        if self._tokenizer.has_offsets:
            tokenised = tokenise_incrementally(texts, self._tokenizer)
        else:
            tokenised = (tokenise_in_pieces(marked, self._tokenizer) for marked in texts)
        return as_tree(
            self._with_targets(tokens, replies, marked.weights)
            for (tokens, replies), marked in zip(tokenised, texts, strict=True)
        )

    def _from_prompt_and_response(self, prompt: list[int], response: list[int]) -> Branch:
        has_second_bos = prompt[:1] == response[:1] == [self._tokenizer.bos]
        return self._from_turns([(prompt, response[1:] if has_second_bos else response)])

    def _from_turns(self, turns: list[tuple[list[int], list[int]]]) -> Branch:
        """Follows Foundry's rules: a row with an empty side trains nothing, and the last response ends in one EOS."""
        tokens: list[int] = []
        replies = []
        for prompt, response in turns:
            start = len(tokens) + len(prompt)
            replies.append((start, start + len(response)))
            tokens += prompt + response
        if not all(prompt and response for prompt, response in turns):
            return Branch(tokens, [])
        eos = self._tokenizer.eos
        if eos is not None and tokens[-1] != eos:
            tokens.append(eos)
            replies[-1] = replies[-1][0], len(tokens)
        unused = self._count_unused_replies(len(replies))
        return self._with_targets(tokens, replies, [0.0] * unused + [1.0] * (len(replies) - unused))

    def _count_unused_replies(self, replies: int) -> int:
        return replies - 1 if self._config.target_responses == "last" else 0

    def _with_targets(self, tokens: list[int], replies: list[Span], weights: list[float]) -> Branch:
        """Returns a sequence that trains the replies that have a weight, and what `target_prompts` asks for."""
        targets = [(start, end, weight) for (start, end), weight in zip(replies, weights, strict=True) if weight]
        if self._min_trained_prompt is not None:
            prompts = _runs_between([0, *itertools.chain(*replies), len(tokens)])
            targets += [
                (start, end, weight) for start, end, weight in prompts if end - start >= self._min_trained_prompt
            ]
            targets.sort()
        return Branch(tokens, targets)


def _has_marked_earlier_reply(chat: Conversation) -> bool:
    trainable = [turn for turn in chat.turns if turn.is_reply and turn.weight]
    return any(turn.is_marked for turn in trainable[:-1])


def _min_trained_prompt(target_prompts: str) -> int | None:
    """Returns the length from which a prompt is trained, or None if none is."""
    if target_prompts == "none":
        return None
    return 1 if target_prompts == "all" else int(target_prompts.removeprefix("length>="))


def _from_labelled_tokens(content: LabelledTokens) -> Branch:
    edges = np.flatnonzero(np.diff(content.mask, prepend=False, append=False)).tolist()
    return Branch(content.tokens, _runs_between(edges))


def _runs_between(edges: list[int]) -> list[Target]:
    """Returns targets of weight 1, from a list in which starts and ends alternate."""
    return [(start, end, 1.0) for start, end in zip(edges[::2], edges[1::2], strict=True)]
