"""What the loader and the reports ask of data, however it is read."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from padless.config.loader import LoaderConfig
from padless.examples.encoded import Seq
from padless.examples.tokenizer import Tokenizer
from padless.plan.order import Window
from padless.plan.splitting import Load
from padless.sources.rows import Input
from padless.store.reader import Store

CHAT_RULES = "rules for chats"
_DIGESTS = ("data", "tokenizer", "templates and options", "shuffle of the installed numpy and Streaming")


class RankSequences(NamedTuple):
    """One rank's part of a step."""

    sequences: list[Seq]
    sources: list[int]
    peers: list[Load] | None = None  # What each rank has, if that is known without asking.
    step_targets: int | None = None  # Of all ranks, likewise.
    ledger: Counter[str] | None = None  # Of rows that were tokenised only now.


class Item(NamedTuple):
    """A sequence, and where it came from."""

    source: int
    input: Input
    row: int
    start: int
    offset: int  # In the input, if that is an array of tokens.
    sequence: Seq
    pack: int = 0


class Rows(NamedTuple):
    """A run of rows, both ends included."""

    source: int
    input: Input
    first: int
    last: int


class Feed(ABC):
    """Epochs and steps count from 0."""

    steps_per_epoch: int
    source_names: list[str]
    inputs: list[Sequence[Input]]  # For each source.
    # How often every epoch passes over each source, where that is a whole number and nothing is left over.
    whole_passes: list[int] | None = None

    def __init__(self, config: LoaderConfig, tokenizer: Tokenizer, global_batch_size: int) -> None:
        self.config, self.tokenizer, self.global_batch_size = config, tokenizer, global_batch_size

    def start(self) -> None:  # noqa: B027
        """Get ready to serve batches. All ranks call this together."""

    @abstractmethod
    def for_rank(self, epoch: int, step: int, rank: int, world_size: int) -> RankSequences: ...

    @abstractmethod
    def items(self, epoch: int, step: int) -> list[Item]:
        """A whole step."""

    @abstractmethod
    def find(self, wanted: Sequence[Rows], epoch: int) -> Iterator[tuple[int, Item]]:
        """The sequences of these rows in an epoch, each with its step."""

    @abstractmethod
    def scan(self) -> Iterator[list[Item]]:
        """Every sequence once, in the order of the files."""

    @abstractmethod
    def known_stores(self) -> list[Store] | None:
        """One for each source, if the lengths are known."""

    @abstractmethod
    def prepare(self) -> list[Store]:
        """The same, after a pass over the data if that is needed."""

    @abstractmethod
    def windows(self, epoch: int) -> Iterator[Window]:
        """An epoch's steps, with sequences numbered through the stores."""

    @abstractmethod
    def owners(self, sequences: np.ndarray, packs: np.ndarray, world_size: int) -> np.ndarray:
        """The rank of each sequence in one step of a window."""

    @abstractmethod
    def _own_fingerprint(self) -> dict[str, Any]: ...

    def fingerprint(self) -> dict[str, Any]:
        """All that decides the order, under the names that a refusal gives it. Checkpoints hold these keys."""
        dataset = self.config.dataset
        return {
            "tokenizer": self.tokenizer.vocabulary_digest,
            "global batch size": self.global_batch_size,
            "seed": self.config.seed if dataset.shuffle else None,
            "shuffle": dataset.shuffle,
            "packing": dataset.packing,
            "max_seq_len": dataset.max_seq_len,
            "drop_last": self.config.drop_last,
            "way of reading": "streamed" if dataset.is_streamed else "lazy" if dataset.lazy else "prepared",
            **self._own_fingerprint(),
        }


def describe_changes(saved: dict[str, Any], fingerprint: dict[str, Any]) -> str:
    """What differs between two fingerprints, if anything."""
    changes = "; ".join(
        f"the {name} changed" if name in _DIGESTS else f"{name} was {json.dumps(was)} and is now {json.dumps(now)}"
        for name, was in saved.items()
        if (now := fingerprint.get(name, was)) != was
    )
    if "the data changed" in changes and CHAT_RULES in fingerprint and CHAT_RULES not in saved:
        changes += (
            ". If your files are the same, the cause is a correction: the padless that wrote this misread some of "
            "these chats, such as their reasoning, stop tokens or flags, and that reading cannot be restored"
        )
    return changes
