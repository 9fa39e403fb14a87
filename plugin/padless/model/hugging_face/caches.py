"""Keeping the cache of `generate` whole under FSDP2."""

import functools

from torch import nn
from torch.utils import _pytree
from transformers import Cache

from padless.model.device import is_sharded


def protect_cache_from_fsdp(model: nn.Module) -> None:
    """Add a hook, once, that keeps FSDP2 from copying the model's key-value cache.

    FSDP2 rebuilds each argument that it can flatten, so a layer would write to a copy, and forget the prompt.
    """
    if _hide_cache_from_pytree not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_hide_cache_from_pytree, prepend=True, with_kwargs=True)


def _hide_cache_from_pytree(model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    for value in kwargs.values():
        if isinstance(value, Cache) and type(value) in _pytree.SUPPORTED_NODES and is_sharded(model):
            value.__class__ = _unregistered_subclass(value.__class__)


@functools.cache
def _unregistered_subclass(cache_class: type) -> type:
    """Return a subclass that behaves the same. pytree goes by the exact class, so it does not flatten this one."""
    return type(cache_class.__name__, (cache_class,), {})
