"""The errors and warnings that padless gives users, and helpers for their wording."""

import difflib
import logging
import reprlib
import sys
from collections.abc import Iterable

from padless.util.secrets import config_without_secrets, strip_error, without_secrets

log = logging.getLogger("padless")

_LONGEST_MESSAGE = 4000  # A longer one quotes data.
_KEPT_AT_EACH_END = 450


class PadlessError(ValueError):
    """The error that padless raises for a fault in the user's settings or data.

    Its message gives the cause and the remedy, and for a bad row the file and the row's number. Addresses in
    it are stripped of passwords and signatures, and a very long one loses its middle.
    """

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        strip_error(self)
        self.args = tuple(_abridged(text) if isinstance(text, str) else text for text in self.args)
        strip_error(sys.exc_info()[1])  # The error that is being handled becomes this one's cause.


def _abridged(message: str) -> str:
    """The place and the cause come first in a message, and the remedy last."""
    if len(message) <= _LONGEST_MESSAGE:
        return message
    return f"{message[:_KEPT_AT_EACH_END]} ... {message[-_KEPT_AT_EACH_END:]}"


class BadRow(PadlessError):
    """A fault in one row. The caller that knows the file and the row's number adds them with `at`."""

    def at(self, file: str, row: int, *, is_rare: bool = True) -> PadlessError:
        """Return the error to show the user. With `is_rare`, it also suggests skipping such rows."""
        advice = " Or set `on_bad_row: skip` to leave such rows out." if is_rare else ""
        return PadlessError(f"{file}, row {row}: {self}{advice}")


class UnknownSchema(BadRow):
    """A row with none of the fields that padless reads. Its neighbours are likely to be the same."""


_warned: set[str] = set()


def warn_once(message: str, subject: str | None = None) -> None:
    """Log a warning, unless this process has already logged the same one, or one with the same `subject`."""
    subject = subject or message
    if has_warned(subject):
        return
    _warned.add(subject)
    template = "%s" if log.hasHandlers() else "padless: %s"  # A handler names the logger itself.
    log.warning(template, without_secrets(message))


def say_once(message: str, *, must_show: bool) -> None:
    """Log a fact once, as information. One that `must_show` is a warning where the log's level would hide that."""
    if must_show and not log.isEnabledFor(logging.INFO):
        warn_once(message)
    elif not has_warned(message):
        _warned.add(message)
        log.info("%s", message)


def has_warned(subject: str) -> bool:
    """Return whether `warn_once` has logged a warning with this subject or message."""
    return subject in _warned


def forget_warnings() -> None:
    """Let `warn_once` log every warning again."""
    _warned.clear()


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice nearest to `word`, or all the choices if none is near."""
    options = sorted(choices)
    nearest = difflib.get_close_matches(str(word)[:200], options, n=1)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"Choose from: {', '.join(options)}."


def briefly(value: object) -> str:
    """Return a value's `repr`, cut short, since what stands in the wrong place may be a whole data set."""
    short = reprlib.Repr()
    short.maxlevel, short.maxstring, short.maxother = 2, 120, 120
    text = short.repr(config_without_secrets(value))
    return text if len(text) <= 240 else f"{text[:240]}..."


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 row" or "1,200 rows"."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"
