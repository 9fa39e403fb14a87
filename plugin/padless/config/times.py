"""Amounts of training, written as Composer writes them: `2000ba`, `1e9tok`, `0.8dur`."""

import re
from typing import NamedTuple

_TIME = re.compile(r"(\d[\d_]*(?:\.\d*)?(?:e\+?\d+)?|\.\d+)(ep|ba|sp|tok|dur|)", re.IGNORECASE)


class Time(NamedTuple):
    amount: float
    unit: str  # Empty for a bare number.


def parse_time(text: object) -> Time | None:
    found = _TIME.fullmatch(str(text).strip())
    time = Time(float(found[1].replace("_", "")), found[2].lower()) if found else None
    return time if time and time.amount < (1e17 if time.unit == "tok" else 1e13) else None  # Counts are int64.


def parse_duration(text: object) -> Time | None:
    """Of a `max_duration`, where a bare number means epochs. None if its steps cannot be counted."""
    time = parse_time(text)
    return Time(int(time.amount), time.unit or "ep") if time and time.unit != "dur" else None
