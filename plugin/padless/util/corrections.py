"""Telling which rows get other tokens than the previous version of the rules gave them.

Code that reads a row otherwise than before, or newly refuses it, calls `note_correction`. That decides whether an
earlier store is still right, and whether an earlier checkpoint of lazy or streamed data resumes on the same tokens.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_causes: ContextVar[list[str] | None] = ContextVar("corrections", default=None)


def note_correction(cause: str) -> None:
    """Note why the present row differs, in a clause such as "a second EOS is left out"."""
    causes = _causes.get()
    if causes is not None and cause not in causes:
        causes.append(cause)


@contextlib.contextmanager
def recording_corrections() -> Iterator[list[str]]:
    """Collect the causes that are noted within the block, each once."""
    causes: list[str] = []
    token = _causes.set(causes)
    try:
        yield causes
    finally:
        _causes.reset(token)
        for cause in causes:  # For any block around this one.
            note_correction(cause)
