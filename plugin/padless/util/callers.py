"""For hosts that tell a plugin less than it needs: what a function further up the stack was given."""

import inspect
from collections.abc import Callable
from typing import Any


def caller_variables(function: Callable[..., Any]) -> dict[str, Any] | None:
    """The local variables of the nearest running call of `function`, if there is one."""
    code, frame = inspect.unwrap(function).__code__, inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return None if frame is None else dict(frame.f_locals)
