"""Which row each sequence of a batch came from."""

from collections.abc import Mapping
from typing import NamedTuple

from padless.batching.metadata import METADATA, BatchMetadata
from padless.util.errors import PadlessError


class Origin(NamedTuple):
    """Where a sequence came from.

    Attributes:
        source: The `name` of its source, or "data" in a loader that has only one.
        file: The file's path or address, or "rows" for rows in memory.
        row: The row's number in that file, from 1. In a file of lines, that is the line.
    """

    source: str
    file: str
    row: int


def origins(microbatch: Mapping[str, object]) -> list[Origin]:
    """Return where each sequence of a microbatch came from, in the order of `sequence_losses`. Filler has none.

    Args:
        microbatch: A microbatch of `Steps`, or a batch or microbatch of one of padless's loaders under Composer.

    Example:
        >>> for origin, loss in zip(padless.origins(microbatch), model(microbatch).sequence_losses):
        ...     print(origin.file, origin.row, loss)
    """
    metadata = microbatch.get(METADATA) if isinstance(microbatch, Mapping) else None
    if not isinstance(metadata, BatchMetadata) or (metadata.lengths and metadata.origins is None):
        raise PadlessError("`origins` takes one microbatch from one of padless's loaders, with its `padless` key.")
    if metadata.origins is None:
        return []
    files_and_rows = metadata.origins[["file", "row"]][metadata.examples].tolist()
    return [
        Origin(*metadata.file_names[source, file], row)
        for source, (file, row) in zip(metadata.sources, files_and_rows, strict=True)
    ]
