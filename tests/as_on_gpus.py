"""For `code_paths`: opens the gates that keep FSDP1, `auto` and `amp_bf16` to GPUs, and runs out of memory."""

import contextlib

import torch
from composer.core import Callback
from composer.distributed import dist_strategy
from composer.trainer import trainer
from composer.utils import dist
from llmfoundry.registry import callbacks
from torch.distributed.fsdp._flat_param import FlatParamHandle

trainer._is_auto_microbatching = lambda size, device: size == "auto"
trainer._validate_precision = dist_strategy._validate_precision = lambda precision, device: None
torch.cuda.current_device = lambda: torch.device("cpu")
# Asked to offload weights that are on the host already, FSDP1 gives views of memory that it has freed.
FlatParamHandle.to_cpu = lambda handle: contextlib.nullcontext()


class Overflow(Callback):
    """Once in each of these steps, in the midst of the forward pass."""

    def __init__(self, rank, steps):
        self.steps = set(steps) if dist.get_global_rank() == rank else set()

    def fit_start(self, state, logger):
        def overflow(*_):
            if (step := state.timestamp.batch.value + 1) in self.steps:
                self.steps.remove(step)
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

        first_mlp = next(each for name, each in state.model.named_modules() if name.endswith((".mlp", ".ffn")))
        first_mlp.register_forward_hook(overflow)


callbacks.register("overflow", func=Overflow)
