"""The user's `preprocessing_fn`, and a digest that changes when its code does."""

import contextlib
import functools
import importlib
import inspect
import io
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import CodeType

import cloudpickle
import numpy as np

from padless.data.examples.bound_values import describe_values, is_users_module
from padless.data.examples.files_read import entry_for, recording_opened_files
from padless.data.sources.rows import Fields
from padless.util.disk import digest
from padless.util.errors import BadRow, PadlessError, briefly
from padless.util.templates import field_of

_PLAIN_DATA = (str, bytes, int, float, tuple, list, set, frozenset, dict, re.Pattern, np.ndarray)
# By function, the files that it has opened in this process. One that keeps what it has read opens them only once.
_files_by_function: dict[str, set[str]] = {}


class Preprocessing:
    """Applies `preprocessing_fn`: a function, a `module:function` name, a mapping of fields, or None."""

    def __init__(self, setting: object) -> None:
        self._setting = setting
        self._function = _resolve(setting)
        self.is_code = self._function is not None and not isinstance(setting, Mapping)
        self._files_opened: set[str] = set()
        self._files_reported: set[str] = set()
        if self._function is not None and self.is_code:
            self._files_opened = _files_by_function.setdefault(self.own_digest(), set())

    def __call__(self, fields: Fields) -> Fields | None:
        """Returns the row after preprocessing, or None if the function leaves it out."""
        if self._function is None:
            return fields
        try:
            with recording_opened_files(self._files_opened) if self.is_code else contextlib.nullcontext():
                result = self._function(fields)
        except BadRow:
            raise
        except Exception as error:
            raise BadRow(f"`preprocessing_fn` raised {error!r}. Make it handle this row.") from error
        if result is None:
            return None
        if not isinstance(result, Mapping):
            raise BadRow(f"`preprocessing_fn` returned {type(result).__name__}. Make it return a mapping, or None.")
        return result if isinstance(result, dict) else dict(result)

    def new_files_read(self) -> list[str]:
        """Returns an entry for each file that the function has opened, unless an earlier call has returned it."""
        paths = self._files_opened - self._files_reported
        self._files_reported |= paths
        return [entry_for(path) for path in sorted(paths)]

    def own_digest(self) -> str:
        """Returns a digest of the function's own text, which is the same on every machine."""
        if self._function is None or isinstance(self._setting, Mapping):
            return digest(self._setting)
        try:
            return digest(inspect.getsource(_innermost(self._function)))
        except (OSError, TypeError):
            return digest(getattr(self._function, "__qualname__", type(self._function).__name__))

    def values_digest(self) -> str:
        """Returns a digest of the values that the function is bound to or reads, which is the same on every machine."""
        assert self._function is not None
        return digest(describe_values([self._function, _global_values(_innermost(self._function))]))

    def full_digest(self) -> str:
        """Returns a digest of the function, the values that it uses, its module, and the user's other modules."""
        if self._function is None or isinstance(self._setting, Mapping):
            return self.own_digest()
        parts = [self.own_digest(), *sorted(_module_sources(_innermost(self._function)))]
        with contextlib.suppress(Exception), io.BytesIO() as output:
            _DigestPickler(output).dump(self._function)
            if values := _global_values(_innermost(self._function)):
                _DigestPickler(output).dump(values)
            parts.append(output.getvalue().hex())
        return digest(parts)


class _DigestPickler(cloudpickle.Pickler):
    """Pickles only to hash. Sets are in order, and what cannot be pickled, such as a lock, stands as its type."""

    def persistent_id(self, value: object) -> list[object] | None:
        if (type(value) is set or type(value) is frozenset) and value:
            return sorted(value, key=repr)
        return None

    def reducer_override(self, value: object) -> object:
        reduced = super().reducer_override(value)
        is_pickled_by_name = isinstance(value, type) or inspect.isroutine(value)
        if reduced is NotImplemented and not is_pickled_by_name and not self._can_reduce(value):
            return str, (type(value).__qualname__,)
        return reduced

    def _can_reduce(self, value: object) -> bool:
        reducer = self.dispatch_table.get(type(value))
        try:
            if reducer is None:
                value.__reduce_ex__(self.proto)
            else:
                reducer(value)
        except Exception:  # Each type refuses in its own way.
            return False
        return True


def _resolve(setting: object) -> Callable[[Fields], object] | None:
    if setting is None or callable(setting):
        return setting
    if isinstance(setting, Mapping) and set(setting) == {"prompt", "response"}:
        return lambda fields: {name: field_of(fields, source) for name, source in setting.items()}
    if not isinstance(setting, str) or ":" not in setting:
        raise PadlessError(
            f"`preprocessing_fn` cannot be {briefly(setting)}. Give `module:function`, a name registered with Foundry, "
            "or a mapping from `prompt` and `response` to fields."
        )
    module, name = setting.split(":", 1)
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:
        raise PadlessError(f"Cannot import `preprocessing_fn: {setting}`: {error!r}. Check PYTHONPATH.") from error


def _innermost(function: Callable[..., object]) -> Callable[..., object]:
    """Returns the code behind a callable: within partials and decorators, or the `__call__` of an object."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    return function if inspect.isroutine(function) else type(function).__call__


def _module_sources(function: Callable[..., object]) -> set[str]:
    """Returns the source, in hex, of a function's module and of the user's modules that can be reached from it."""
    source_by_file: dict[str, str] = {}
    namespaces = [getattr(function, "__globals__", {})]
    while namespaces:
        namespace = namespaces.pop()
        file = namespace.get("__file__")
        if not file or file in source_by_file or not Path(file).is_file():
            continue
        source_by_file[file] = Path(file).read_bytes().hex()
        for value in list(namespace.values()):
            is_code = inspect.isfunction(value) or inspect.isclass(value)
            module = sys.modules.get(value.__module__) if is_code else value
            if inspect.ismodule(module) and is_users_module(module):
                namespaces.append(vars(module))
    return set(source_by_file.values())


def _global_values(function: Callable[..., object]) -> dict[str, object]:
    """Returns the data that a function and the user's code behind it take from their modules, such as a block list."""
    values: dict[str, object] = {}
    waiting, seen = [function], set()
    while waiting:
        current = inspect.unwrap(waiting.pop())
        if not inspect.isfunction(current) or current in seen:
            continue
        seen.add(current)
        names = _names_in(current.__code__)
        modules = [current.__globals__.get(name) for name in names]
        users_modules = [module for module in modules if inspect.ismodule(module) and is_users_module(module)]
        for namespace in (current.__globals__, *map(vars, users_modules)):
            for name in names & namespace.keys():
                value = namespace[name]
                if isinstance(value, _PLAIN_DATA) or type(value).__name__ in ("DataFrame", "Series"):
                    values[f"{namespace.get('__name__')}.{name}"] = value
                elif callable(value) and is_users_module(inspect.getmodule(value) or sys):
                    waiting += vars(value).values() if inspect.isclass(value) else [_innermost(value)]
    return dict(sorted(values.items()))


def _names_in(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))
