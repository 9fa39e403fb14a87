"""Pairs in Composer's model wrappers, and the metrics that they log."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from typing_extensions import Unpack

from padless.batching.flat import Batch, is_flat
from padless.config.arguments import DPOArguments
from padless.config.model import DPOKeys
from padless.integrations.composer.models import FlatRowModel, HuggingFaceModelArguments, Outputs
from padless.model.hugging_face.scoring import take_pad_token
from padless.model.scorer import Sharing
from padless.objectives.pairs import PreferenceObjective, RewardObjective, not_pairs_error, pair_metrics

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["DPO", "RewardModel"]


class _MeanOverPairs(Metric):
    """The mean of one value for each pair, over all ranks. It is logged under the name of the subclass."""

    def __init__(self) -> None:
        super().__init__()
        for name in ("total", "pairs"):
            self.add_state(name, torch.tensor(0.0), "sum")

    def update(self, outputs: Mapping[str, Tensor]) -> None:
        values = pair_metrics(outputs)[type(self).__name__].to(self.device)
        self.total += values.sum()
        self.pairs += len(values)

    def compute(self) -> Tensor:
        return self.total / self.pairs


class PreferenceLoss(_MeanOverPairs):
    pass


class ChosenReward(_MeanOverPairs):
    pass


class RejectedReward(_MeanOverPairs):
    pass


class RewardMargin(_MeanOverPairs):
    pass


class PreferenceAccuracy(_MeanOverPairs):
    pass


def _new_metrics() -> dict[str, Metric]:
    classes = PreferenceLoss, ChosenReward, RejectedReward, RewardMargin, PreferenceAccuracy
    return {metric_class.__name__: metric_class() for metric_class in classes}


class PairModel(FlatRowModel):
    """A wrapper whose objective is over pairs. A subclass calls `set_up_pairs` after `set_up_scorer`."""

    def set_up_pairs(self, *, has_train_metrics: bool) -> None:
        """Replace the metrics of a language model with those of pairs, and give a classifier its pad token."""
        backbone, val_metrics = self.scorer.backbone, _new_metrics()
        if backbone.predicts_tokens:  # In-context evaluation still works.
            for name, metric in self.get_metrics().items():
                if name.startswith("InContextLearning"):
                    val_metrics[name] = metric
        elif self.tokenizer is not None:
            take_pad_token(backbone.config, self.tokenizer)
        self.train_metrics = _new_metrics() if has_train_metrics else {}
        self.val_metrics = val_metrics

    def update_metric(self, batch: Batch, outputs: Outputs, metric: Metric) -> Mapping[str, object]:
        if not isinstance(metric, _MeanOverPairs):
            return super().update_metric(batch, outputs, metric)
        if not is_flat(batch):
            raise not_pairs_error()
        metric.update(outputs)
        return {}


class _DPOModelArguments(HuggingFaceModelArguments, DPOArguments):
    pass


class DPO(PairModel):
    """Composer's `HuggingFaceModel`, for a causal language model that is trained on pairs with DPO or a relative.

    Its dropout is off. The reference is computed before the first batch.

    Args:
        model: A causal language model of transformers, with or without PEFT.
        tokenizer: Its tokenizer, which is saved with checkpoints.
        share_prefixes: Whether a pair's prompt, and whatever else sequences have in common, is computed once.
        **arguments: The keys that `padless_dpo` adds, such as `loss_type` and `beta`, and the other arguments of
            `HuggingFaceModel`. The metrics are those of pairs, and `metrics=[]` leaves them out of training.

    Example:
        >>> model = padless.DPO(AutoModelForCausalLM.from_pretrained(name), tokenizer, beta=0.1)
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        *,
        share_prefixes: Sharing = True,
        **arguments: Unpack[_DPOModelArguments],
    ) -> None:
        stock_arguments = {"use_logits": True, "shift_labels": True, **arguments}
        self.objective = PreferenceObjective(DPOKeys.take_from(stock_arguments, "DPO"))
        super().__init__(model, tokenizer, **stock_arguments)
        self.set_up_scorer(share_prefixes)
        self.set_up_pairs(has_train_metrics=arguments.get("metrics") != [])


class RewardModel(PairModel):
    """Composer's `HuggingFaceModel`, for a reward model that is trained on pairs with the Bradley-Terry loss.

    Args:
        model: An `AutoModelForSequenceClassification` with `num_labels=1`, with or without PEFT. Its dropout is
            switched off.
        tokenizer: Its tokenizer. A config without a pad token gets the tokenizer's.
        share_prefixes: Whether a pair's prompt, and whatever else sequences have in common, is computed once.
        **arguments: The other arguments of `HuggingFaceModel`. The metrics are those of pairs, and `metrics=[]` leaves
            them out of training. Checkpoints hold the whole model, whatever `should_save_peft_only` says.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        *,
        share_prefixes: Sharing = True,
        **arguments: Unpack[HuggingFaceModelArguments],
    ) -> None:
        self.objective = RewardObjective()
        # Composer's checkpoints of an adapter alone do not bring the score head back.
        super().__init__(model, tokenizer, **{**arguments, "should_save_peft_only": False})
        self.set_up_scorer(share_prefixes)
        self.set_up_pairs(has_train_metrics=arguments.get("metrics") != [])
