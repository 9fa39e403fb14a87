"""Building a model without memory for its weights, and initialising each module once FSDP has given it some."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from padless.util.errors import PadlessError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_LARGEST_KEPT = 1 << 20  # The most numbers in a weight whose first values are kept.
_FIRST_VALUES = "_padless_first_values"


@contextlib.contextmanager
def weights_on_meta() -> Iterator[None]:
    """Put the weights of a model that is built in this block on the meta device.

    Small ones, such as a norm's, go there only at the end, and their values are kept: many get those from their
    module's constructor, and from nothing that could be called again. Buffers stay real, since a checkpoint does not
    hold those such as RoPE's frequencies.
    """
    owners_of_small_weights: set[nn.Module] = set()

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        if weight.is_meta:
            return None
        if weight.numel() <= _LARGEST_KEPT and not isinstance(module, nn.Linear | nn.Embedding):
            owners_of_small_weights.add(module)
            return None
        return _on_meta(weight)

    # torch's annotation omits that a hook may return a replacement.
    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield
    replacements: dict[nn.Parameter, nn.Parameter] = {}  # Tied weights stay tied.
    for module in owners_of_small_weights:
        weights = {name: weight for name, weight in module.named_parameters(recurse=False) if not weight.is_meta}
        vars(module)[_FIRST_VALUES] = {name: weight.detach() for name, weight in weights.items()}
        for name, weight in weights.items():
            setattr(module, name, replacements.setdefault(weight, _on_meta(weight)))


def _on_meta(weight: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(weight.to("meta"), weight.requires_grad)


class ModuleInitialiser:
    """Fills the weights and buffers of one module of a model from `weights_on_meta`. It is FSDP's `param_init_fn`.

    Args:
        model: The model, within its adapter if it has one.
        draws_weights: False if another rank's weights are going to replace these.
    """

    def __init__(self, model: "PreTrainedModel", *, draws_weights: bool) -> None:
        self._init_weights, self._draws_weights = model._init_weights, draws_weights
        self._names = {module: name for name, module in model.named_modules()}
        # FSDP empties a module's buffers together with its weights.
        self._first_values: dict[nn.Module, dict[str, Tensor]] = {
            module: dict(module.named_buffers(recurse=False)) | vars(module).pop(_FIRST_VALUES, {})
            for module in self._names
        }

    @torch.no_grad()
    def __call__(self, module: nn.Module) -> None:
        first_values = self._first_values.get(module, {})
        weights = {name: weight for name, weight in module.named_parameters(recurse=False) if name not in first_values}
        if weights and self._draws_weights:
            self._draw(module, weights)
        for name, values in first_values.items():
            _copy_into(getattr(module, name), values)

    def _draw(self, module: nn.Module, weights: dict[str, nn.Parameter]) -> None:
        path = self._names.get(module, type(module).__name__)
        for weight in weights.values():
            weight.fill_(0 if ".lora_B." in path else torch.nan)
        if ".lora_B." in path:
            return
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()  # type: ignore[operator]
        if ".lora_" not in path:  # PEFT draws `lora_A` as a linear layer draws itself.
            self._init_weights(module)
        for name, weight in weights.items():
            if weight.isnan().any():
                raise PadlessError(
                    f"With `model.init_device: meta`, nothing initialises `{path}.{name}`. Use `init_device: mixed`."
                )


def _copy_into(target: Tensor, values: Tensor) -> None:
    if hasattr(target, "device_mesh"):  # FSDP2 has sharded it.
        from torch.distributed.tensor import distribute_tensor  # A slow import.

        values = distribute_tensor(values, target.device_mesh, target.placements)  # type: ignore[attr-defined]
    target.copy_(values)
