"""Changing a model for the length of one flat pass, so that nothing of ours is in it when it is saved or generates."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils import checkpoint

Patch = tuple[Any, str, Any]  # An object, one of its attributes, and a value for that.

_current: ContextVar[Sequence[Patch]] = ContextVar("patches", default=())
_is_checkpointed = ContextVar("is_checkpointed", default=False)


@contextlib.contextmanager
def patched_attributes(*patches: Patch) -> Iterator[None]:
    missing = object()
    before = [(owner, name, owner.__dict__.get(name, missing)) for owner, name, _ in patches]
    for owner, name, value in patches:
        owner.__dict__[name] = value
    try:
        yield
    finally:
        for owner, name, value in reversed(before):
            if value is missing:
                owner.__dict__.pop(name, None)
            else:
                owner.__dict__[name] = value


@contextlib.contextmanager
def patched_in_both_passes(patches: Sequence[Patch]) -> Iterator[None]:
    """Activation checkpointing runs a layer again when `forward` is long over. The patches then hold again."""
    _wrap_checkpoints()
    token = _current.set(patches)
    try:
        with patched_attributes(*patches):
            yield
    finally:
        _current.reset(token)


def check_gradients_can_flow(wants_gradients: bool) -> None:
    """A layer that runs without gradients in a pass that wants them will be run again, and must then be patched."""
    if wants_gradients and not (torch.is_grad_enabled() or torch.compiler.is_compiling() or _is_checkpointed.get()):
        raise NotImplementedError("its layers are checkpointed by other means than `torch.utils.checkpoint`")


def other_checkpoints(model: torch.nn.Module) -> list[Patch]:
    """Patches for layers that are wrapped in another library's checkpoint function, such as Transformer Engine's."""

    def call(own: Callable[..., Any], function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return own(_with_current_patches(function), *arguments, **keywords)

    return [
        (module, name, functools.partial(call, own))
        for module in model.modules()
        for name in ("checkpoint_fn", "_gradient_checkpointing_func")
        if (own := vars(module).get(name)) and getattr(own, "func", own) is not checkpoint.checkpoint
    ]


def _with_current_patches(function: Callable[..., Any]) -> Callable[..., Any]:
    patches = _current.get()
    if not patches:
        return function

    @torch.compiler.disable(recursive=False)
    def patched(*arguments: Any, **keywords: Any) -> Any:
        token = _is_checkpointed.set(True)
        try:
            with patched_in_both_passes(patches):
                return function(*arguments, **keywords)
        finally:
            _is_checkpointed.reset(token)

    return patched


@functools.cache
def _wrap_checkpoints() -> None:
    """Every kind of checkpointing in torch and transformers ends in these two. Outside a flat pass nothing changes."""
    reentrant, non_reentrant = checkpoint.CheckpointFunction.forward, checkpoint._CheckpointFrame.__init__

    def forward(ctx: Any, function: Any, *arguments: Any) -> Any:
        return reentrant(ctx, _with_current_patches(function), *arguments)

    def initialise(frame: Any, function: Any, *arguments: Any, **keywords: Any) -> None:
        non_reentrant(frame, _with_current_patches(function), *arguments, **keywords)

    checkpoint.CheckpointFunction.forward = staticmethod(forward)
    checkpoint._CheckpointFrame.__init__ = initialise
