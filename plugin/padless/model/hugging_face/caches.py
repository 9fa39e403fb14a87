"""Keeping the cache of `generate` whole under FSDP2."""

import functools
from typing import Any

from torch import nn
from torch.utils import _pytree
from transformers import Cache

from padless.model.device import is_sharded


def protect_cache_from_fsdp(model: nn.Module) -> None:
    """FSDP2 rebuilds each argument that it can flatten, so a layer would write to a copy, and forget the prompt."""
    if _make_opaque not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_make_opaque, prepend=True, with_kwargs=True)


def _make_opaque(model: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
    for value in keywords.values():
        if isinstance(value, Cache) and type(value) in _pytree.SUPPORTED_NODES and is_sharded(model):
            value.__class__ = _unregistered_subclass(value.__class__)


@functools.cache
def _unregistered_subclass(kind: Any) -> type:
    return type(kind.__name__, (kind,), {})
