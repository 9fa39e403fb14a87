"""Data that is tokenised as it is read: `lazy: true` files, and streams. A step is a number of rows."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from operator import itemgetter
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from padless.batching.timeline import Position, Stage
from padless.batching.windows import Plan, Window
from padless.config.loader import LoaderConfig
from padless.data.examples.encoded import RECORD, RowLog
from padless.data.examples.kinds import encoder_for
from padless.data.examples.tokenizer import Tokenizer
from padless.data.sources.mds import is_same_content
from padless.data.sources.rows import Input, Row
from padless.data.store.prepare import Preparation
from padless.data.store.reader import Store
from padless.feeds.changes import change
from padless.feeds.course import Course
from padless.feeds.feed import Changes, Feed, Item, RankSequences, Rows
from padless.feeds.unread_keys import notice_unread_keys
from padless.order.shuffle import shuffled
from padless.util.disk import digest, remembered
from padless.util.errors import PadlessError, counted, warn_once
from padless.util.ranges import bounds_of, expand

_WINDOW_PLACES = 1 << 14
_SHARDS = "content of the shards"
_ROWS_TO_TRY = 1000


class RowReader(Protocol):
    """Rows, numbered from 0 through all the inputs."""

    digest: str

    @property
    def inputs(self) -> Sequence[Input]: ...

    def __len__(self) -> int: ...

    def content_of(self, source: int) -> dict[str, str]:
        """What `digest` does not cover."""

    def numbers_of(self, file: int, first_row: int, last_row: int) -> range: ...

    def places(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The input and the row of each."""

    def use_cache(self, folder: Path, limit: int | str | None, role: str) -> None: ...

    def fetch(self, numbers: np.ndarray) -> list[tuple[int, Row]]: ...

    def expect(self, upcoming: Callable[[], np.ndarray]) -> None:
        """Get ready for rows that will soon be fetched."""


class Order(Protocol):
    """What stands at each place of an epoch."""

    lanes: int  # Places this far apart hold neighbours in the data, so they go to the same node.

    @property
    def whole_passes(self) -> list[int] | None: ...

    def __len__(self) -> int: ...

    def at(self, places: np.ndarray, epoch: int) -> np.ndarray: ...

    def fingerprint(self) -> dict[str, Any]: ...


class ComputedOrder:
    lanes = 1

    def __init__(self, size: int, shuffle_seed: int | None) -> None:
        self._size, self._seed, self.whole_passes = size, shuffle_seed, [1]

    def __len__(self) -> int:
        return self._size

    def at(self, places: np.ndarray, epoch: int) -> np.ndarray:
        return places if self._seed is None else shuffled(places, self._size, self._seed, epoch)

    def fingerprint(self) -> dict[str, Any]:
        return {}


