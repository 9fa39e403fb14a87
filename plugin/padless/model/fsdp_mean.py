"""Making FSDP2 average the ranks' gradients where its backend would sum them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, distributed, nn

from padless.batching.distributed import has_peers

# Up to torch 2.7, gloo's reduce-scatter gives the sum when it is asked for the mean.
_GLOO_SUMS = torch.__version__ < "2.8"


@dataclass
class _DivideByRanks:
    """FSDP2 calls this on the gradient that it has reduced, before it adds that to the weights' own."""

    ranks: int
    users_hook: Callable[[Tensor], None] | None

    def __call__(self, gradient: Tensor) -> None:
        if gradient.dtype in (torch.float32, torch.bfloat16):  # In other dtypes, FSDP2 asks for the sum and divides.
            gradient.div_(self.ranks)
        if self.users_hook:
            self.users_hook(gradient)


def average_sharded_gradients(model: nn.Module, device: torch.device) -> None:
    """Correct each part of the model that FSDP2 has sharded over gloo. Calling this again changes nothing."""
    if not _GLOO_SUMS or device.type != "cpu" or not has_peers():
        return
    from torch.distributed.fsdp import FSDPModule

    # These private names are read under torch 2.7 alone.
    states = [module._get_fsdp_state() for module in model.modules() if isinstance(module, FSDPModule)]
    if states:
        states += states[0]._state_ctx.all_states  # A module around the model may hold some of its weights.
    for state in states:
        weights = state._fsdp_param_group
        if weights is None or isinstance(weights._all_reduce_hook, _DivideByRanks):
            continue
        group = weights._reduce_scatter_process_group
        if "cpu:gloo" in distributed.get_backend_config(group):
            weights._all_reduce_hook = _DivideByRanks(group.size(), weights._all_reduce_hook)
