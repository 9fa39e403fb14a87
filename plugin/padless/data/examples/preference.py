"""Preference rows to pairs: trees of a prompt with two answers, the chosen one first."""

from typing import Any

from padless.config.dataset import PreferenceConfig
from padless.data.examples.example import Branch, Branches, sequences_of
from padless.data.examples.finetuning import Draft, FinetuningEncoder
from padless.data.examples.pairs import PairReader, common_length
from padless.data.examples.schemas import Pair
from padless.data.examples.tokenizer import Tokenizer
from padless.data.sources.rows import Fields
from padless.util.errors import BadRow

_EMPTY = "its prompt or an answer is empty"
_LEAST_PROMPT_SHARE = 8  # Answers are kept whole while an eighth of `max_seq_len` is left for the prompt.


class PreferenceEncoder(FinetuningEncoder):
    stored_name = "PreferenceEncoder"
    rules_version = 1

    def __init__(self, config: PreferenceConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.schemas = PairReader(config, tokenizer, has_chat_template=bool(self.chat_template_text))

    def render(self, content: Any) -> Draft:
        chosen, rejected = map(super().render, content)
        if any(isinstance(each.content, list) and len(each.content) > 1 for each in (chosen, rejected)):
            raise BadRow(
                "The chat template cannot write the replies of an answer as one sequence. Set `target_responses: "
                "last`, or another `chat_template`."
            )
        ledger = chosen.counts | rejected.counts
        is_blank = any(isinstance(each, Pair) and not each.response.strip() for each in content)
        sides: Any = chosen, rejected
        return Draft(sides, ledger, why_dropped=_EMPTY if is_blank or ledger["empty_replies"] else "")

    def tokenise(self, drafts: list[Any]) -> list[Branches]:
        sides = [branch for (branch,) in super().tokenise([side for draft in drafts for side in draft.content])]
        return [_as_pair(*both) for both in zip(sides[::2], sides[1::2], strict=True)]

    def _fit(self, whole: Branches, fields: Fields, name: str, row: int) -> tuple[Branches, str]:
        if not all(branch.is_trained and branch.targets[0][0] > 0 for branch in whole):
            return [], _EMPTY
        if _are_equal(whole):
            return [], "its answers are equal"
        pair, reason = super()._fit(whole, fields, name, row)
        if pair and not all(branch.is_trained for branch in pair):
            return [], f"{reason}, and nothing of an answer is left"
        if pair and _are_equal(pair):
            return [], f"{reason}, and its answers differ only beyond the cut"
        return pair, reason

    def _truncate(self, example: Branches, limit: int) -> Branches:
        """Both lose the same tokens from the start of the prompt. Only answers that leave it no room are cut too."""
        prompt = example[1].common
        room = limit - (max(branch.end for branch in example) - prompt)
        kept = min(prompt, room if room >= min(prompt, max(2, limit // _LEAST_PROMPT_SHARE)) else max(2, limit // 2))
        bos, lost = int(example[0].tokens[0] == self.tokenizer.bos), prompt - kept
        sides = (
            Branch(tokens[:bos] + tokens[bos + lost :], [(a - lost, b - lost, weight) for a, b, weight in targets])
            for tokens, targets in sequences_of(example)
        )
        return _as_pair(*(side.cut(limit) for side in sides))


def _as_pair(chosen: Branch, rejected: Branch) -> Branches:
    starts = [start for side in (chosen, rejected) for start, _, _ in side.targets[:1]]
    common = common_length(chosen.tokens[: min(starts, default=0)], rejected.tokens)
    return [chosen, Branch(rejected.tokens[common:], rejected.targets, common)]


def _are_equal(pair: Branches) -> bool:
    chosen, rejected = (tokens[: targets[-1][1]] for tokens, targets in sequences_of(pair))
    return chosen == rejected
