"""Telling the parts of a model by what they are, whatever its family."""

import inspect
import re
from collections.abc import Iterator

from torch import nn

_OTHER_MODALITY = re.compile(r"vision|visual|audio|image|multi_modal")
_MIXER_CLASS = re.compile(r"(Attention|Attn|Mixer|DeltaNet|Conv|RecurrentBlock|SelfAttention)\d?$")


def text_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Without the towers for images and sound, which text never reaches."""
    yield module
    for name, child in module.named_children():
        if not _OTHER_MODALITY.search(name):
            yield from text_modules(child)


def freeze_other_modalities(model: nn.Module) -> None:
    """They get no gradient from text, and DDP waits for every weight that wants one."""
    reached = {id(weight) for module in text_modules(model) for weight in module.parameters(recurse=False)}
    for weight in model.parameters():
        if id(weight) not in reached:
            weight.requires_grad_(False)


def uses_attention_interface(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def find_mixers(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that carry anything from token to token. The start-up check shows if one is missed."""
    for name, child in module.named_children():
        if _OTHER_MODALITY.search(name):
            continue
        has_convolution = any(isinstance(each, nn.Conv1d) for each in child.children())
        looks_like_one = has_convolution or _MIXER_CLASS.search(type(child).__name__)
        if uses_attention_interface(child) or (
            looks_like_one and not any(map(uses_attention_interface, child.modules()))
        ):
            yield child
        else:
            yield from find_mixers(child)
