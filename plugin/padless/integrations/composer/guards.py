"""What must hold of a run for it to be exact, checked before its first batch."""

import torch
from composer.core import Callback, State
from composer.loggers import Logger

from padless.batching.flat import BOUNDS
from padless.batching.metadata import METADATA, BatchMetadata
from padless.cli.preflight import leaking_model_error
from padless.integrations.composer.internals import CallingTrainer
from padless.integrations.composer.models import FlatRowModel, device_of
from padless.model.fsdp_mean import average_sharded_gradients
from padless.model.objective import CrossEntropy


def check_model_reads_flat_rows(trainer: CallingTrainer) -> None:
    """A `HuggingFaceModel` drops the keys that it does not list. What any other model does is its author's affair."""
    if BOUNDS not in getattr(trainer.model, "model_forward_args", [BOUNDS]):
        raise leaking_model_error(type(trainer.model).__name__)


def check_objective_takes_loader(model: object, *, keeps_groups_whole: bool) -> None:
    """Refuse a loader whose batches the model's objective cannot take. A stock model's loss is cross-entropy."""
    objective = model.objective if isinstance(model, FlatRowModel) else CrossEntropy()
    objective.check_batch(BatchMetadata([], [], []).replace(keeps_groups_whole=keeps_groups_whole))


def tensor_parallel_degree(state: State) -> int:
    return state.tp_config.tensor_parallel_degree if state.tp_config else 1


def guard_training(trainer: CallingTrainer) -> None:
    """Make the gradient that of the whole step's loss, and keep filler and skipped steps from doing harm."""
    if not any(isinstance(callback, _HarmlessFiller) for callback in trainer.state.callbacks):
        trainer.state.callbacks.append(_HarmlessFiller())
    # A microbatch's loss is a mean over its targets. Weighed by samples, it would depend on how the step is split.
    trainer.trainer.accumulate_train_batch_on_tokens = True
    average_sharded_gradients(trainer.state.model, device_of(trainer.state))


class _HarmlessFiller(Callback):
    def after_train_batch(self, state: State, logger: Logger) -> None:
        """A skipped step must leave the weights alone, and with a gradient of zero, momentum would move them."""
        metadata = _metadata_of(state)
        if metadata is not None and metadata.is_skipped:
            for optimizer in state.optimizers:
                optimizer.zero_grad(set_to_none=True)

    def after_loss(self, state: State, logger: Logger) -> None:
        """A stock model's mean over no targets is NaN, which would spoil the logged loss."""
        metadata = _metadata_of(state)
        if metadata is not None and not any(metadata.targets) and isinstance(state.loss, torch.Tensor):
            state.loss = torch.nan_to_num(state.loss)


def _metadata_of(state: State) -> BatchMetadata | None:
    return state.batch.get(METADATA) if isinstance(state.batch, dict) else None
