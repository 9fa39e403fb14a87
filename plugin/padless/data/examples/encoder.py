"""What all encoders share: settings, bad rows, and the digests of all that decides their tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from padless.config.dataset import DatasetConfig
from padless.data.examples.encoded import Encoded, RowLog
from padless.data.examples.holdout import content_of, fields_hashed, is_held_out
from padless.data.examples.preprocessing import Preprocessing
from padless.data.examples.tokenizer import Tokenizer
from padless.data.sources.rows import Block, Fields, Input, Row
from padless.util.corrections import note_correction, recording_corrections
from padless.util.errors import BadRow, PadlessError, UnknownSchema
from padless.util.templates import field_of

T = TypeVar("T")
# Raise this when a correction gives a row other tokens, and call `note_correction` for such rows, and for no others.
RULES_VERSION = 3

_NEIGHBOURS = 20  # This many rows after a bad one tell whether its fault is rare.


class Encoder(ABC):
    """Turns the rows of a file into examples, each a group of one or more sequences."""

    chat_template_text: str | dict[str, str] | None = None
    rules_version = RULES_VERSION

    @property
    @abstractmethod
    def stored_name(self) -> str:
        """The encoder's name in the key of a store. It never changes, or users' stores would not be found."""

    def __init__(self, config: DatasetConfig, tokenizer: Tokenizer) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.preprocessing = Preprocessing(config.preprocessing_fn)
        self._fields_hashed = fields_hashed(config) if config.holdout else []

    @abstractmethod
    def encode(self, rows: Iterable[Row], file: int, name: str) -> Encoded:
        """Makes the examples of some rows, which are from the input with the index `file` and this name."""

    def encode_and_trace(self, rows: Iterable[Row], file: int, name: str) -> Encoded:
        """Encodes rows, and counts what else their tokens depend on: corrections, and the files that were opened."""
        with recording_corrections() as causes:
            encoded = self.encode(rows, file, name)
        encoded.row_log.counts.update(
            [*(f"corrected:{cause}" for cause in causes), *self.preprocessing.new_files_read()]
        )
        return encoded

    @abstractmethod
    def is_read_as_before(self, fields: Fields, rules_version: int) -> bool:
        """Reads a row without tokenising it, and tells whether earlier rules made the same of it.

        The answer holds only if no correction was noted meanwhile.
        """

    def blocks(self, source: Input) -> Iterator[Block]:
        """Splits an input into blocks of rows that `encode` can take."""
        return source.blocks()

    def refuse(self, fault: BadRow, row: int, file: int, name: str, row_log: RowLog) -> None:
        """Raises the fault of a bad row, or notes that the row is skipped, as `on_bad_row` says."""
        if self.config.on_bad_row == "error":
            raise fault.at(name, row) from fault.__cause__
        row_log.note(file, row, "skipped", 0, str(fault))

    def selected(self, fields: Fields, row_log: RowLog) -> Fields | None:
        """Returns the row after preprocessing, or None if `holdout` or `preprocessing_fn` leaves it out."""
        share, named = self.config.holdout, self.config.holdout_by
        is_aside = None
        if share:  # The whole row is hashed first, since preprocessing may change it in place.
            hashed = {name: field_of(fields, name) for name in named} if isinstance(named, list) else fields
            is_aside = is_held_out(hashed, share)
        if share and named and is_aside != self.config.takes_held_out:
            row_log.counts["rows_of_other_side"] += 1
            return None
        if (processed := self.preprocessing(fields)) is None:
            row_log.counts["filtered_rows"] += 1
            return None
        if share and not named:
            was_aside, is_aside = is_aside, is_held_out(content_of(processed, self._fields_hashed), share)
            if is_aside != was_aside:
                note_correction("`holdout` hashes only the fields that are read")
            if is_aside != self.config.takes_held_out:
                row_log.counts["rows_of_other_side"] += 1
                return None
        return processed

    def good_rows(
        self, rows: Iterable[Row], read: Callable[[Fields], T], file: int, name: str, row_log: RowLog
    ) -> Iterator[tuple[int, Fields, T]]:
        """Yields each good row's number, its fields after preprocessing, and what `read` makes of them."""

        def attempt(fields: Fields | BadRow) -> tuple[Fields, T] | BadRow | None:
            if isinstance(fields, BadRow):
                return fields
            try:
                selected = self.selected(fields, row_log)
                return None if selected is None else (selected, read(selected))
            except BadRow as fault:
                return fault

        rows = list(rows)
        for index, (row, fields) in enumerate(rows):
            row_log.counts["rows"] += 1
            result = attempt(fields)
            if result is None:
                continue
            if not isinstance(result, BadRow):
                yield row, *result
            elif self.config.on_bad_row == "skip":
                self.refuse(result, row, file, name, row_log)
            else:
                following = rows[index + 1 : index + 1 + _NEIGHBOURS]
                bad_count = sum(isinstance(attempt(neighbour), BadRow) for _, neighbour in following)
                is_rare = _is_rare(result, bad_count, index + len(following))
                raise result.at(name, row, is_rare=is_rare) from result.__cause__

    def too_long(self, name: str, row: int, length: int) -> PadlessError:
        """Returns the error for a row that is over `max_seq_len` under `overlong: error`."""
        return PadlessError(
            f"{name}, row {row}: It has {length} tokens, over `max_seq_len` of {self.config.max_seq_len}. "
            "Raise that, or set `overlong` to `truncate` or `drop`."
        )


def _is_rare(fault: BadRow, bad_neighbours: int, neighbours: int) -> bool:
    """Whether most rows seem free of a fault, so that skipping those that have it is worth suggesting."""
    if neighbours == 0:
        return not isinstance(fault, UnknownSchema)
    return 2 * bad_neighbours <= neighbours
