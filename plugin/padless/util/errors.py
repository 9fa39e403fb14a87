"""What padless tells users when something is wrong."""

import difflib
import logging
from collections.abc import Iterable

log = logging.getLogger("padless")


class PadlessError(ValueError):
    """A fault in the user's settings or data. The message gives the cause and the remedy."""


class BadRow(PadlessError):
    """A fault in one row. Whoever knows the file and the row number adds them."""

    def at(self, file: str, row: int, *, is_rare: bool = True) -> PadlessError:
        advice = " Or set `on_bad_row: skip` to leave such rows out." if is_rare else ""
        return PadlessError(f"{file}, row {row}: {self}{advice}")


class UnknownSchema(BadRow):
    """A row with none of the fields that padless reads. Its neighbours are likely to be the same."""


_warned: set[str] = set()


def warn_once(message: str, subject: str | None = None) -> None:
    """Warn once a process: of this message, or of any with this `subject`."""
    if not has_warned(subject or message):
        _warned.add(subject or message)
        log.warning("%s" if log.hasHandlers() else "padless: %s", message)  # A handler names the logger itself.


def has_warned(subject: str) -> bool:
    return subject in _warned


def forget_warnings() -> None:
    _warned.clear()


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the nearest valid choice, or all of them if none is near."""
    options = sorted(choices)
    nearest = difflib.get_close_matches(str(word), options, n=1)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"Choose from: {', '.join(options)}."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
