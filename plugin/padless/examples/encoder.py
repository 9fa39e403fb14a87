"""What the two encoders share: settings, bad rows, and the digests of all that decides their tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from padless.config.dataset import DatasetConfig
from padless.examples.encoded import Account, Encoded
from padless.examples.preprocessing import Preprocessing
from padless.examples.tokenizer import Tokenizer
from padless.sources.rows import Block, Fields, Input, Row
from padless.util.errors import BadRow, PadlessError

T = TypeVar("T")


class Encoder(ABC):
    """Turns rows into sequences."""

    chat_template_text: Any = None

    def __init__(self, config: DatasetConfig, tokenizer: Tokenizer) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.preprocessing = Preprocessing(config.preprocessing_fn)

    @abstractmethod
    def encode(self, rows: Iterable[Row], file: int, name: str) -> Encoded:
        """The sequences of some rows of the input with this index and name."""

    def blocks(self, source: Input) -> Iterator[Block]:
        return source.blocks()

    def refuse(self, fault: BadRow, row: int, file: int, name: str, account: Account) -> None:
        if self.config.on_bad_row == "error":
            raise fault.at(name, row) from fault.__cause__
        account.note(file, row, "skipped", 0, str(fault))

    def good_rows(
        self, rows: Iterable[Row], read: Callable[[Fields], T], file: int, name: str, account: Account
    ) -> Iterator[tuple[int, Fields, T]]:
        """Each row's number, its fields after preprocessing, and what `read` makes of them."""
        for row, fields in rows:
            account.ledger["rows"] += 1
            try:
                if isinstance(fields, BadRow):
                    raise fields
                fields = self.preprocessing(fields)
                result = read(fields)
            except BadRow as fault:
                self.refuse(fault, row, file, name, account)
            else:
                yield row, fields, result

    def too_long(self, name: str, row: int, length: int) -> PadlessError:
        return PadlessError(
            f"{name}, row {row}: It has {length} tokens, over `max_seq_len` of {self.config.max_seq_len}. "
            "Raise that, or set `overlong` to `truncate` or `drop`."
        )
