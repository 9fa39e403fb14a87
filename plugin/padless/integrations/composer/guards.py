"""What must hold of a run for it to be exact, checked before its first batch."""

import torch
from composer.core import Callback, State
from composer.loggers import Logger

from padless.batching.flat import BOUNDS
from padless.batching.metadata import METADATA
from padless.integrations.composer.internals import CallingTrainer
from padless.model.runner import wrong_kind_of_batch
from padless.util.errors import PadlessError, warn_once


def leaking_pair_error(model: str) -> PadlessError:
    return PadlessError(
        f"A padding-free loader cannot feed {model}: the examples of a flat row would attend to each other. Set the "
        "model's `name` to `padless_causal_lm` or `padless_mpt` (in Python, wrap it in `padless.CausalLM`), or give "
        "the loader `collator: padded`."
    )


def check_model_reads_flat_rows(trainer: CallingTrainer) -> None:
    """A `HuggingFaceModel` drops the keys that it does not list. What any other model does is its author's affair."""
    if BOUNDS not in getattr(trainer.model, "model_forward_args", [BOUNDS]):
        raise leaking_pair_error(type(trainer.model).__name__)


def check_kind(model: object, *, has_pairs: bool) -> None:
    if getattr(getattr(model, "runner", None), "takes_pairs", False) != has_pairs:
        raise wrong_kind_of_batch(has_pairs=has_pairs)


def check_replication(replication: int, tensor_parallel_degree: int, where: str) -> None:
    if tensor_parallel_degree > 1 and replication != tensor_parallel_degree:
        raise PadlessError(
            f"The {tensor_parallel_degree} ranks of a tensor-parallel group must get the same batch, and "
            f"`{where}.replication` is {replication}. Set it to {tensor_parallel_degree}."
        )


def tensor_parallel_degree(state: State) -> int:
    return state.tp_config.tensor_parallel_degree if state.tp_config else 1


def guard_training(trainer: CallingTrainer) -> None:
    if not any(isinstance(each, _HarmlessFiller) for each in trainer.state.callbacks):
        trainer.state.callbacks.append(_HarmlessFiller())
    if not trainer.trainer.accumulate_train_batch_on_tokens:
        warn_once(
            "Without `accumulate_train_batch_on_tokens`, the gradient depends on how a step is split. Turn it on."
        )


class _HarmlessFiller(Callback):
    def after_train_batch(self, state: State, logger: Logger) -> None:
        """A skipped step must leave the weights alone, and with a gradient of zero, momentum would move them."""
        if isinstance(state.batch, dict) and getattr(state.batch.get(METADATA), "is_skipped", False):
            for optimizer in state.optimizers:
                optimizer.zero_grad(set_to_none=True)

    def after_loss(self, state: State, logger: Logger) -> None:
        """A stock model's mean over no targets is NaN, which would spoil the logged loss."""
        metadata = state.batch.get(METADATA) if isinstance(state.batch, dict) else None
        if metadata is not None and not any(metadata.targets) and isinstance(state.loss, torch.Tensor):
            state.loss = torch.nan_to_num(state.loss)
