"""The user's `preprocessing_fn`, and a digest that changes when its code does."""

import contextlib
import functools
import importlib
import inspect
import io
import sys
import sysconfig
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from padless.data.sources.rows import Fields
from padless.util.disk import digest
from padless.util.errors import BadRow, PadlessError
from padless.util.templates import field_of

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Preprocessing:
    def __init__(self, given: Any) -> None:
        self._given = given
        self._function = _resolve(given)

    def __call__(self, fields: Fields) -> Fields | None:
        """None leaves the row out."""
        if self._function is None:
            return fields
        try:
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

    def own_digest(self) -> str:
        """Of the function's own text, which is the same on every machine."""
        if self._function is None or isinstance(self._given, Mapping):
            return digest(self._given)
        try:
            return digest(inspect.getsource(_innermost(self._function)))
        except (OSError, TypeError):
            return digest(getattr(self._function, "__qualname__", type(self._function).__name__))

    def full_digest(self) -> str:
        """Also of the values that it closes over, its module, and the user's modules that this one uses."""
        if self._function is None or isinstance(self._given, Mapping):
            return self.own_digest()
        parts = [self.own_digest(), *sorted(_sources(_innermost(self._function)))]
        with contextlib.suppress(Exception), io.BytesIO() as output:
            _DigestPickler(output).dump(self._function)
            parts.append(output.getvalue().hex())
        return digest(parts)


class _DigestPickler(cloudpickle.Pickler):
    """Its output is only hashed. Sets are in order, and what cannot be pickled, such as a lock, stands as its type."""

    def persistent_id(self, value: Any) -> Any:
        if type(value) in (set, frozenset) and value:
            return sorted(value, key=repr)
        return None

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented and not (isinstance(value, type) or inspect.isroutine(value)):
            try:
                self.dispatch_table.get(type(value), lambda each: each.__reduce_ex__(self.proto))(value)
            except Exception:  # Each type refuses in its own way.
                return str, (type(value).__qualname__,)
        return reduced


def _resolve(given: Any) -> Callable[[Fields], Any] | None:
    if given is None or callable(given):
        return given
    if isinstance(given, Mapping) and set(given) == {"prompt", "response"}:
        return lambda fields: {name: field_of(fields, source) for name, source in given.items()}
    if not isinstance(given, str) or ":" not in given:
        raise PadlessError(
            f"`preprocessing_fn` cannot be {given!r}. Give `module:function`, a name registered with Foundry, or a "
            "mapping from `prompt` and `response` to fields."
        )
    module, name = given.split(":", 1)
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:
        raise PadlessError(f"Cannot import `preprocessing_fn: {given}`: {error!r}. Check PYTHONPATH.") from error


def _innermost(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    return function if inspect.isroutine(function) else type(function).__call__


def _sources(function: Any) -> set[str]:
    texts: dict[str, str] = {}
    waiting = [getattr(function, "__globals__", {})]
    while waiting:
        names = waiting.pop()
        file = names.get("__file__")
        if not file or file in texts or not Path(file).is_file():
            continue
        texts[file] = Path(file).read_bytes().hex()
        for value in list(names.values()):
            is_code = inspect.isfunction(value) or inspect.isclass(value)
            module = sys.modules.get(value.__module__) if is_code else value
            if inspect.ismodule(module) and not (vars(module).get("__file__") or _INSTALLED[0]).startswith(_INSTALLED):
                waiting.append(vars(module))
    return set(texts.values())
