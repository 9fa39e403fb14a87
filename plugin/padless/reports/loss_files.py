"""The Parquet files in which the monitor keeps each sequence's loss. docs/losses.md has their columns."""

import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from padless.data.sources.downloads import local_copy, names_in
from padless.util.errors import PadlessError
from padless.util.ranges import bounds_of

FOLDER = "padless-losses"
_VERSION = 1

ROW = np.dtype(
    [
        *(("step", "<i8"), ("source", "<i4"), ("file", "<i4"), ("row", "<i8")),
        *(("start", "<i8"), ("branch", "<i4"), ("trained", "<i4"), ("loss", "<f4")),
    ]
)


def name_of(first_step: int) -> str:
    return f"from-step-{first_step:09}.parquet"


def first_step_of(name: str) -> int | None:
    """Return the first step in a file of this name, or None if that is no file of losses."""
    match = re.fullmatch(r"from-step-(\d+)\.parquet", name)
    return int(match[1]) if match else None


def as_parquet(rows: np.ndarray, sources: Sequence[str], files: Sequence[Sequence[str]]) -> bytes:
    """Return the content of a file. `files` has the names of each source's files."""
    columns = {name: pa.array(np.ascontiguousarray(rows[name])) for name in ROW.names or ()}
    columns["source"] = pa.array(sources).take(columns["source"])
    numbers = bounds_of(list(map(len, files)))[rows["source"]] + rows["file"]
    columns["file"] = pa.array([name for names in files for name in names]).take(numbers)
    return as_bytes(pa.table(columns, metadata={"padless_losses_version": str(_VERSION)}))


def as_bytes(table: pa.Table) -> bytes:
    output = pa.BufferOutputStream()
    parquet.write_table(table, output, write_page_checksum=True)
    return output.getvalue().to_pybytes()


def read_losses(run_folder: str, cache: Path, steps: range) -> Iterator[pa.Table]:
    """Yield the losses of these steps, a file at a time and in their order."""
    folder = f"{run_folder.rstrip('/')}/{FOLDER}"
    files = sorted((first, name) for name in names_in(folder) if (first := first_step_of(name)))
    if not files:
        raise PadlessError(f"{folder} holds no losses. Train with `callbacks.padless_monitor.keep_losses: true`.")
    for first, name in files:
        if first >= steps.stop:
            break
        table = read_file(f"{folder}/{name}", cache, steps)
        if len(table):
            yield table


def read_file(name: str, cache: Path, steps: range = range(sys.maxsize)) -> pa.Table:
    try:
        wanted = [("step", ">=", steps.start), ("step", "<", steps.stop)]
        table = parquet.read_table(
            local_copy(name, cache), filters=wanted, partitioning=None, page_checksum_verification=True
        )
        version = int(table.schema.metadata[b"padless_losses_version"])
    except (OSError, pa.ArrowException, KeyError, TypeError) as error:
        raise PadlessError(f"{name} is damaged: {error}. Remove it to do without its steps.") from None
    if version > _VERSION:
        raise PadlessError(f"{name} was written by a later padless. Upgrade to read it.")
    return table
