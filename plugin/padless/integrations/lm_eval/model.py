"""lm-evaluation-harness's `hf` model, with log-likelihoods computed on trees."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

import torch
from lm_eval.models.huggingface import HFLM
from tqdm import tqdm

from padless.integrations.lm_eval.batches import Request, flat_batch, group_by_prefix
from padless.model.hugging_face.backbone import HuggingFaceBackbone
from padless.model.scorer import Scorer
from padless.util.errors import PadlessError, warn_once

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The texts, by which an answer is cached, and the tokens of the context and of the continuation.
_HarnessRequest: TypeAlias = tuple[tuple[str, str] | None, list[int], list[int]]
_Answer: TypeAlias = tuple[float, bool]  # A continuation's log-probability, and whether greedy decoding gives it.

_SPARE_TOKENS = 4096  # A tree may have these beyond a padded batch's, so that requests meet at a `batch_size` of 1.


class _EvaluatedBackbone(HuggingFaceBackbone):
    def refusal(self, cause: str) -> PadlessError:
        return PadlessError(f"{type(self.inner).__name__} cannot run on trees: {cause}.")


class PadlessLM(HFLM):
    """The model `padless`, which computes once what requests have in common, and logits only at continuations.

    Generation is `hf`'s own. So are requests that fill the model's context, and models that cannot run on trees.

    Args:
        pretrained: The model's name or folder, or the model itself.
        max_tree_tokens: The most tokens that one call computes. By default, those of `batch_size` of the longest
            requests, and 4,096 more.
        **arguments: The other arguments of `hf`.
    """

    def __init__(
        self, pretrained: "str | PreTrainedModel", *, max_tree_tokens: int | None = None, **arguments: object
    ) -> None:
        if max_tree_tokens is not None and (type(max_tree_tokens) is not int or max_tree_tokens < 1):
            raise PadlessError(f"`max_tree_tokens` is a positive whole number, not {max_tree_tokens!r}.")
        super().__init__(pretrained, **arguments)
        self._max_tree_tokens = max_tree_tokens
        self._scorer: Scorer | None = None
        try:
            self._scorer = self._checked_scorer()
        except PadlessError as error:
            warn_once(f"{error} It runs as it does with `--model hf`.")

    def _checked_scorer(self) -> Scorer:
        if self.backend != "causal":
            raise PadlessError(f"{type(self.model).__name__} is not a causal model.")
        inner = self.model.get_base_model() if hasattr(self.model, "peft_type") else self.model
        scorer = Scorer(_EvaluatedBackbone(inner), share_prefixes=True)
        with torch.no_grad(), self._autocast():
            scorer.run_check(self.model, self.device)
        return scorer

    def _autocast(self) -> torch.autocast:
        dtype = self.mixed_precision_dtype
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def _loglikelihood_tokens(
        self, requests: Sequence[_HarnessRequest], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[_Answer]:
        if self._scorer is None:
            return super()._loglikelihood_tokens(requests, disable_tqdm, override_bs)
        # `hf` cuts a longer request from the left, or gives it other rotary frequencies, so it has no prefix to share.
        backbone = self._scorer.backbone
        longest = min(filter(None, (self.max_length, backbone.longest_sequence, backbone.longest_sharing)))
        on_trees, left_to_hf = [], []
        for number, (_, context, continuation) in enumerate(requests):
            if context and continuation and len(context) + len(continuation) <= longest:
                on_trees.append(Request(number, context + continuation, len(context)))
            else:
                left_to_hf.append(number)

        answers: dict[int, _Answer] = {}
        is_quiet = disable_tqdm or self.rank != 0 or not on_trees
        scored = self._score_on_trees(self._scorer, on_trees)
        for request, answer in tqdm(scored, "Running loglikelihood requests", len(on_trees), disable=is_quiet):
            answers[request.number] = answer
            texts = requests[request.number][0]
            if texts is not None:  # A window of a rolling log-likelihood has none.
                self.cache_hook.add_partial("loglikelihood", texts, answer)
        if left_to_hf:
            stock = super()._loglikelihood_tokens(
                [requests[number] for number in left_to_hf], disable_tqdm, override_bs
            )
            answers.update(zip(left_to_hf, stock, strict=True))
        return [answers[number] for number in range(len(requests))]

    def _score_on_trees(self, scorer: Scorer, requests: list[Request]) -> Iterator[tuple[Request, _Answer]]:
        rows = 1 if self.batch_size == "auto" else self.batch_size
        longest = max((len(request.tokens) for request in requests), default=0)
        tree_tokens = self._max_tree_tokens or rows * longest + _SPARE_TOKENS
        for group in group_by_prefix(requests, tree_tokens, shares_prefixes=scorer.layout_options().shares_prefixes):
            yield from zip(group, self._score_group(scorer, group), strict=True)

    def _score_group(self, scorer: Scorer, group: list[Request]) -> list[_Answer]:
        with torch.no_grad(), self._autocast():
            scores = scorer.score(self.model, flat_batch(group), self.device, "logprobs")
        is_right = scores.head_output.is_right
        if is_right is None:  # The head could not be chunked, so the targets' logits are at hand.
            assert scores.head_output.logits is not None and scores.targets is not None
            is_right = scores.head_output.logits[0].argmax(-1) == scores.targets.tokens
        mistakes = torch.bincount(scores.sequence[~is_right], minlength=len(group))
        return list(zip(scores.sequence_logprobs.tolist(), (mistakes == 0).tolist(), strict=True))
