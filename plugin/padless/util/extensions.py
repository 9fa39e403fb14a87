"""Parts that are chosen by name, and that other packages can add to through entry points."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

from padless.util.errors import PadlessError, suggest


def choose(kind: str, name: str, built_in: Mapping[str, Any], *, group: str | None = None) -> Any:
    """The built-in part of this name, else the one in an entry-point group, by default `padless_<kind>s`."""
    if name in built_in:
        return built_in[name]
    installed = entry_points(group=group or f"padless_{kind}s")
    if name not in installed.names:
        raise PadlessError(f"There is no {kind} named `{name}`. {suggest(name, {*built_in, *installed.names})}")
    return installed[name].load()


def is_installed(package: str) -> bool:
    return getattr(find_spec(package), "origin", None) is not None  # A mere folder of that name has no origin.


def require(package: str, purpose: str, extra: str | None = None) -> None:
    """For a package that padless-core has as an extra, which by default has the same name."""
    if not is_installed(package):
        remedy = f"Add padless-core's extra `{extra or package}`"
        if package == "streaming":
            remedy += ", which needs transformers 4, or name files with `path`"
        raise PadlessError(f"{purpose} needs `{package}`, which is not installed. {remedy}.")
