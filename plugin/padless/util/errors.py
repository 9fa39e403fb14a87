"""What padless tells users when something is wrong."""

import difflib
import functools
import logging
from collections.abc import Iterable

log = logging.getLogger("padless")


class PadlessError(ValueError):
    """A fault in the user's settings or data. The message gives the cause and the remedy."""


class BadRow(PadlessError):
    """A fault in one row. Whoever knows the file and the row number adds them."""

    def at(self, file: str, row: int) -> PadlessError:
        return PadlessError(f"{file}, row {row}: {self} Or set `on_bad_row: skip` to leave such rows out.")


@functools.cache
def notice(message: str) -> None:
    """Warn once a process."""
    log.warning("padless: %s", message)


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the nearest valid choice, or all of them if none is near."""
    options = sorted(choices)
    nearest = difflib.get_close_matches(str(word), options, n=1)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"Choose from: {', '.join(options)}."
