"""Recognising the parts of a model by what they are, whatever its family."""

import inspect
import re
from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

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


def find_decoder(model: PreTrainedModel) -> nn.Module:
    """Return the module that the model gives its token ids to. A model without a head is its own decoder."""
    embeddings = model.get_input_embeddings()
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel) and embeddings in part.modules()]
    has_head = model.base_model is not model or model.get_output_embeddings() is not None
    decoder = parts[1] if has_head and len(parts) > 1 else model
    if "decoder" in names_in_forward(model) and decoder is not model:  # OPT calls past its base model.
        return getattr(decoder, "decoder", decoder)
    return decoder


def picks_keys(mixer: nn.Module) -> bool:
    """Tell whether some method of the mixer takes the top k of something, whose ties go by the length of the row."""
    methods = [inspect.unwrap(value) for value in vars(type(mixer)).values() if inspect.isfunction(value)]
    return any("topk" in method.__code__.co_names for method in methods)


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
