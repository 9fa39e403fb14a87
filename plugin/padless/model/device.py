"""Devices, precisions and sharding, as the model's code asks about them."""

import numpy as np
import torch
from torch import Tensor, nn


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy does not wait for the work that the device has queued."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP, of either version, manages any part of the model."""
    return any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules())


def whole_weights(model: nn.Module) -> dict[str, Tensor]:
    """Of a sharded model, rank 0 is sure to get them, on the host. All ranks call this together."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict  # A slow import.

    # Asked to offload weights that are on the host already, FSDP1 gives views of memory that it has freed.
    is_on_host = next(model.parameters()).device.type == "cpu"
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=not is_on_host))


def is_out_of_memory(error: BaseException) -> bool:
    """Composer tells a rank of another's overflow with a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
