"""Recognising the parts of a model by what they are, whatever its family."""

import inspect
import re
from collections.abc import Iterator

from torch import nn

_OTHER_MODALITY = re.compile(r"vision|visual|audio|image|multi_modal")
_MIXER_CLASS = re.compile(r"(Attention|Attn|Mixer|DeltaNet|Conv|RecurrentBlock|SelfAttention)\d?$")


def text_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the module and all within it, but for the towers for images and sound, which text never reaches."""
    yield module
    for name, child in module.named_children():
        if not _OTHER_MODALITY.search(name):
            yield from text_modules(child)


def freeze_other_modalities(model: nn.Module) -> None:
    """Freeze the towers for images and sound. Text gives them no gradient, and DDP would wait for one."""
    reached_by_text = {id(weight) for module in text_modules(model) for weight in module.parameters(recurse=False)}
    for weight in model.parameters():
        if id(weight) not in reached_by_text:
            weight.requires_grad_(False)


def uses_attention_interface(module: nn.Module) -> bool:
    """Tell whether the module's `forward` looks its attention function up in transformers' registry."""
    return "ALL_ATTENTION_FUNCTIONS" in names_in_forward(module)


def names_in_forward(module: nn.Module) -> tuple[str, ...]:
    """Return the globals and attributes that the code of the module's `forward` names."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code.co_names if code else ()


def find_mixers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the mixers: the outermost modules that carry anything from token to token.

    The start-up check shows if one is missed.
    """
    for name, child in module.named_children():
        if _OTHER_MODALITY.search(name):
            continue
        if _is_mixer(child):
            yield child
        else:
            yield from find_mixers(child)


def _is_mixer(module: nn.Module) -> bool:
    if uses_attention_interface(module):
        return True
    has_convolution = any(isinstance(child, nn.Conv1d) for child in module.children())
    if not (has_convolution or _MIXER_CLASS.search(type(module).__name__)):
        return False
    # Where a module wraps attention that padless can replace, that attention is the mixer.
    return not any(map(uses_attention_interface, module.modules()))
