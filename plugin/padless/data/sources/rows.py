"""What every reader gives: numbered rows, in blocks that another process can parse."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from padless.util.errors import BadRow
from padless.util.json_value import JsonValue

MAX_ROW_CHARACTERS = 1 << 26
MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS  # In UTF-8.
MAX_NESTING = 100
BLOCK_SIZE = 1 << 18  # A reader puts about this many characters in a block.

Fields = dict[str, JsonValue]
Row = tuple[int, Fields | BadRow]  # The row's number in its file, from 1, and its fields or its fault.

TOO_LARGE = f"The row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it into smaller rows."
TOO_DEEP = f"The row is nested beyond the limit of {MAX_NESTING} levels. Flatten it."

_UNDECODED = re.compile("[\0\udc80-\udcff]")


class Block(NamedTuple):
    """Consecutive rows of one input, which are parsed only when `rows` is called.

    Another process may call it, so it must be picklable, and every process must cut an input into the same blocks.
    """

    size: int  # In bytes, roughly.
    rows: Callable[[], Iterable[Row]]


class Input(Protocol):
    """A file, or something that stands for one, such as a folder of shards."""

    @property
    def name(self) -> str:
        """The name that messages and reports use for the input."""

    @property
    def identity(self) -> object:
        """A JSON value that, with the content of `paths`, decides the rows. Stores' keys hash it."""

    @property
    def paths(self) -> Sequence[Path]:
        """The local files whose content is hashed to tell whether the input has changed."""

    @property
    def size(self) -> int | None:
        """The sum of the sizes of the input's blocks, or None if that is not known ahead."""

    def blocks(self) -> Iterator[Block]:
        """Read the input from its beginning."""


def wrong_encoding(encoding: str) -> str:
    """Return the message for text that cannot be decoded."""
    return (
        f"This has NUL characters or is not {encoding} text. Save the file as UTF-8, or name its encoding with the "
        "`encoding` key, such as cp1252 or utf-16."
    )


def check_decoded(text: str, encoding: str) -> None:
    """Raise `BadRow` if a row's text is too long, or had bytes that could not be decoded.

    Files are decoded with `surrogateescape`, so that a wrong byte is reported with its row.
    """
    is_worth_searching = "\0" in text or not text.isascii()
    if is_worth_searching and _UNDECODED.search(text):
        raise BadRow(wrong_encoding(encoding))
    if len(text) > MAX_ROW_CHARACTERS:
        raise BadRow(TOO_LARGE)


def within_limits(fields: Fields) -> Fields:
    """Return a row that another library has parsed, or raise `BadRow` if it is too large or too deeply nested."""
    check_limits(fields, skips_token_ids=True)
    return fields


def check_limits(value: Fields | list[JsonValue], *, skips_token_ids: bool) -> None:
    """Raise `BadRow` if a value holds too much text, or is too deeply nested.

    With `skips_token_ids`, a list that begins with a number is taken for token ids, and is not searched.
    """
    level = [value]
    characters = 0
    for _ in range(MAX_NESTING):
        next_level: list[Fields | list[JsonValue]] = []
        for container in level:
            children = container.values() if isinstance(container, dict) else container
            for child in children:
                if isinstance(child, str):
                    characters += len(child)
                elif isinstance(child, dict):
                    next_level.append(child)
                elif isinstance(child, list):
                    is_skipped = skips_token_ids and _begins_with_number(child)
                    if not is_skipped:
                        next_level.append(child)
        if characters > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LARGE)
        if not next_level:
            return
        level = next_level
    raise BadRow(TOO_DEEP)


def _begins_with_number(items: list[JsonValue]) -> bool:
    return bool(items) and isinstance(items[0], int | float)


def attempt(parse: Callable[..., Fields], *arguments: object) -> Fields | BadRow:
    """Call `parse`, and return the fields that it returns or the `BadRow` that it raises."""
    try:
        return parse(*arguments)
    except BadRow as fault:
        return fault


def parsed_block(size: int, row: Row) -> Block:
    """Return a block of one row that needs no more parsing."""
    return Block(size, partial(list, [row]))
