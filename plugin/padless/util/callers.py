"""Reads the variables of a function further up the stack, for hosts that tell a plugin less than it needs."""

import inspect
from collections.abc import Callable
from typing import Any


def caller_variables(function: Callable[..., object]) -> dict[str, Any] | None:
    """Return the local variables of the nearest running call of `function`, or None if it is not running."""
    code = inspect.unwrap(function).__code__
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is code:
            return dict(frame.f_locals)
        frame = frame.f_back
    return None
