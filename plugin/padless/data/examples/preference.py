"""Preference rows to pairs: trees of a prompt with two answers, the chosen one first."""

import math
from collections import Counter

from padless.config.dataset import PreferenceConfig
from padless.data.examples.branches import Branch, Branches, common_length, longest_sequence, sequences_of
from padless.data.examples.chats.turns import Conversation
from padless.data.examples.pair_prompts import ChatPair, are_trained_from_prompt, with_one_prompt, with_shorter_prompt
from padless.data.examples.pairs import Answers, PairReader
from padless.data.examples.prompted import Draft, Fitted, PromptedEncoder
from padless.data.examples.schemas import PromptResponse
from padless.data.examples.sequences import Rendered
from padless.data.examples.tokenizer import Tokenizer
from padless.data.sources.rows import Fields
from padless.util.corrections import note_correction
from padless.util.errors import BadRow

_EMPTY = "its prompt or an answer is empty"
_LARGEST_MARGIN = 1e30  # A store holds it as a float32.
_LONGEST_CLOSING = 4  # Tokens, from the one that stops a reply to the end of its turn.
_LEAST_PROMPT_SHARE = 8  # Answers are kept whole while an eighth of `max_seq_len` is left for the prompt.

_RenderedPair = tuple[Rendered, Rendered]  # The chosen answer and the rejected one, each with the prompt.


