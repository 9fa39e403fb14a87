"""Amounts of training, written as Composer writes them: `2000ba`, `1e9tok`, `0.8dur`."""

import re
from typing import NamedTuple

_TIME = re.compile(r"(\d[\d_]*(?:\.\d*)?(?:e\+?\d+)?|\.\d+)(ep|ba|sp|tok|dur|)", re.IGNORECASE)


class Time(NamedTuple):
    """A time is an amount of epochs, batches, samples or tokens, or a fraction of the run."""

    amount: float
    unit: str  # Empty for a bare number.


def parse_time(text: object) -> Time | None:
    """Read a time such as `2000ba`. Return None if the text is none, or if the amount is too large."""
    match = _TIME.fullmatch(str(text).strip())
    if not match:
        return None
    amount, unit = float(match[1].replace("_", "")), match[2].lower()
    limit = 1e17 if unit == "tok" else 1e13  # Counts are int64.
    return Time(amount, unit) if amount < limit else None


def parse_duration(text: object) -> Time | None:
    """Read a `max_duration`, where a bare number means epochs. Return None if its steps cannot be counted."""
    time = parse_time(text)
    if time is None or time.unit == "dur":
        return None
    return Time(int(time.amount), time.unit or "ep")