class LazyFeed(Feed):
    def __init__(self, config: LoaderConfig, tokenizer: Tokenizer, global_batch_size: int, reader: RowReader) -> None:
        super().__init__(config, tokenizer, global_batch_size)
        self._reader, self._encoder = reader, encoder_for(config.dataset, tokenizer)
        notice_unread_keys([(config.dataset, reader.inputs)])
        self._files = [(source, each) for source, inputs in enumerate(self.inputs) for each in inputs]

    @property
    def source_names(self) -> list[str]:
        return list(self.config.dataset.streams or ["data"])

    @property
    def inputs(self) -> list[Sequence[Input]]:
        return [[each] for each in self._reader.inputs] if self.config.dataset.is_streamed else [self._reader.inputs]

    def follow(self, order: Order) -> None:
        self._order, self.course = order, Course(self.config, self.global_batch_size, len(order))

    def _whole_passes(self) -> list[int] | None:
        return self._order.whole_passes

    def start(self) -> None:
        """Also shows a wrong field, or data with nothing to train on, before the model loads."""
        dataset = self.config.dataset
        self._reader.use_cache(
            dataset.cache, dataset.cache_limit, "evaluation" if self.config.keys.evaluation else "training"
        )
        row_log = RowLog()
        places = np.arange(min(_ROWS_TO_TRY, len(self._order)))
        first = next(filter(None, (self._read(places[at : at + 1], 0, row_log) for at in range(len(places)))), [])
        tokens, size = sum(len(item.sequence.tokens) for item in first), self.global_batch_size
        if dataset.is_streamed and not dataset.packing and len(first) > 1 and tokens > dataset.max_seq_len:
            warn_once(
                f"A row of {first[0].input.name} has {tokens:,} tokens, which are all trained. A step of such rows has "
                f"{size * tokens:,}, where Foundry cuts each to `max_seq_len` and has {size * dataset.max_seq_len:,}. "
                "Set `packing: true` for steps of that size."
            )
        left_out = row_log.counts["rows_of_other_side"] + row_log.counts["filtered_rows"]
        if not first and (row_log.notes or not left_out or len(places) == len(self._order)):
            cause = f" One was {row_log.notes[0]['fate']}: {row_log.notes[0]['reason']}." if row_log.notes else ""
            tried = f"{counted(len(places), 'row')} of {self._files[0][1].name}"
            raise PadlessError(f"There is nothing to train on in the first {tried}.{cause}")

    def _places_by_rank(self, position: Position, world_size: int) -> list[np.ndarray]:
        places = self.timeline.places(position)
        return np.array_split(places[np.argsort(places % self._order.lanes, kind="stable")], world_size)

    def _own_places(self, position: Position, rank: int, world_size: int) -> np.ndarray:
        return np.sort(self._places_by_rank(position, world_size)[rank])

    def _row_numbers(self, places: np.ndarray, epoch: int) -> np.ndarray:
        return self._order.at(places, epoch)

    def _upcoming(self, epoch: int, step: int, rank: int, world_size: int) -> np.ndarray:
        batch_size = max(1, self.global_batch_size // world_size)
        ahead = (self.config.dataset.predownload or 8 * batch_size) // batch_size
        steps = (
            Position(epoch, each) for each in range(step + 1, min(step + 1 + ahead, self.timeline.steps_in(epoch)))
        )
        places = np.concatenate([np.empty(0, np.int64), *(self._own_places(each, rank, world_size) for each in steps)])
        return self._row_numbers(places, epoch)

    def _encode(self, numbers: np.ndarray, row_log: RowLog) -> list[list[Item]]:
        """The sequences of each row."""
        rows = self._reader.fetch(numbers)
        found: dict[tuple[int, int], list[Item]] = {(file, row[0]): [] for file, row in rows}
        distinct = sorted({(file, row[0]): (file, row) for file, row in rows}.values(), key=itemgetter(0))
        for file, own in itertools.groupby(distinct, itemgetter(0)):
            source, where = self._files[file]
            encoded = self._encoder.encode([row for _, row in own], file, where.name)
            row_log.add(encoded.row_log)
            for (row, start), sequence in zip(
                encoded.records[["row", "start"]].tolist(), encoded.sequences(), strict=True
            ):
                found[file, row].append(Item(source, where, row, start, 0, sequence))
        return [found[file, row[0]] for file, row in rows]

    def _read(self, places: np.ndarray, epoch: int, row_log: RowLog) -> list[Item]:
        rows = self._encode(self._row_numbers(places, epoch), row_log)
        return [item._replace(pack=place) for place, row in zip(places.tolist(), rows, strict=True) for item in row]

    def _for_rank(self, epoch: int, step: int, rank: int, world_size: int) -> RankSequences:
        row_log = RowLog()
        items = self._read(self._own_places(Position(epoch, step), rank, world_size), epoch, row_log)
        self._reader.expect(partial(self._upcoming, epoch, step, rank, world_size))
        counts: Counter[str] | None = None if self.config.dataset.packing else row_log.counts
        origins = np.zeros(len(items), RECORD)
        for name, values in (
            ("file", [self._file_numbers[item.source, item.input.name] for item in items]),
            ("row", [item.row for item in items]),
            ("start", [item.start for item in items]),
        ):
            origins[name] = values
        sequences, sources = [item.sequence for item in items], [item.source for item in items]
        return RankSequences(sequences, sources, counts=counts, origins=origins)

    @cached_property
    def _file_numbers(self) -> dict[tuple[int, str], int]:
        return {(source, each.name): file for source, own in enumerate(self.inputs) for file, each in enumerate(own)}

    def _lengths_of_step(self, position: Position) -> list[int]:
        """A row that cannot be read may be why the step is skipped."""
        lengths = []
        for place in self.timeline.places(position):
            with contextlib.suppress(PadlessError):
                lengths += [len(item.sequence.tokens) for item in self._read(place[None], position.epoch, RowLog())]
        return lengths

    def items(self, epoch: int, step: int) -> list[Item]:
        return self._read(self.timeline.stretch(Position(epoch, step), 1).places, epoch, RowLog())

    def find(self, wanted: Sequence[Rows], epoch: int) -> Iterator[tuple[int, Item]]:
        runs = [self._reader.numbers_of(self._files.index((s, file)), first, last) for s, file, first, last in wanted]
        numbers = np.fromiter(itertools.chain(*runs), np.int64)
        if not len(numbers):
            return
        for _, step, edges, places in self.timeline.stretches(Position(epoch, 0), _WINDOW_PLACES):
            for item in self._read(places[np.isin(self._order.at(places, epoch), numbers)], epoch, RowLog()):
                yield step + int(np.searchsorted(edges, item.pack, side="right")) - 1, item

    def scan(self) -> Iterator[list[Item]]:
        for first in range(0, len(self._reader), 1024):
            rows = self._encode(np.arange(first, min(first + 1024, len(self._reader))), RowLog())
            yield list(itertools.chain(*rows))

    @cached_property
    def _preparations(self) -> list[Preparation]:
        found = [Preparation(inputs, self._encoder, keeps_tokens=False) for inputs in self.inputs]
        for source, each in enumerate(found):
            if each.is_done() and not self._has_measured(each, source):
                content = self._reader.content_of(source)
                found[source] = Preparation(self.inputs[source], self._encoder, keeps_tokens=False, variant=content)
        return found

    def _has_measured(self, preparation: Preparation, source: int) -> bool:
        """A store of lengths is named by the index of its shards, so the first content that it meets is noted."""
        content = self._reader.content_of(source)
        return not content or is_same_content(
            remembered(preparation.folder.with_suffix(".of"), lambda: content), content
        )

    def known_stores(self) -> list[Store] | None:
        return self.prepare() if all(each.is_done() for each in self._preparations) else None

    def prepare(self) -> list[Store]:
        return self._stores

    @cached_property
    def _stores(self) -> list[Store]:
        stores = [each.open() for each in self._preparations]
        for source, each in enumerate(self._preparations):
            self._has_measured(each, source)
        return stores

    def windows(self, epoch: int) -> Iterator[Window]:
        def members(_: Stage, places: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
            return self._sequence_numbers(self._order.at(places, epoch))[::-1]

        return Plan(self.timeline, members).windows(epoch)

    @cached_property
    def _row_keys(self) -> np.ndarray:
        """For each sequence of the stores, one number that sorts as its input and row do."""
        firsts = bounds_of([len(inputs) for inputs in self.inputs])
        records = [store.records for store in self.prepare()]
        return np.concatenate(
            [
                ((own["file"].astype(np.int64) + first) << 40) + own["row"]
                for first, own in zip(firsts, records, strict=False)
            ]
        )

    def _sequence_numbers(self, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sequences that these units of the order hold, each with the index of its unit."""
        files, rows = self._reader.places(units)
        first, end = (np.searchsorted(self._row_keys, (files << 40) + rows, side) for side in ("left", "right"))
        nth, offset = expand(end - first)
        return nth, first[nth] + offset

    def owners(self, sequences: np.ndarray, packs: np.ndarray, world_size: int, position: Position) -> np.ndarray:
        by_rank = self._places_by_rank(position, world_size)
        ranks = expand(np.array(list(map(len, by_rank))))[0]
        return ranks[np.argsort(np.concatenate(by_rank))][packs - self.timeline.first_place(position)]

    def _own_changes(self, saved: Mapping[str, Any]) -> Changes:
        changes = self._setting_changes(saved, _SHARDS)
        contents = zip(self.inputs, saved.get(_SHARDS, ()), self._fingerprint.get(_SHARDS, ()), strict=False)
        for inputs, was, now in () if changes else contents:
            if not is_same_content(was, now):
                checksums = (f"of checksum {digest(each)[:8]}" for each in (was, now))
                changes.append(change(f"data of {inputs[0].name}", *checksums))
        return Changes([], changes)

    def _own_fingerprint(self) -> dict[str, Any]:
        options = self.config.dataset.token_options()
        for harmless in ("chat_template", "on_bad_row"):  # The first may be a path, and its text is counted.
            options.pop(harmless, None)
        rules = [options, self._encoder.chat_template_text, self._encoder.preprocessing.own_digest()]
        shards = [self._reader.content_of(source) for source in range(len(self.inputs))]
        own = {"data": self._reader.digest, "templates and options": digest(rules), **self._order.fingerprint()}
        return {**own, _SHARDS: shards} if any(shards) else own
