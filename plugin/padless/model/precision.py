"""How roughly a model computes, where the types of its weights do not show that: TF32, quantised layers and FP8."""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from padless.model.device import autocast_dtype
from padless.model.patching import Patch, patched_attributes

FP8_TOKEN_MULTIPLE = 16

_DTYPE_WITH_SAME_DIGITS = {"tf32": torch.float16, "bf16": torch.bfloat16}


def rounding_step(model: nn.Module, device: torch.device, logit_dtype: torch.dtype) -> float:
    """Return the relative step between neighbouring numbers, in the roughest type that the model computes in."""
    dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    dtypes |= {autocast_dtype(device) or torch.float32, logit_dtype, _fp32_products_dtype(device)}
    for module in model.modules():
        compute_dtype = getattr(module, "compute_dtype", None)  # QLoRA's layers cast their inputs to this.
        if isinstance(compute_dtype, torch.dtype) and compute_dtype.is_floating_point:
            dtypes.add(compute_dtype)
    return min(max(torch.finfo(dtype).eps for dtype in dtypes), torch.finfo(torch.bfloat16).eps)


def _matmul_settings(device: torch.device) -> object:
    """Return torch's object with the settings for matrix products on this device, or None if it has none."""
    backend = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device.type)
    return getattr(backend, "matmul", None)


def _fp32_products_dtype(device: torch.device) -> torch.dtype:
    """Return a type with as many digits as a product of fp32 matrices uses."""
    settings = _matmul_settings(device)
    # Once `fp32_precision` has been set, reading `allow_tf32` raises.
    precision = getattr(settings, "fp32_precision", None)
    if precision is None:
        precision = "tf32" if getattr(settings, "allow_tf32", False) else "ieee"
    return _DTYPE_WITH_SAME_DIGITS.get(precision, torch.float32)


@contextlib.contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """Have products of fp32 matrices use all their digits, for a `with` block."""
    if _fp32_products_dtype(device) == torch.float32:
        yield
        return
    settings = _matmul_settings(device)
    name, exact = ("fp32_precision", "ieee") if hasattr(settings, "fp32_precision") else ("allow_tf32", False)
    original = getattr(settings, name)
    setattr(settings, name, exact)
    try:
        yield
    finally:
        if name == "fp32_precision":
            setattr(settings, name, "none")  # A value that came from torch's general setting must follow that again.
        if getattr(settings, name) != original:
            setattr(settings, name, original)


def has_fp8_layers(model: nn.Module) -> bool:
    """Tell whether torchao or Transformer Engine may multiply in FP8 anywhere in this module."""
    return any(_is_torchao_fp8(module) or _is_from("transformer_engine", module) for module in model.modules())


def _is_from(package: str, module: nn.Module) -> bool:
    return any(parent.__module__.startswith(package) for parent in type(module).__mro__)


def _is_torchao_fp8(module: nn.Module) -> bool:
    return _is_from("torchao.float8", module) or type(module).__name__ == "Float8Linear"


@contextlib.contextmanager
def without_fp8(model: nn.Module) -> Iterator[None]:
    """Have FP8 layers compute in the model's own type, for a `with` block.

    FP8 has one scale for a whole tensor, so a token's rounding depends on its neighbours, as it does in a padded batch.
    """
    patches: list[Patch] = []
    for module in model.modules():
        if isinstance(module, nn.Linear) and _is_torchao_fp8(module):
            name = "_old_forward" if "_old_forward" in vars(module) else "forward"  # accelerate's hook stays around it.
            patches.append((module, name, partial(_plain_linear, module)))
    engine = sys.modules.get("transformer_engine.pytorch")
    with patched_attributes(*patches), engine.fp8_autocast(enabled=False) if engine else contextlib.nullcontext():
        yield


def _plain_linear(linear: nn.Linear, hidden: Tensor) -> Tensor:
    weight: Tensor = linear.weight
    if hasattr(weight, "to_original_precision"):  # FSDP2 has gathered it in FP8.
        weight = weight.to_original_precision()
    return functional.linear(hidden, weight, linear.bias)
