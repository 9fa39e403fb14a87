"""What a loader must know of the model that it feeds, and which model that is by default."""

import weakref
from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from padless.batching.layout import LayoutOptions
from padless.util.json_value import JsonValue


@runtime_checkable
class FedModel(Protocol):
    """A model that takes flat rows."""

    def layout_options(self) -> LayoutOptions:
        """Return what the model would do with a flat row now, in its present mode."""

    def config_values(self) -> Mapping[str, JsonValue]:
        """Return the model's config as a mapping."""


_latest: "weakref.ref[FedModel] | None" = None


def note_model(model: FedModel) -> None:
    """Make this the default model. A model calls it when it is made and whenever it runs."""
    global _latest
    _latest = weakref.ref(model)


def default_model() -> FedModel | None:
    """Return the model that was made or run last, which a loader feeds unless it is given another."""
    return _latest() if _latest else None
