"""Optional packages, and parts that are chosen by name, which other packages can add through entry points."""

import contextlib
import inspect
import os
import pkgutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any, TypeAlias

from padless.util.errors import PadlessError, suggest

_Part: TypeAlias = Any  # An entry point may load anything.


def choose(
    kind: str, name: str, built_in: Mapping[str, _Part], *, group: str | None = None, takes: Sequence[str] = ()
) -> _Part:
    """Return the part of this name: a built-in one, `module:name`, or one in `group`, by default `padless_<kind>s`.

    Any but a built-in one must be callable, and with the arguments that `takes` names, if there are any.
    """
    if name in built_in:
        return built_in[name]
    part = _load(kind, name, built_in, group)
    try:
        if takes or not callable(part):
            with contextlib.suppress(ValueError):  # A compiled function may not tell its signature.
                inspect.signature(part).bind(*takes)
    except TypeError as error:
        wanted = f"a function of ({', '.join(takes)})" if takes else "a function"
        raise PadlessError(f"The {kind} `{name}` must be {wanted}: {error}.") from None
    return part


def _load(kind: str, name: str, built_in: Mapping[str, _Part], group: str | None) -> _Part:
    if ":" in name:
        try:
            return pkgutil.resolve_name(name)
        except Exception as error:
            raise PadlessError(
                f"Cannot import the {kind} `{name}`: {error!r}. Check PYTHONPATH, or name its file under `code_paths`."
            ) from error
    installed = entry_points(group=group or f"padless_{kind}s")
    if name not in installed.names:
        known = {*built_in, *installed.names}
        remedies = [suggest(name, known)] if known else []
        remedies.append("Name one of your own as `module:function`, with its file under `code_paths`.")
        if kind == "collator":
            remedies.append("The function takes the tokenizer. Foundry's registry of collators is not read.")
        raise PadlessError(f"There is no {kind} named `{name}`. {' '.join(remedies)}")
    return installed[name].load()


def make_importable(code_paths: Iterable[str]) -> None:
    """Let `module:function` name what the files of a YAML's `code_paths` hold, wherever they lie."""
    for path in code_paths:
        folder = os.path.dirname(os.path.abspath(path))
        if folder not in sys.path:
            sys.path.append(folder)


def is_installed(package: str) -> bool:
    """Return whether a package can be imported, without importing it."""
    spec = find_spec(package)
    return spec is not None and spec.origin is not None  # A mere folder of that name has no origin.


def require(package: str, purpose: str, extra: str | None = None) -> None:
    """Raise an error if an optional package is missing.

    Args:
        package: The name that the package is imported by.
        purpose: What needs the package, as the subject of a sentence.
        extra: The extra of padless-core that installs it, if that has another name.
    """
    if is_installed(package):
        return
    remedy = f"Add padless-core's extra `{extra or package}`"
    if package == "streaming":
        remedy += " as docs/train.md shows, or name files with `path`"
    raise PadlessError(f"{purpose} needs `{package}`, which is not installed. {remedy}.")
