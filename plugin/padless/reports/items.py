"""Examples together with where they came from, for any dataset."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from padless.data.concat import ConcatDataset
from padless.data.examples.encoded import Example
from padless.data.sources.rows import Input
from padless.order.order import Picks


class Item(NamedTuple):
    """An example, and where it came from."""

    source: int
    input: Input
    row: int
    start: int  # The tokens of its row before it.
    offset: int  # Where it begins in the input, if that is an array of tokens.
    example: Example
    place: int  # In the epoch.

    @property
    def row_key(self) -> tuple[int, str, int]:
        return self.source, self.input.name, self.row


def read_items(dataset: ConcatDataset, picks: Picks) -> list[Item]:
    """Read what an order has picked."""
    sources, reading = dataset.read(picks.indices)
    origins = reading.records[["file", "row", "start", "offset"]].tolist()
    places = np.repeat(picks.places, reading.per_index).tolist()
    return [
        Item(source, dataset.inputs[source][file], row, start, offset, example, place)
        for source, (file, row, start, offset), example, place in zip(
            sources, origins, reading.examples, places, strict=True
        )
    ]


def scan_rows(dataset: ConcatDataset) -> Iterator[list[Item]]:
    """Yield the examples of every row that has any, in the order of the files."""
    chunks = (read_items(dataset, Picks(indices, indices)) for indices in dataset.scan())
    for _, items in itertools.groupby(itertools.chain.from_iterable(chunks), lambda item: item.row_key):
        yield list(items)
