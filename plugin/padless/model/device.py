"""Devices, precisions and sharding, as the model's code asks about them."""

from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy values to a device. For a GPU they are pinned first, so that the copy does not wait for queued work."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype that autocast computes in on this device, or None if autocast is off."""
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def without_autocast(device: torch.device) -> torch.autocast:
    """Return a context that switches autocast off. The meta device has no autocast, so the CPU stands in for it."""
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def is_sharded(model: nn.Module) -> bool:
    """Tell whether FSDP, of either version, or DeepSpeed's ZeRO-3 manages any part of the model."""
    marks = ("_is_fsdp_managed_module", "ds_id")
    return any(mark in vars(module) for module in model.modules() for mark in marks)


def is_dtensor(tensor: object) -> bool:
    """Tell whether this is a `DTensor`, without that class's slow import."""
    return hasattr(tensor, "device_mesh")


def whole_tensor(tensor: Tensor) -> Tensor:
    """Gather a `DTensor` into a plain tensor, with its gradient. A plain tensor is returned as it is."""
    return cast("DTensor", tensor).full_tensor() if is_dtensor(tensor) else tensor


def select_tokens(hidden: Tensor, index: Tensor) -> Tensor:
    """Return `hidden[:, index]`, where the hidden states may be on another device or be a `DTensor`."""
    if not is_dtensor(hidden):
        return hidden[:, index.to(hidden.device)]
    from torch.distributed.tensor import DTensor, Replicate

    mesh = cast(DTensor, hidden).device_mesh
    selected = select_tokens(whole_tensor(hidden), index)
    return DTensor.from_local(selected, mesh, [Replicate()] * mesh.ndim, run_check=False)


def select_with_zeros(values: Tensor, dimension: int, index: Tensor) -> Tensor:
    """Select along a dimension, in which the index one past the end stands for zeros."""
    zeros = values.new_zeros(values.narrow(dimension, 0, 1).shape)
    return torch.cat([values, zeros], dimension).index_select(dimension, index.to(values.device))


def whole_weights(model: nn.Module) -> dict[str, Tensor]:
    """Gather the model's full weights on the host. All ranks call this together, and rank 0 is sure to get them."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict  # A slow import.

    # Asked to offload weights that are on the host already, FSDP1 gives views of memory that it has freed.
    is_on_host = next(model.parameters()).device.type == "cpu"
    options = StateDictOptions(full_state_dict=True, cpu_offload=not is_on_host)
    return cast(dict[str, Tensor], get_model_state_dict(model, options=options))


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether a rank ran out of memory. Composer reports that of another rank with a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
