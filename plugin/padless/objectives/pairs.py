"""The objectives over pairs. A pair is a group of two sequences: the chosen answer, then the rejected one."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn.functional import logsigmoid

from padless.batching.metadata import BatchMetadata
from padless.batching.rank_batches import RankBatches
from padless.config.model import DPOKeys
from padless.model.backbone import Backbone
from padless.model.device import to_device
from padless.model.objective import FlatOutput, LiveModel, Objective
from padless.model.scores import Scores
from padless.objectives.losses import Answers, choose_loss
from padless.objectives.reference import Reference
from padless.util.errors import PadlessError
from padless.util.ranges import bounds_of

_CHOSEN, _REJECTED = slice(0, None, 2), slice(1, None, 2)
_ROUNDING = 4e-6  # What fp32 may move a log-probability by, for each nat and each token.


@dataclass
class PairOutput(FlatOutput):
    """What a model returns for a microbatch of pairs. Of `FlatOutput`'s fields, those about targets are None.

    Attributes:
        loss: The loss to call `backward` on. It is scaled for the mean over the step's pairs.
        pair_losses: Each pair's loss, times its weight, without a gradient.
        chosen_rewards: The reward of each pair's chosen answer, without a gradient.
        rejected_rewards: The reward of each pair's rejected answer, without a gradient.
        computed_tokens: The number of tokens that were computed, after sharing prefixes.
    """

    pair_losses: Tensor | None = None
    chosen_rewards: Tensor | None = None
    rejected_rewards: Tensor | None = None


def pair_metrics(output: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return each pair's value of each metric that is logged, by the metric's name."""
    chosen, rejected = output["chosen_rewards"], output["rejected_rewards"]
    return {
        "PreferenceLoss": output["pair_losses"],
        "ChosenReward": chosen,
        "RejectedReward": rejected,
        "RewardMargin": chosen - rejected,
        "PreferenceAccuracy": chosen > rejected,
    }


def not_pairs_error() -> PadlessError:
    """Return the error for a model that is trained on pairs, and is given anything else."""
    return PadlessError(
        "This model trains and evaluates on pairs. Set each loader's `name` to `padless_preference`, or the model's "
        "to `padless_causal_lm`. In Python, the kind of `Steps` is `preference`."
    )


def _margin_error() -> PadlessError:
    return PadlessError(
        "Some pairs have a `margin`, which only a reward model's loss takes. To train without it, set "
        "`ignore_fields: [margin]` under `dataset`."
    )


class PairObjective(Objective):
    """The mean of a loss over the step's pairs, each times its weight. It switches the model's dropout off."""

    mean_over = "groups"

    @abstractmethod
    def losses_and_rewards(self, scores: Scores) -> tuple[Tensor, Tensor]:
        """Return each pair's loss, and each sequence's reward."""

    def attach(self, backbone: Backbone) -> None:
        backbone.is_dropout_off = True

    def check_batch(self, metadata: BatchMetadata) -> None:
        if not metadata.keeps_groups_whole or (np.bincount(metadata.groups) != 2).any():
            raise not_pairs_error()

    def __call__(self, scores: Scores) -> tuple[Tensor, dict[str, Tensor]]:
        losses, rewards = self.losses_and_rewards(scores)
        # A pair's weight is that of its targets, so it is read at the first of them.
        first_targets = bounds_of(scores.metadata.targets)[:-1][_CHOSEN].copy()
        losses = losses * scores.weights[to_device(first_targets, scores.device)]
        outputs = {
            "pair_losses": losses.detach(),
            "chosen_rewards": rewards.detach()[_CHOSEN],
            "rejected_rewards": rewards.detach()[_REJECTED],
        }
        return losses.sum() / scores.step_groups, outputs

    def make_output(self, loss: Tensor, outputs: Mapping[str, Tensor], scores: Scores) -> PairOutput:
        return PairOutput(
            loss,
            computed_tokens=scores.computed_tokens,
            router_loss=scores.router_loss,
            pair_losses=outputs["pair_losses"],
            chosen_rewards=outputs["chosen_rewards"],
            rejected_rewards=outputs["rejected_rewards"],
        )


class PreferenceObjective(PairObjective):
    """DPO, or whichever loss `keys.loss_type` names, from the answers' log-probabilities."""

    needs = "logprobs"

    def __init__(self, keys: DPOKeys) -> None:
        self._keys = keys
        self._loss, self._needs_reference = choose_loss(keys.loss_type)
        self._reference: Reference | None = None

    def attach(self, backbone: Backbone) -> None:
        super().attach(backbone)
        if self._needs_reference:
            self._reference = Reference(backbone, self._keys.reference_model_name_or_path)

    def prepare(self, model: LiveModel, loaders: Sequence[RankBatches]) -> None:
        for loader in loaders:
            if not loader.keeps_groups_whole:
                raise not_pairs_error()
            stores = loader.schedule.dataset.known_stores()
            if stores:
                has_margins = any(store.counts["margins"] for store in stores)
            else:  # The first rows stand for all, and `check_batch` meets the others.
                has_margins = any(example.margin for example in next(loader.examples()))
            if has_margins:
                raise _margin_error()
        if self._reference:
            self._reference.compute(model, loaders)

    def check_batch(self, metadata: BatchMetadata) -> None:
        super().check_batch(metadata)
        if metadata.margins:
            raise _margin_error()

    def losses_and_rewards(self, scores: Scores) -> tuple[Tensor, Tensor]:
        lengths = to_device(np.array(scores.metadata.targets, np.float32), scores.device)
        reference = self._reference.log_probs_of(scores) if self._reference else None
        answers = Answers(scores.sequence_logprobs, lengths, reference)
        chosen, rejected = answers.select(_CHOSEN), answers.select(_REJECTED)
        losses = self._loss(chosen, rejected, self._keys) - self._keys.sft_alpha * chosen.mean_log_prob
        if reference is None:
            return losses, self._keys.beta * answers.mean_log_prob
        # The reference was computed in other batches, so equal weights differ from it by rounding, which is no reward.
        is_rounding = answers.log_ratio.abs() <= _ROUNDING * (reference.abs() + lengths)
        return losses, self._keys.beta * answers.log_ratio.masked_fill(is_rounding, 0)


class RewardObjective(PairObjective):
    """The Bradley-Terry loss, from a classifier's score for each answer, less the pair's margin."""

    needs = "score"

    def losses_and_rewards(self, scores: Scores) -> tuple[Tensor, Tensor]:
        lead, metadata = scores.score[_CHOSEN] - scores.score[_REJECTED], scores.metadata
        if metadata.margins:
            margins = [metadata.margins[pair] for pair in metadata.examples[_CHOSEN]]
            lead = lead - to_device(np.array(margins, np.float32), scores.device)
        return -logsigmoid(lead), scores.score
