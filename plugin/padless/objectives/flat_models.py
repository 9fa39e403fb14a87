"""Models for the microbatches of `padless.Steps("preference", ...)`."""

from typing import Any

from torch import nn

from padless.batching.steps import Steps
from padless.config.model import DPOKeys
from padless.model.flat_model import FlatModel
from padless.model.hugging_face.scoring import ScoringBackbone
from padless.model.runner import FlatRunner, Sharing
from padless.objectives.runners import DPORunner, RewardRunner
from padless.objectives.weights import Live

__all__ = ["FlatDPO", "FlatReward"]


class FlatDPO(FlatModel):
    """`FlatModel` with a preference loss. `keys` are those that `padless_dpo` adds."""

    runner: DPORunner

    def __init__(self, model: nn.Module, *, share_prefixes: Sharing = True, **keys: Any) -> None:
        self._keys = DPOKeys.parse(keys, "FlatDPO")
        super().__init__(model, share_prefixes=share_prefixes)

    def _make_runner(self, inner: nn.Module, share_prefixes: Sharing) -> FlatRunner:
        return DPORunner(self._language_backbone(inner), share_prefixes, self._keys)

    def compute_reference(self, *steps: Steps) -> None:
        """All ranks call this before training: after sharding and loading any state, and under the same autocast."""
        if self.runner.reference:
            live = Live(self, self.runner, self, self._device())
            self.runner.reference.compute([each.batches for each in steps], live, is_at_start=True)
            if hasattr(self, "reshard"):  # FSDP2 keeps the root's weights gathered until a backward pass.
                self.reshard()


class FlatReward(FlatModel):
    """Wraps an `AutoModelForSequenceClassification` with `num_labels=1`, and gives the Bradley-Terry loss."""

    def _make_runner(self, inner: nn.Module, share_prefixes: Sharing) -> FlatRunner:
        return RewardRunner(ScoringBackbone(inner), share_prefixes)
