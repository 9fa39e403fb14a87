"""Standing in for one module's `forward`, in a way that survives copying, pickling and other libraries' wrappers."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import MethodType
from typing import Protocol

import torch
from torch import nn

Forward = Callable[..., object]
Keywords = dict[str, object]

HANDLER = "_padless_patch"  # The attribute of a module that holds its handler.

# The modules whose calls are being handled. A second interception of one of them has nothing left to do.
_entered: ContextVar[tuple[nn.Module, ...]] = ContextVar("entered", default=())


class Handler(Protocol):
    """Decides what becomes of a module's calls."""

    def handle(self, module: nn.Module, forward: Forward, args: tuple[object, ...], kwargs: Keywords) -> object:
        """Return the output of a call of `module`, whose own function is `forward`."""


class Interception:
    """A module's `forward`, which gives each call to the module's handler. Without a handler it changes nothing.

    It behaves as a bound method, which accelerate takes apart and binds again. A real one would not survive pickling,
    and a closure would make a copy of the model run the original's weights.
    """

    def __init__(self, module: nn.Module) -> None:
        self.__self__ = module
        self.replaced: Forward | None = vars(module).get("forward")  # None stands for the class's own.

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._call(self.__self__, args, kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """The module's own signature, from which trainers and `generate` learn what they may pass."""
        return inspect.signature(self._forward_of(self.__self__))

    @property
    def __func__(self) -> Forward:
        def forward(module: nn.Module, /, *args: object, **kwargs: object) -> object:
            return self._call(module, args, kwargs)

        forward.__signature__ = inspect.signature(type(self.__self__).forward)  # type: ignore[attr-defined]
        return forward

    @torch.compiler.disable
    def _forward_of(self, module: nn.Module) -> Forward:
        if self.replaced is None:
            return MethodType(type(module).forward, module)
        function = getattr(self.replaced, "__func__", None)
        return self.replaced if function is None else MethodType(function, module)

    @torch.compiler.disable(recursive=False)
    def _call(self, module: nn.Module, args: tuple[object, ...], kwargs: Keywords) -> object:
        forward, entered = self._forward_of(module), _entered.get()
        handler: Handler | None = vars(module).get(HANDLER)
        if handler is None or module in entered:
            return forward(*args, **kwargs)
        token = _entered.set((*entered, module))
        try:
            return handler.handle(module, forward, args, kwargs)
        finally:
            _entered.reset(token)


def intercept(module: nn.Module, handler: Handler) -> None:
    """Give the module's calls to the handler, before any wrapper that its `forward` has by now."""
    attributes = vars(module)
    if not isinstance(attributes.get("forward"), Interception):
        attributes["forward"] = Interception(module)
    attributes[HANDLER] = handler


def stop_intercepting(module: nn.Module) -> None:
    """Undo `intercept`. An interception that another library has wrapped since stays, and changes nothing."""
    attributes = vars(module)
    attributes.pop(HANDLER, None)
    interception = attributes.get("forward")
    if isinstance(interception, Interception):
        del attributes["forward"]
        if interception.replaced is not None:
            attributes["forward"] = interception.replaced
