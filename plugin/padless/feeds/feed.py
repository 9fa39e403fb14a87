"""What the loader and the reports ask of data, however it is read."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from padless.batching.metadata import StepCounts
from padless.batching.splitting import Load
from padless.batching.timeline import Position, Timeline
from padless.batching.windows import Window
from padless.config.loader import LoaderConfig
from padless.data.examples.encoded import Example
from padless.data.examples.tokenizer import Tokenizer
from padless.data.sources.rows import Input
from padless.data.store.catalogue import Catalogue
from padless.data.store.reader import Store
from padless.feeds.changes import change, setting_changes
from padless.feeds.course import BATCH_SIZE, HISTORY, Course
from padless.util.disk import digest
from padless.util.errors import counted, warn_once

REFERENCE = "reference"  # Beside a saved fingerprint: the weights that a preference loss is measured against.


class RankSequences(NamedTuple):
    """One rank's part of a step."""

    sequences: list[Example]
    sources: list[int]
    peers: list[Load] | None = None  # What each rank has, if that is known without asking.
    step: StepCounts | None = None  # Of all ranks, likewise.
    counts: Counter[str] | None = None  # Of rows that were tokenised only now, or of a skipped step.
    origins: np.ndarray | None = None  # For each sequence, a record with its `file` in the source, `row` and `start`.


class Item(NamedTuple):
    """A sequence, and where it came from."""

    source: int
    input: Input
    row: int
    start: int
    offset: int  # In the input, if that is an array of tokens.
    sequence: Example
    pack: int = 0


class Rows(NamedTuple):
    """A run of rows, both ends included."""

    source: int
    input: Input
    first: int
    last: int


class Changes(NamedTuple):
    """Since a saved run, each as "setting: was, is"."""

    continuable: list[str]
    others: list[str]


class Feed(ABC):
    """Epochs and steps count from 0. `global_batch_size` is the present one: `timeline` has that of each step."""

    course: Course
    can_ask_peers = True  # Ranks that are simulated in one process cannot.

    def __init__(self, config: LoaderConfig, tokenizer: Tokenizer, global_batch_size: int) -> None:
        self.config, self.tokenizer, self.global_batch_size = config, tokenizer, global_batch_size

    @property
    @abstractmethod
    def source_names(self) -> list[str]: ...

    @property
    @abstractmethod
    def inputs(self) -> list[Sequence[Input]]:
        """For each source."""

    @property
    def timeline(self) -> Timeline:
        return self.course.timeline

    @property
    def whole_passes(self) -> list[int] | None:
        """How often every epoch passes over each source, where that is a whole number and nothing is left over."""
        timeline = self.timeline
        takes_all = timeline.steps_in(0) * self.global_batch_size >= timeline.epoch_size(0)
        return self._whole_passes() if takes_all and len(timeline.stages) == 1 and not timeline.skipped else None

    @abstractmethod
    def _whole_passes(self) -> list[int] | None: ...

    def start(self) -> None:  # noqa: B027
        """Get ready to serve batches. All ranks call this together."""

    def for_rank(self, epoch: int, step: int, rank: int, world_size: int) -> RankSequences:
        if (epoch, step) not in self.timeline.skipped:
            return self._for_rank(epoch, step, rank, world_size)
        counts = Counter[str]() if rank else self.left_out(Position(epoch, step))
        if not rank:
            number = self.timeline.steps_before(Position(epoch, step)) + 1
            lost = f"{counted(counts['skipped_sequences'], 'sequence')} of {counts['skipped_tokens']:,} tokens"
            warn_once(f"Step {number} is skipped, which leaves out {lost}.")
        return RankSequences([], [], [Load([], [])] * world_size, StepCounts(), counts)

    def left_out(self, skipped: Position) -> Counter[str]:
        lengths = self._lengths_of_step(skipped)
        return Counter(skipped_sequences=len(lengths), skipped_tokens=sum(lengths))

    @abstractmethod
    def _for_rank(self, epoch: int, step: int, rank: int, world_size: int) -> RankSequences: ...

    @abstractmethod
    def _lengths_of_step(self, position: Position) -> list[int]:
        """Skipped or not."""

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
        """One for each present source, if the lengths are known."""

    @abstractmethod
    def prepare(self) -> list[Store]:
        """The same, after a pass over the data if that is needed."""

    def catalogue(self) -> Catalogue:
        """What numbers the sequences of a window."""
        return Catalogue(self.prepare())

    @abstractmethod
    def windows(self, epoch: int) -> Iterator[Window]:
        """An epoch's steps."""

    @abstractmethod
    def owners(self, sequences: np.ndarray, packs: np.ndarray, world_size: int, position: Position) -> np.ndarray:
        """The rank of each sequence in one step of a window."""

    @abstractmethod
    def _own_fingerprint(self) -> dict[str, Any]: ...

    @cached_property
    def _fingerprint(self) -> dict[str, Any]:
        """All that decides the order. Checkpoints hold these keys."""
        dataset = self.config.dataset
        return {
            "tokenizer": self.tokenizer.vocabulary_digest,
            BATCH_SIZE: self.global_batch_size,
            "seed": self.config.seed if dataset.shuffle else None,
            "shuffle": dataset.shuffle,
            "packing": dataset.packing,
            "max_seq_len": dataset.max_seq_len,
            "drop_last": self.config.drop_last,
            "way of reading": "streamed" if dataset.is_streamed else "lazy" if dataset.lazy else "prepared",
            **self._own_fingerprint(),
        }

    def fingerprint(self, position: Position) -> dict[str, Any]:
        """With the run's history up to this step."""
        history = self.course.history(position)
        history = history.model_copy(update={"origin": history.origin or _origin(self._fingerprint)})
        return {**self._fingerprint, HISTORY: history.model_dump(mode="json", exclude_defaults=True)}

    def changes_since(self, saved: Mapping[str, Any], batch_size_key: str = "global_train_batch_size") -> Changes:
        changes = self._own_changes(saved)
        if saved[BATCH_SIZE] != self.global_batch_size:
            sizes = (each * self.config.dataset.replication for each in (saved[BATCH_SIZE], self.global_batch_size))
            is_continuable = self._fingerprint.get("batching_method", "random") == "random"
            (changes.continuable if is_continuable else changes.others).insert(0, change(batch_size_key, *sizes))
        return changes

    @abstractmethod
    def _own_changes(self, saved: Mapping[str, Any]) -> Changes:
        """Other than of the batch size."""

    def _setting_changes(self, saved: Mapping[str, Any], *but: str) -> list[str]:
        others = {key: value for key, value in saved.items() if key not in (BATCH_SIZE, *but)}
        return list(setting_changes(others, self._fingerprint))

    def resume(self, saved: Mapping[str, Any], position: Position) -> None:
        """Go on from a saved fingerprint, whose changes the caller has accepted."""
        history = self.course.read_history(saved)
        self.course.resume(history.model_copy(update={"origin": history.origin or _origin(saved)}), position)


def _origin(fingerprint: Mapping[str, Any]) -> str:
    """As version 1 named an order file, so that a run keeps to one."""
    own = {key: value for key, value in fingerprint.items() if key != REFERENCE}
    return digest({"order_version": 1, "fingerprint": own})[:8]
