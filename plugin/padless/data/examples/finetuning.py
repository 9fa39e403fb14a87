"""Fine-tuning rows to examples, whose sequences have at most `max_seq_len` tokens."""

import bisect
import functools
from collections import Counter

from padless.config.dataset import FinetuningConfig
from padless.data.examples.branches import Branch, Branches, as_tree, sequences_of
from padless.data.examples.chats.turns import Conversation
from padless.data.examples.prompted import Draft, PromptedEncoder
from padless.data.examples.schemas import SchemaReader, has_mask
from padless.data.examples.sequences import Rendered
from padless.data.examples.tokenizer import Tokenizer
from padless.data.sources.rows import Fields
from padless.util.corrections import note_correction


class FinetuningEncoder(PromptedEncoder[Rendered]):
    """Encodes prompts with responses, chats, and rows that are already tokens.

    An example is one sequence, or a tree with one for each reply where a chat's template rewrites its history.
    """

    stored_name = "FinetuningEncoder"

    def __init__(self, config: FinetuningConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.schemas = SchemaReader(config, tokenizer, has_chat_template=bool(self.chat_template_text))

    def is_read_as_before(self, fields: Fields, rules_version: int) -> bool:
        return super().is_read_as_before(fields, rules_version) and not (rules_version == 1 and has_mask(fields))

    def _render(self, fields: Fields) -> Draft[Rendered]:
        content = self.schemas.read(fields)
        counts: Counter[str] = Counter()
        rendered = self.builder.render(content, counts)
        if counts["empty_replies"]:
            note_correction("a chat with an empty reply is dropped")
            return Draft(rendered, counts, why_dropped="a reply that it would train is empty")
        return Draft(rendered, counts)

    def _tokenise(self, contents: list[Rendered]) -> list[Branches]:
        return self.builder.tokenise(contents)

    def _without_oldest_turns(self, fields: Fields) -> Branches | None:
        """Returns the latest exchanges that fit, or else the last alone. Returns None for a row that is no chat."""
        chat = self.schemas.read(fields)
        if not isinstance(chat, Conversation):
            return None

        @functools.cache
        def tree_without(exchanges: int) -> Branches:
            return self.builder.tokenise([self.builder.render(chat.without_oldest(exchanges), Counter())])[0]

        choices = range(len(chat.exchange_starts()) - 1)
        fewest = bisect.bisect_left(choices, True, key=lambda exchanges: self._fits(tree_without(exchanges)))
        return tree_without(fewest)

    def _truncate(self, tree: Branches, limit: int) -> Branches:
        if self.config.decoder_only_format or not tree[0].targets:
            sequences = [sequence.cut(limit) for sequence in sequences_of(tree)]
            return as_tree(sequence for sequence in sequences if sequence.targets)
        # An encoder and a decoder each have `limit` to themselves.
        start, end, weight = tree[0].targets[0]
        prompt = self._cut_with_eos(tree[0].tokens[:start], limit)
        response = self._cut_with_eos(tree[0].tokens[start:end], limit)
        return [Branch(prompt + response, [(len(prompt), len(prompt) + len(response), weight)])]

    def _cut_with_eos(self, tokens: list[int], limit: int) -> list[int]:
        if len(tokens) <= limit:
            return tokens
        eos = self.tokenizer.eos
        return tokens[:limit] if eos is None else [*tokens[: limit - 1], eos]
