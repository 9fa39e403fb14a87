"""The values that a user's function carries with it: its partial arguments, its closure and its object's attributes.

A checkpoint may resume on another machine, where a pickle of them would differ by paths and versions.
"""

import contextlib
import enum
import functools
import inspect
import json
import re
import sys
from argparse import Namespace
from collections.abc import Mapping
from pathlib import PurePath
from types import ModuleType, SimpleNamespace

import numpy as np

from padless.data.examples.files_read import INSTALLED_FOLDERS
from padless.util.json_value import JsonValue

_SHOWN_BY_REPR = (str, bytes, int, float, type(None), range, enum.Enum, np.generic)


def is_users_module(module: ModuleType) -> bool:
    """Tell whether a module has a file outside Python's and the installed packages' folders."""
    file = vars(module).get("__file__")
    return bool(file and not file.startswith(INSTALLED_FOLDERS))


def describe_values(value: object, within: tuple[int, ...] = ()) -> JsonValue:
    """Return a value as JSON data, with all that it holds. A library's object, such as a lock, stands as its type.

    `within` has the ids of the values that hold this one, so that a cycle ends.
    """
    if isinstance(value, _SHOWN_BY_REPR):
        return str(value) if isinstance(value, np.generic) else repr(value)
    if id(value) in within:
        return "cycle"
    describe = functools.partial(describe_values, within=(*within, id(value)))
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(describe(item)) for item in value)
    if isinstance(value, Mapping):
        return sorted(json.dumps(describe(item)) for item in value.items())
    if isinstance(value, list | tuple):
        return list(map(describe, value))
    parts = _parts_of(value)
    return type(value).__name__ if parts is None else describe(parts)


def _parts_of(value: object) -> list[object] | None:
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isroutine(value) or inspect.isclass(value):
        if not inspect.isfunction(value) or not _is_users(value):
            return [value.__name__]
        parts: list[object] = [value.__name__, value.__defaults__, value.__kwdefaults__]
        with contextlib.suppress(OSError):  # Code that was typed at a prompt has no source.
            parts.append(inspect.getsource(value))
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                parts.append(cell.cell_contents)
        return parts
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, np.ndarray):
        return [value.tolist()]
    if isinstance(value, PurePath):
        return [value.name]  # Its folder may be another on each machine.
    if isinstance(value, Namespace | SimpleNamespace) or _is_users(type(value)):
        slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
        return [getattr(value, "__dict__", {}), slots]
    return None


def _is_users(code: object) -> bool:
    name = getattr(code, "__module__", "")
    return name == "__main__" or is_users_module(sys.modules.get(name, sys))
