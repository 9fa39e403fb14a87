"""The steps of one rank, their position and their saved state. Needs no trainer."""

from typing import Any

import padless


def __getattr__(name: str) -> Any:
    """Release 0.1 had the two builders here."""
    if name in ("build_finetuning_loader", "build_text_loader"):
        return getattr(padless, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
