"""What every reader gives: numbered rows, in blocks that another process can parse."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from padless.util.errors import BadRow

MAX_ROW_CHARACTERS = 1 << 26
MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS  # In UTF-8.
MAX_NESTING = 100
BLOCK_SIZE = 1 << 18

Fields = dict[str, Any]
Row = tuple[int, Fields | BadRow]

TOO_LARGE = f"The row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it into smaller rows."
TOO_DEEP = f"The row is nested beyond the limit of {MAX_NESTING} levels. Flatten it."

_UNDECODED = re.compile("[\0\udc80-\udcff]")


class Block(NamedTuple):
    size: int  # In bytes, roughly.
    rows: Callable[[], Iterable[Row]]


class Input(Protocol):
    """A file, or something that stands for one, such as a folder of shards."""

    @property
    def name(self) -> str:
        """What messages and reports call it."""

    @property
    def identity(self) -> Any:
        """What decides its rows, beside the content of `paths`."""

    @property
    def paths(self) -> Sequence[Path]: ...

    @property
    def size(self) -> int | None:
        """The sum of its blocks' sizes, if that is known ahead."""

    def blocks(self) -> Iterator[Block]: ...


def wrong_encoding(encoding: str) -> str:
    return (
        f"This has NUL characters or is not {encoding} text. Save the file as UTF-8, or name its encoding with the "
        "`encoding` key, such as cp1252 or utf-16."
    )


def check_decoded(text: str, encoding: str) -> None:
    """Files are decoded with `surrogateescape`, so that a wrong byte is reported with its row."""
    if ("\0" in text or not text.isascii()) and _UNDECODED.search(text):
        raise BadRow(wrong_encoding(encoding))
    if len(text) > MAX_ROW_CHARACTERS:
        raise BadRow(TOO_LARGE)


def within_limits(fields: Fields) -> Fields:
    """For a row that another library has parsed."""
    level: list[Any] = [fields]
    size = 0
    for _ in range(MAX_NESTING):
        values = [child for each in level for child in (each.values() if isinstance(each, dict) else each)]
        size += sum(len(each) for each in values if isinstance(each, str))
        if size > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LARGE)
        # A list that begins with a number holds token ids, and is not searched.
        level = [each for each in values if isinstance(each, dict | list) and not _holds_numbers(each)]
        if not level:
            return fields
    raise BadRow(TOO_DEEP)


def _holds_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float)


def attempt(parse: Callable[..., Fields], *arguments: Any) -> Fields | BadRow:
    try:
        return parse(*arguments)
    except BadRow as fault:
        return fault
