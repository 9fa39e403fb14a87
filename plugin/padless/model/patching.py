"""Changing a model for the length of one flat pass, so that nothing of ours is in it when it is saved or generates."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from padless.model.threads import current_claim, holding, second_thread_error

Patch = tuple[object, str, object]  # An object, the name of one of its attributes, and a value for that attribute.
_Function = Callable[..., object]

_CHECKPOINT_ATTRIBUTES = ("checkpoint_fn", "_gradient_checkpointing_func")  # torch's wrapper, and transformers.

_current_patches: ContextVar[Sequence[Patch]] = ContextVar("patches", default=())
_is_checkpointed = ContextVar("is_checkpointed", default=False)


@contextlib.contextmanager
def patched_attributes(*patches: Patch) -> Iterator[None]:
    """Set attributes for the length of a `with` block. They go straight into `__dict__`, past any `__setattr__`."""
    missing = object()
    originals = [(target, name, target.__dict__.get(name, missing)) for target, name, _ in patches]
    for target, name, value in patches:
        target.__dict__[name] = value
    try:
        yield
    finally:
        for target, name, original in reversed(originals):
            if original is missing:
                target.__dict__.pop(name, None)
            else:
                target.__dict__[name] = original


@contextlib.contextmanager
def patched_in_both_passes(patches: Sequence[Patch]) -> Iterator[None]:
    """Set attributes for a `with` block, and again whenever a layer that was checkpointed in it is recomputed.

    Activation checkpointing runs a layer again in the backward pass, when the block is long over.
    """
    wrap_torch_checkpoints()
    token = _current_patches.set(patches)
    try:
        with patched_attributes(*patches):
            yield
    finally:
        _current_patches.reset(token)


def check_is_own_pass() -> None:
    """Refuse a thread that has called the bare model, and has met the patches of another thread's pass."""
    if not torch.compiler.is_compiling() and not _current_patches.get():
        raise second_thread_error()


def check_gradients_can_flow(wants_gradients: bool) -> None:
    """Refuse a layer that would be recomputed without its patches.

    A layer that runs without gradients, in a pass that wants them, will be run again in the backward pass.
    """
    if not wants_gradients or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return
    if not _is_checkpointed.get():
        raise NotImplementedError("its layers are checkpointed by other means than `torch.utils.checkpoint`")


def other_checkpoints(model: nn.Module) -> list[Patch]:
    """Return patches that make another library's checkpoint function, such as Transformer Engine's, keep ours."""
    patches: list[Patch] = []
    for module in model.modules():
        for name in _CHECKPOINT_ATTRIBUTES:
            checkpoint_function = vars(module).get(name)
            if not checkpoint_function:
                continue
            without_partial = getattr(checkpoint_function, "func", checkpoint_function)
            if without_partial is not checkpoint.checkpoint:
                patches.append((module, name, functools.partial(_checkpoint_with_patches, checkpoint_function)))
    return patches


def _checkpoint_with_patches(
    checkpoint_function: _Function, function: _Function, *args: object, **kwargs: object
) -> object:
    return checkpoint_function(_with_current_patches(function), *_with_input_gradient(args), **kwargs)


def _with_input_gradient(args: tuple[object, ...]) -> tuple[object, ...]:
    """Make a checkpointed layer's hidden states require a gradient, if none of its arguments does.

    Otherwise a reentrant checkpoint gives the layer's weights no gradient, as with LoRA on frozen embeddings.
    """
    if not torch.is_grad_enabled() or any(isinstance(value, Tensor) and value.requires_grad for value in args):
        return args
    for index, value in enumerate(args):
        if isinstance(value, Tensor) and value.is_floating_point():
            return *args[:index], value.detach().requires_grad_(), *args[index + 1 :]
    return args


def _with_current_patches(function: _Function) -> _Function:
    """Wrap a function so that the patches which hold now also hold whenever it is called."""
    patches = _current_patches.get()
    if not patches:
        return function
    claim = current_claim.get()

    @torch.compiler.disable(recursive=False)
    def patched(*args: object, **kwargs: object) -> object:
        token = _is_checkpointed.set(True)
        try:
            with holding(claim) if claim else contextlib.nullcontext(), patched_in_both_passes(patches):
                return function(*args, **kwargs)
        finally:
            _is_checkpointed.reset(token)

    return patched


@functools.cache
def wrap_torch_checkpoints() -> None:
    """Wrap, once, the functions in which every kind of checkpointing in torch and transformers ends.

    Outside a call of one of padless's models, the wrappers change nothing.
    """
    reentrant_forward: _Function = checkpoint.CheckpointFunction.forward
    reentrant_apply = inspect.getattr_static(checkpoint.CheckpointFunction, "apply")  # Unbound, for subclasses.
    non_reentrant_init: _Function = checkpoint._CheckpointFrame.__init__

    def forward(ctx: object, function: _Function, *args: object) -> object:
        return reentrant_forward(ctx, _with_current_patches(function), *args)

    def apply(cls: type, *args: object) -> object:
        return reentrant_apply.__get__(None, cls)(*(_with_input_gradient(args) if current_claim.get() else args))

    def init(frame: object, function: _Function, *args: object, **kwargs: object) -> None:
        non_reentrant_init(frame, _with_current_patches(function), *args, **kwargs)

    checkpoint.CheckpointFunction.forward = staticmethod(forward)  # type: ignore[method-assign]
    checkpoint.CheckpointFunction.apply = classmethod(apply)  # type: ignore[method-assign,assignment]
    checkpoint._CheckpointFrame.__init__ = init  # type: ignore[method-assign,assignment]
