"""The two public functions. Trainer is imported only when one is given."""

from typing import TYPE_CHECKING, TypeVar

from torch import nn

from padless.model.padded.model_patch import patch_model, unpatch_model
from padless.model.scorer import Sharing

if TYPE_CHECKING:
    from transformers import Trainer

_ModelOrTrainer = TypeVar("_ModelOrTrainer", bound="nn.Module | Trainer")


def patch(model_or_trainer: _ModelOrTrainer, *, share_prefixes: Sharing = True) -> _ModelOrTrainer:
    """Make padded calls of a model run without their padding, and compute what their rows begin with only once.

    For a trainer, this patches the policy and any reference, teacher or reward model. It also brings a prompt's
    completions into one microbatch, and logs `padless/tokens_fed`, `padless/tokens_computed` and their ratio.

    Args:
        model_or_trainer: A decoder-only model of transformers, with or without PEFT, or a trainer of transformers
            or TRL.
        share_prefixes: With True, prefixes are shared unless dropout is active. With "always", they are shared even
            then, and get the same noise in every row. With False, only the padding is left out.

    Returns:
        Its argument, which is changed in place.

    Example:
        >>> trainer = GRPOTrainer(model, reward_funcs=reward, args=config, train_dataset=prompts)
        >>> padless.patch(trainer)
        >>> trainer.train()
    """
    if isinstance(model_or_trainer, nn.Module):
        patch_model(model_or_trainer, share_prefixes)
    else:
        from padless.integrations.transformers.trainer_patch import patch_trainer

        patch_trainer(model_or_trainer, share_prefixes)
    return model_or_trainer


def unpatch(model_or_trainer: _ModelOrTrainer) -> _ModelOrTrainer:
    """Undo `padless.patch`. What is not patched stays as it is.

    Args:
        model_or_trainer: A model, or a trainer, all of whose models are then unpatched too.

    Returns:
        Its argument, which is changed in place.
    """
    if isinstance(model_or_trainer, nn.Module):
        unpatch_model(model_or_trainer)
    else:
        from padless.integrations.transformers.trainer_patch import unpatch_trainer

        unpatch_trainer(model_or_trainer)
    return model_or_trainer
