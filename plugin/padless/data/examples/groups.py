"""Rows of a prompt with any number of completions, to examples. Each completion is a sequence of one tree."""

import contextlib
from collections import Counter

import numpy as np

from padless.config.dataset import GroupsConfig
from padless.data.examples.branches import Branch, Branches, common_length, sequences_of
from padless.data.examples.chats.turns import Conversation, Json
from padless.data.examples.messages import as_messages, messages_in
from padless.data.examples.prompted import Draft, Fitted, PromptedEncoder
from padless.data.examples.schemas import (
    Content,
    LabelledTokens,
    Prompt,
    PromptResponse,
    SchemaReader,
    describe_fields,
    is_token_ids,
)
from padless.data.examples.sequences import Rendered
from padless.data.examples.tokenizer import Tokenizer, check_text
from padless.data.sources.json_rows import parse_json
from padless.data.sources.rows import Fields
from padless.util.errors import BadRow, UnknownSchema

_COMPLETIONS = "completions"
_Prompt = Prompt | list[int]  # Text, messages, or token ids.


class GroupsEncoder(PromptedEncoder[list[Rendered]]):
    """Encodes rows with a `prompt` and a list of `completions`, each as text, messages or token ids."""

    stored_name = "GroupsEncoder"

    def __init__(self, config: GroupsConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self._schemas = SchemaReader(config, tokenizer, has_chat_template=bool(self.chat_template_text))

    def _render(self, fields: Fields) -> Draft[list[Rendered]]:
        kept = self._schemas.rules.without_ignored(fields)
        completions = _completions_of(kept)
        prompt = self._read_prompt(kept)
        if not isinstance(prompt, list) and any(map(is_token_ids, completions)):
            prompt = self._tokens_of(prompt, fields)
        contents = [self._with_completion(prompt, completion, kept) for completion in completions]
        self._schemas.check_fields(fields, contents[0], prompt.also_read if isinstance(prompt, Prompt) else ())
        sequences, counts = [], Counter[str]()
        for content in contents:
            own_counts = Counter[str]()
            sequences.append(self.builder.render(content, own_counts))
            counts |= own_counts  # The larger of each, so that the shared prompt counts once.
            if isinstance(sequences[-1], list) and len(sequences[-1]) > 1:
                raise BadRow(
                    "The chat template cannot write the replies of a completion as one sequence. Set "
                    "`target_responses: last`, or another `chat_template`."
                )
        del counts["empty_replies"]  # A sampler may stop at once, and that is trained.
        return Draft(sequences, counts)

    def _read_prompt(self, fields: Fields) -> _Prompt:
        if is_token_ids(fields.get("prompt")) and not self._schemas.prompt_template:
            return self._schemas.token_ids(fields, "prompt").tolist()
        prompt = self._schemas.read_prompt(fields)
        if prompt is None or not prompt.value:
            raise UnknownSchema("The row has `completions`, but no `prompt`. Add one, or set `prompt_template`.")
        return prompt

    def _tokens_of(self, prompt: Prompt, fields: Fields) -> list[int]:
        """Return the tokens that a sampler is given for this prompt."""
        content = self._with_completion(prompt, "?", self._schemas.rules.without_ignored(fields))
        self._schemas.check_fields(fields, content, prompt.also_read)
        if isinstance(content, PromptResponse):
            text = self.builder.special_tokens.in_prompt(content.prompt)
            return self.tokenizer.without_second_bos(self.tokenizer.encode([text])[0])
        assert isinstance(content, Conversation)
        chat = self.builder.special_tokens.in_chat(content, Counter())
        context = self.builder.writer(chat).last_reply(chat).context
        return self.tokenizer.encode([check_text(context)], special=False)[0]

    def _with_completion(self, prompt: _Prompt, completion: Json, fields: Fields) -> Content:
        messages = None if isinstance(completion, str) or is_token_ids(completion) else _messages_of(completion)
        if isinstance(prompt, list):
            if messages:
                raise BadRow("A completion of messages needs a prompt of messages, and no token ids beside it.")
            tokens = prompt + self._completion_tokens(completion)
            return LabelledTokens(tokens, np.arange(len(tokens)) >= len(prompt))
        if isinstance(prompt.value, str) and messages is None:
            # An empty completion is one that stopped at once.
            return PromptResponse(prompt.value, check_text(completion) or self.tokenizer.original.eos_token or "")
        return self._schemas.read_answered(
            prompt, as_messages(messages or completion, "assistant"), fields, _COMPLETIONS
        )

    def _completion_tokens(self, completion: Json) -> list[int]:
        """Token ids are trained as they are, and text ends in EOS."""
        if not isinstance(completion, str):
            return self._schemas.token_ids({_COMPLETIONS: completion}, _COMPLETIONS).tolist()
        text, eos = self.builder.special_tokens.in_response(check_text(completion)), self.tokenizer.eos
        (tokens,) = self.tokenizer.encode([text], special=False)
        return tokens if eos is None or tokens[-1:] == [eos] else [*tokens, eos]

    def _tokenise(self, contents: list[list[Rendered]]) -> list[Branches]:
        trees = iter(self.builder.tokenise([sequence for group in contents for sequence in group]))
        return [_as_group([next(trees)[0] for _ in group]) for group in contents]

    def _fit(self, whole: Branches, fields: Fields, name: str, row: int) -> Fitted:
        if not all(branch.is_trained and branch.targets[0][0] > 0 for branch in whole):
            return Fitted([], "its prompt or a completion has no tokens")
        group, reason = super()._fit(whole, fields, name, row)
        if group and not all(branch.is_trained for branch in group) and any(branch.is_trained for branch in group):
            return Fitted([], f"{reason}, and nothing of a completion is left")
        return Fitted(group, reason)

    def _truncate(self, tree: Branches, limit: int) -> Branches:
        """Cuts the ends of completions. The prompt stays whole, since they were sampled from it."""
        return _as_group([sequence.cut(limit) for sequence in sequences_of(tree)])


def _completions_of(fields: Fields) -> list[Json]:
    completions = fields.get(_COMPLETIONS)
    if completions is None:
        raise UnknownSchema(
            f"The row has {describe_fields(fields)}, but no `completions`. Give it a `prompt` and a list of "
            "`completions`, or make those with `preprocessing_fn`."
        )
    if isinstance(completions, str):  # A table's cell.
        with contextlib.suppress(BadRow):
            completions = parse_json(completions, "", "")
    if isinstance(completions, np.ndarray):
        completions = completions.tolist()
    if not isinstance(completions, list) or not completions or is_token_ids(completions):
        raise BadRow(
            "The field `completions` must be a list of one or more: texts, lists of messages, or lists of ids."
        )
    return completions


def _messages_of(completion: Json) -> list[Json]:
    messages = messages_in(completion, _COMPLETIONS) if completion else None
    if not messages:
        raise BadRow(
            "A completion must be a text, a list of messages or a list of token ids, and no empty list or null."
        )
    return messages


def _as_group(sequences: list[Branch]) -> Branches:
    """Makes a tree of whole sequences, each of which shares with the one before only what it does not train."""
    tree: Branches = []
    previous: list[int] = []
    for tokens, targets, _ in sequences:
        common = common_length(previous, tokens[: targets[0][0] if targets else len(tokens)])
        tree.append(Branch(tokens[common:], targets, common))
        previous = tokens
    return tree
