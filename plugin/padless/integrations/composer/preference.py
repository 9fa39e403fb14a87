"""Pairs in Composer's model wrappers."""

from collections.abc import Sequence
from typing import Any

import torch
from composer.core import State, get_precision_context
from torch import Tensor
from torchmetrics import Metric

from padless.batching.flat import is_flat
from padless.batching.loader import RankBatches
from padless.config.model import DPOKeys
from padless.integrations.composer.models import FlatRowModel, device_of
from padless.model.hugging_face.backbone import HuggingFaceBackbone
from padless.model.hugging_face.scoring import ScoringBackbone, take_pad_token
from padless.model.runner import FlatRunner, Sharing, wrong_kind_of_batch
from padless.objectives.runners import DPORunner, RewardRunner
from padless.objectives.weights import Live

__all__ = ["DPO", "RewardModel"]


class _MeanOverPairs(Metric):
    def __init__(self) -> None:
        super().__init__()
        for name in ("total", "pairs"):
            self.add_state(name, torch.tensor(0.0), "sum")

    def value(self, outputs: Any) -> Tensor:
        raise NotImplementedError

    def update(self, outputs: Any) -> None:
        values = self.value(outputs).to(self.device)
        self.total += values.sum()
        self.pairs += len(values)

    def compute(self) -> Tensor:
        return self.total / self.pairs


class PreferenceLoss(_MeanOverPairs):
    def value(self, outputs: Any) -> Tensor:
        return outputs["pair_losses"]


class ChosenReward(_MeanOverPairs):
    def value(self, outputs: Any) -> Tensor:
        return outputs["chosen_rewards"]


class RejectedReward(_MeanOverPairs):
    def value(self, outputs: Any) -> Tensor:
        return outputs["rejected_rewards"]


class RewardMargin(_MeanOverPairs):
    def value(self, outputs: Any) -> Tensor:
        return outputs["chosen_rewards"] - outputs["rejected_rewards"]


class PreferenceAccuracy(_MeanOverPairs):
    def value(self, outputs: Any) -> Tensor:
        return outputs["chosen_rewards"] > outputs["rejected_rewards"]


class PairModel(FlatRowModel):
    dpo_keys: DPOKeys | None = None  # Without them, it is a reward model.

    def make_runner(self, inner: Any, share_prefixes: Sharing) -> FlatRunner:
        if self.dpo_keys:
            return DPORunner(HuggingFaceBackbone(inner), share_prefixes, self.dpo_keys)
        backbone = ScoringBackbone(inner)
        if self.tokenizer is not None:
            take_pad_token(backbone.config, self.tokenizer)
        return RewardRunner(backbone, share_prefixes)

    def use_pair_metrics(self, *, in_training: bool) -> None:
        def metrics() -> dict[str, Metric]:
            return {kind.__name__: kind() for kind in _MeanOverPairs.__subclasses__()}

        in_context = {name: each for name, each in self.get_metrics().items() if name.startswith("InContextLearning")}
        self.train_metrics = metrics() if in_training else {}
        self.val_metrics = {**metrics(), **(in_context if self.dpo_keys else {})}

    def meet_loaders(self, loaders: Sequence[RankBatches], state: State) -> None:
        if not (isinstance(self.runner, DPORunner) and self.runner.reference):
            return
        self.layout_options(state, checks_again=False)
        device = device_of(state)

        def forward(batch: Any) -> Any:
            return self.runner(self.model, batch, device, is_training=False, needs_logits=False)

        # Weights that are loaded only to be evaluated are no run's starting weights.
        is_at_start = state.timestamp.batch == 0 and (state.train_dataloader is not None or not state.load_path)
        with get_precision_context(state.precision, state.precision_config, fp8_autocast_enabled=False):
            live = Live(self, self.runner, forward, device)
            self.runner.reference.compute(loaders, live, is_at_start=is_at_start, checkpoint=state.load_path)

    def loss(self, outputs: Any, batch: Any) -> Any:
        if not is_flat(batch):
            raise wrong_kind_of_batch(has_pairs=False)
        return outputs["loss"]

    def update_metric(self, batch: Any, outputs: Any, metric: Any) -> Any:
        if not isinstance(metric, _MeanOverPairs):
            return super().update_metric(batch, outputs, metric)
        if not is_flat(batch):
            raise wrong_kind_of_batch(has_pairs=False)
        metric.update(outputs)
        return {}


class DPO(PairModel):
    """`CausalLM` for pairs. It also takes the keys that `padless_dpo` adds."""

    def __init__(self, model: Any, tokenizer: Any = None, *, share_prefixes: Sharing = True, **arguments: Any) -> None:
        self.dpo_keys = DPOKeys.take_from(arguments, "DPO")
        super().__init__(model, tokenizer, **{"use_logits": True, "shift_labels": True, **arguments})
        self.take_flat_rows(share_prefixes)
        self.use_pair_metrics(in_training=arguments.get("metrics") != [])


class RewardModel(PairModel):
    """Composer's `HuggingFaceModel`, for an `AutoModelForSequenceClassification` with `num_labels=1`."""

    def __init__(self, model: Any, tokenizer: Any = None, *, share_prefixes: Sharing = True, **arguments: Any) -> None:
        # Composer's checkpoints of an adapter alone do not bring the score head back.
        super().__init__(model, tokenizer, **{**arguments, "should_save_peft_only": False})
        self.take_flat_rows(share_prefixes)
        self.use_pair_metrics(in_training=arguments.get("metrics") != [])
