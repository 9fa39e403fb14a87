"""What the two encoders share: settings, bad rows, and the digests of all that decides their tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from padless.config.dataset import DatasetConfig
from padless.data.examples.encoded import Encoded, RowLog
from padless.data.examples.holdout import is_held_out
from padless.data.examples.preprocessing import Preprocessing
from padless.data.examples.tokenizer import Tokenizer
from padless.data.sources.rows import Block, Fields, Input, Row
from padless.util.errors import BadRow, PadlessError, UnknownSchema

T = TypeVar("T")

_NEIGHBOURS = 20  # These rows tell whether a fault is rare.


class Encoder(ABC):
    """Turns rows into sequences."""

    chat_template_text: Any = None
    # Raise this when a correction gives a row other tokens, so that stores with the wrong ones are not reused.
    rules_version = 1

    @property
    @abstractmethod
    def stored_name(self) -> str:
        """The encoder's name in the key of a store. It never changes, or users' stores would not be found."""

    def __init__(self, config: DatasetConfig, tokenizer: Tokenizer) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.preprocessing = Preprocessing(config.preprocessing_fn)

    @abstractmethod
    def encode(self, rows: Iterable[Row], file: int, name: str) -> Encoded:
        """The sequences of some rows of the input with this index and name."""

    def is_read_as_by_first_rules(self, fields: Fields) -> bool:
        """Whether version 1 of the rules made the same of this row."""
        return True

    def blocks(self, source: Input) -> Iterator[Block]:
        return source.blocks()

    def refuse(self, fault: BadRow, row: int, file: int, name: str, row_log: RowLog) -> None:
        if self.config.on_bad_row == "error":
            raise fault.at(name, row) from fault.__cause__
        row_log.note(file, row, "skipped", 0, str(fault))

    def selected(self, fields: Fields, row_log: RowLog) -> Fields | None:
        """The row after preprocessing, unless `holdout` or that leaves it out."""
        if self.config.holdout and is_held_out(fields, self.config.holdout) != self.config.takes_held_out:
            row_log.counts["rows_of_other_side"] += 1
            return None
        if (processed := self.preprocessing(fields)) is None:
            row_log.counts["filtered_rows"] += 1
        return processed

    def good_rows(
        self, rows: Iterable[Row], read: Callable[[Fields], T], file: int, name: str, row_log: RowLog
    ) -> Iterator[tuple[int, Fields, T]]:
        """Each row's number, its fields after preprocessing, and what `read` makes of them."""

        def attempt(fields: Fields | BadRow) -> tuple[Fields, T] | BadRow | None:
            try:
                if isinstance(fields, BadRow):
                    return fields
                selected = self.selected(fields, row_log)
                return None if selected is None else (selected, read(selected))
            except BadRow as fault:
                return fault

        rows = list(rows)
        for place, (row, fields) in enumerate(rows):
            row_log.counts["rows"] += 1
            if (result := attempt(fields)) is None:
                continue
            if not isinstance(result, BadRow):
                yield row, *result
            elif self.config.on_bad_row == "skip":
                self.refuse(result, row, file, name, row_log)
            else:
                are_bad = [isinstance(attempt(each), BadRow) for _, each in rows[place + 1 : place + 1 + _NEIGHBOURS]]
                others = place + len(are_bad)
                is_rare = 2 * sum(are_bad) <= others if others else not isinstance(result, UnknownSchema)
                raise result.at(name, row, is_rare=is_rare) from result.__cause__

    def too_long(self, name: str, row: int, length: int) -> PadlessError:
        return PadlessError(
            f"{name}, row {row}: It has {length} tokens, over `max_seq_len` of {self.config.max_seq_len}. "
            "Raise that, or set `overlong` to `truncate` or `drop`."
        )
