"""Adapters, such as PEFT's: which of them can run on flat rows, what loss they add, and when they have changed."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from padless.model.backbone import Backbone
from padless.model.device import is_out_of_memory, is_sharded
from padless.model.patching import Patch, patched_attributes

if TYPE_CHECKING:
    from peft import PeftConfig

_TRIAL_SPREAD = 0.05  # Of the values that stand in for an adapter's zeros.
_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LOSS_TOLERANCE = 1e-3
# The start-up check may miss these, since their effect can be small, and under FSDP it sees a new adapter's zeros.
_REFUSED_METHODS = {
    "LILY": "Lily weighs its experts by a mean over all tokens of the batch",
    "POLY": "Poly needs a task for each row",
    "XLORA": "X-LoRA runs the model twice in one call",
}


class ModuleWatch:
    """Tells whether a model still has the modules that it had, in a fraction of the time that `modules()` takes."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._children_by_name = [module._modules for module in modules]
        self._children = self._present_children()
        self._adapted_layers = [module for module in modules if "_active_adapter" in vars(module)]

    def _present_children(self) -> list[nn.Module | None]:
        return list(chain.from_iterable(children.values() for children in self._children_by_name))

    def has_changed(self) -> bool:
        """Tell whether a module was added, removed or replaced."""
        return self._present_children() != self._children

    def adapter_state(self) -> Hashable:
        """Return which of PEFT's adapters are active, merged and disabled."""
        states = set()
        for layer in map(vars, self._adapted_layers):
            active, merged = layer["_active_adapter"], layer.get("merged_adapters", ())
            states.add((tuple(active), tuple(merged), layer.get("_disable_adapters")))
        return frozenset(states)


def refuse_unsuited_adapters(backbone: Backbone, model: nn.Module) -> None:
    """Refuse an active adapter that depends on the rows of a batch in a way that the start-up check may not see."""
    configs = getattr(model, "peft_config", None)
    if not isinstance(configs, dict):
        return
    active = getattr(model, "active_adapters", None)
    for name, config in configs.items():
        is_active = name in active if isinstance(active, list) else True
        if is_active and (cause := _why_unsuited(config)):
            raise backbone.refusal(cause)


def _why_unsuited(config: "PeftConfig") -> str | None:
    if config.is_prompt_learning:
        return "its adapter puts virtual tokens before each row, and a flat row holds many sequences"
    if getattr(config, "alora_invocation_tokens", None):
        return "activated LoRA looks for one invocation in each row, and a flat row holds many sequences"
    velora = getattr(config, "velora_config", None)
    if velora and velora.init_type != "random":
        return "VeLoRA takes its projection from a mean over the batch, unless its `init_type` is random"
    return _REFUSED_METHODS.get(getattr(config.peft_type, "value", ""))


@contextlib.contextmanager
def with_zeros_replaced(model: nn.Module) -> Iterator[None]:
    """Give small values to the weights that are all zero, for a `with` block.

    A new adapter has such a weight, which hides all that the adapter will do once it is trained. FSDP keeps copies of
    the weights, so a sharded model is left as it is.
    """
    zero_weights = [] if is_sharded(model) else _zero_weights(model)
    originals = [weight.data for weight in zero_weights]
    generator = torch.Generator().manual_seed(0)
    caches: list[Patch] = [(module, "_dora_cache", {}) for module in model.modules() if "_dora_cache" in vars(module)]
    try:
        for weight in zero_weights:
            # Large values would add to the model's rounding noise, and so blunt the check.
            spread = _TRIAL_SPREAD / math.sqrt(math.prod(weight.shape[1:]) or 1)
            weight.data = (spread * torch.randn(weight.shape, generator=generator, device="cpu")).to(weight)
        torch.clear_autocast_cache()  # It may hold copies of the zeros.
        with patched_attributes(*caches):
            yield
    finally:
        for weight, original in zip(zero_weights, originals, strict=True):
            weight.data = original


def _zero_weights(model: nn.Module) -> list[nn.Parameter]:
    weights = []
    for name, weight in model.named_parameters():
        hides_nothing = name.endswith("bias") or "norm" in name
        is_plain = type(weight) is nn.Parameter and weight.dtype in _PLAIN_DTYPES and not weight.is_meta
        if weight.requires_grad and is_plain and not hides_nothing and not weight.any():
            weights.append(weight)
    return weights


def zero_loss_patch(inner: nn.Module) -> Patch:
    """Return the patch that gives the model's output a loss of zero, to which PEFT's wrapper then adds its own."""
    return inner, "forward", partial(_with_zero_loss, inner.forward)


def _with_zero_loss(forward: Callable[..., ModelOutput], *args: object, **kwargs: object) -> ModelOutput:
    output = forward(*args, **kwargs)
    output["loss"] = output["logits"].new_zeros((), dtype=torch.float32)
    return output


@torch.no_grad()
def adds_regulariser(backbone: Backbone, model: nn.Module, device: torch.device) -> bool:
    """Tell whether PEFT's wrapper adds a loss of the weights alone, as AdaLoRA's does. Refuse any other added loss."""
    if not any(map(_is_tuner_with_own_forward, model.modules())):
        return False
    input_ids = torch.arange(3, 11, device=device)[None] % backbone.config.vocab_size
    labels = input_ids if backbone.predicts_tokens else torch.zeros(1, device=device)

    def added_loss(**arguments: Tensor) -> Tensor:
        with patched_attributes(zero_loss_patch(backbone.inner)):
            return model(input_ids=input_ids, use_cache=False, return_dict=True, **arguments).loss

    try:
        with_labels, without_labels = added_loss(labels=labels), added_loss()
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise backbone.refusal(f"the loss that its adapter adds fails with {error!r}") from error
    if not torch.allclose(with_labels, without_labels, rtol=_LOSS_TOLERANCE):
        raise backbone.refusal("its adapter adds a loss of its own, which it computes from each row's labels")
    return True


def _is_tuner_with_own_forward(module: nn.Module) -> bool:
    for parent in type(module).__mro__:
        if parent.__name__ == "BaseTuner":
            return type(module).forward is not vars(parent)["forward"]
    return False
