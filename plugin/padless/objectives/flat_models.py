"""Models for the microbatches of `padless.Steps("preference", ...)`."""

from torch import nn
from typing_extensions import Unpack

from padless.batching.steps import Steps
from padless.config.arguments import DPOArguments
from padless.config.model import DPOKeys
from padless.model.flat_model import FlatModel
from padless.model.scorer import Sharing
from padless.objectives.pairs import PreferenceObjective, RewardObjective

__all__ = ["FlatDPO", "FlatReward"]


class FlatDPO(FlatModel):
    """A `FlatModel` with DPO's loss, or one of its relatives. It returns a `PairOutput`, and its dropout is off.

    Args:
        model: A causal language model with its head, with or without PEFT.
        share_prefixes: Whether a pair's prompt, and whatever else sequences have in common, is computed once.
        **keys: The keys that `padless_dpo` adds: `loss_type`, `beta`, `label_smoothing`, `sft_alpha`, `simpo_gamma`
            and `reference_model_name_or_path`.

    Example:
        >>> model = padless.FlatDPO(AutoModelForCausalLM.from_pretrained(name), beta=0.1)
        >>> steps = padless.Steps("preference", tokenizer, dataset, global_batch_size=32)
        >>> model.compute_reference(steps)
    """

    def __init__(self, model: nn.Module, *, share_prefixes: Sharing = True, **keys: Unpack[DPOArguments]) -> None:
        objective = PreferenceObjective(DPOKeys.parse(keys, "FlatDPO"))
        super().__init__(model, objective=objective, share_prefixes=share_prefixes)

    def compute_reference(self, *steps: Steps) -> None:
        """Compute the reference's log-probability of every answer, or read it from the cache.

        All ranks call this before training: after sharding and loading any state, and under the autocast of training.
        It does nothing for a loss without a reference.

        Args:
            steps: The `Steps` of training, and any of evaluation.
        """
        self.prepare_objective(*steps)


class FlatReward(FlatModel):
    """A `FlatModel` with the Bradley-Terry loss of a reward model. It returns a `PairOutput`, and its dropout is off.

    Args:
        model: An `AutoModelForSequenceClassification` with `num_labels=1`, with or without PEFT.
        share_prefixes: Whether a pair's prompt, and whatever else sequences have in common, is computed once.
    """

    def __init__(self, model: nn.Module, *, share_prefixes: Sharing = True) -> None:
        super().__init__(model, objective=RewardObjective(), share_prefixes=share_prefixes)