class PreferenceEncoder(PromptedEncoder[_RenderedPair]):
    """Encodes rows with a chosen and a rejected answer. An example is a tree of two sequences that share the prompt."""

    stored_name = "PreferenceEncoder"

    def __init__(self, config: PreferenceConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self._reader = PairReader(config, tokenizer, has_chat_template=bool(self.chat_template_text))

    def _render(self, fields: Fields) -> Draft[_RenderedPair]:
        sides, counts = self._render_answers(self._reader.read(fields))
        has_blank_response = any(isinstance(side, PromptResponse) and not side.response.strip() for side in sides)
        why_dropped = _EMPTY if has_blank_response or counts["empty_replies"] else ""
        return Draft(sides, counts, why_dropped=why_dropped, margin=self._margin(fields))

    def _render_answers(self, answers: Answers) -> tuple[_RenderedPair, Counter[str]]:
        chosen_counts: Counter[str] = Counter()
        rejected_counts: Counter[str] = Counter()
        chosen = self.builder.render(answers.chosen, chosen_counts)
        rejected = self.builder.render(answers.rejected, rejected_counts)
        counts = chosen_counts | rejected_counts  # The larger of each, so that the shared prompt counts once.
        if not (isinstance(chosen, list) and isinstance(rejected, list)):
            return (chosen, rejected), counts
        if len(chosen) > 1 or len(rejected) > 1:
            raise BadRow(
                "The chat template cannot write the replies of an answer as one sequence. Set `target_responses: "
                "last`, or another `chat_template`."
            )
        chats = _chats_of(answers)
        if chats and not counts["empty_replies"] and are_trained_from_prompt(chats, self.config.target_responses):
            chosen_text, rejected_text = with_one_prompt(chosen[0], rejected[0])
            return ([chosen_text], [rejected_text]), counts
        return (chosen, rejected), counts

    def _margin(self, fields: Fields) -> float:
        value = fields.get("margin")
        if value in (None, "") or "margin" in (*self.config.ignore_fields, self.config.weight_field):
            return 0.0
        try:
            margin = float(value)
        except (TypeError, ValueError):
            margin = math.nan
        if margin:
            note_correction("a pair's `margin` is read")
        if isinstance(value, bool) or not abs(margin) <= _LARGEST_MARGIN:
            raise BadRow("The field `margin` must be a number. Correct it, or list it in `ignore_fields`.")
        return margin

    def _tokenise(self, contents: list[_RenderedPair]) -> list[Branches]:
        trees = self.builder.tokenise([side for sides in contents for side in sides])
        return [_as_pair(chosen, rejected) for (chosen,), (rejected,) in zip(trees[::2], trees[1::2], strict=True)]

    def _fit(self, whole: Branches, fields: Fields, name: str, row: int) -> Fitted:
        if not all(_has_prompt_and_answer(branch) for branch in whole):
            return Fitted([], _EMPTY)
        if _are_equal(whole):
            return Fitted([], "its answers are equal")
        pair, reason = super()._fit(whole, fields, name, row)
        if pair and not all(branch.is_trained for branch in pair):
            return Fitted([], f"{reason}, and nothing of an answer is left")
        if pair and _are_equal(pair):
            return Fitted([], f"{reason}, and its answers differ only beyond the cut")
        return Fitted(pair, reason)

    def _truncate_row(self, fields: Fields, tree: Branches, limit: int) -> Branches:
        """Shortens a chat by its turns and their texts, so that it stays a chat of the template."""
        chats = _chats_of(self._reader.read(fields))
        if chats is None:
            return self._truncate(tree, limit)
        note_correction("a chat pair that is too long stays a chat")

        def tree_of(shorter: ChatPair) -> Branches:
            return self._tokenise([self._render_answers(Answers(*shorter))[0]])[0]

        prompt_length = tree[1].common
        room = _prompt_tokens_kept(prompt_length, longest_sequence(tree) - prompt_length, limit)
        if room < prompt_length:
            tree = tree_of(with_shorter_prompt(chats, lambda shorter: tree_of(shorter)[1].common, room, limit))
        return _as_pair(*(_cut_reply(side, limit) for side in sequences_of(tree)))

    def _truncate(self, tree: Branches, limit: int) -> Branches:
        """Takes the same tokens from the start of both prompts. Only answers that leave those no room are cut too."""
        prompt_length = tree[1].common
        longer_answer = longest_sequence(tree) - prompt_length
        lost = prompt_length - _prompt_tokens_kept(prompt_length, longer_answer, limit)
        bos_length = int(tree[0].tokens[0] == self.tokenizer.bos)
        sides = []
        for side in sequences_of(tree):
            tokens = side.tokens[:bos_length] + side.tokens[bos_length + lost :]
            targets = [(start - lost, end - lost, weight) for start, end, weight in side.targets]
            sides.append(Branch(tokens, targets).cut(limit))
        return _as_pair(*sides)


def _chats_of(answers: Answers) -> ChatPair | None:
    chosen, rejected = answers
    return (chosen, rejected) if isinstance(chosen, Conversation) and isinstance(rejected, Conversation) else None


def _cut_reply(side: Branch, limit: int) -> Branch:
    """Cuts the end of a chat's reply. The turn is closed, but that is not trained, since the reply did not end here."""
    if not side.targets or side.targets[-1][1] <= limit:
        return side.cut(limit)
    closing = side.tokens[side.targets[-1][1] - 1 :]
    if len(closing) > _LONGEST_CLOSING:  # Other turns follow the reply.
        closing = closing[:1]
    kept = side.cut(max(limit - len(closing), 0))
    return Branch((kept.tokens + closing)[:limit], kept.targets)


def _prompt_tokens_kept(prompt_length: int, answer_length: int, limit: int) -> int:
    room = limit - answer_length
    least = min(prompt_length, max(2, limit // _LEAST_PROMPT_SHARE))
    if room < least:  # The answers must be cut anyway, so the prompt gets up to half.
        room = max(2, limit // 2)
    return min(prompt_length, room)


def _has_prompt_and_answer(branch: Branch) -> bool:
    return branch.is_trained and branch.targets[0][0] > 0


def _as_pair(chosen: Branch, rejected: Branch) -> Branches:
    """Makes a tree of two whole sequences, which share what they have in common before either is trained."""
    first_targets = [side.targets[0][0] for side in (chosen, rejected) if side.targets]
    common = common_length(chosen.tokens[: min(first_targets, default=0)], rejected.tokens)
    return [chosen, Branch(rejected.tokens[common:], rejected.targets, common)]


def _are_equal(pair: Branches) -> bool:
    """Whether the two sequences are the same up to their last trained tokens."""
    chosen, rejected = (side.tokens[: side.targets[-1][1]] for side in sequences_of(pair))
    return chosen == rejected
