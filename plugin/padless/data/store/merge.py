"""Joins chunks into a store, which gets its name only when it is whole."""

import contextlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, TypedDict

import numpy as np
import xxhash

from padless.data.examples.encoded import RECORD, Encoded
from padless.data.sources.rows import Input
from padless.data.store.chunks import Job
from padless.data.store.lengths import count_lengths, write_by_length
from padless.data.store.reader import (
    BY_LENGTH,
    COLUMN_ENDS,
    COLUMNS,
    FORKS,
    MANIFEST,
    MARGINS,
    MASK,
    NOTES,
    RECORDS,
    STORE_VERSION,
    TOKENS,
    WEIGHTS,
    Manifest,
)
from padless.util.checked import write_sums
from padless.util.disk import digest, digest_file, write_json
from padless.util.errors import PadlessError
from padless.util.json_value import JsonValue
from padless.util.memory_maps import map_array
from padless.util.permissions import Readers, restrict

APPENDED = (RECORDS, TOKENS, MASK, NOTES, FORKS, WEIGHTS, MARGINS, COLUMNS, COLUMN_ENDS)
_BYTES_BETWEEN_SAVES = 1 << 28
_LENGTHS_AT_ONCE = 1 << 20


class _Progress(TypedDict):
    """How far a merge has come. It is saved as JSON with these keys, so that a killed merge can go on."""

    chunks: int  # How many chunks have been appended.
    ledger: dict[str, int]  # Their counts of rows and tokens.
    bytes: dict[str, int]  # The size of each file after them.


def merge(job: Job, outside_digest: str | None, readers: Readers) -> None:
    """Join a job's chunks into its store. `outside_digest` stands for the tokens if the store lacks them."""
    draft = job.work_folder / "store"
    draft.mkdir(exist_ok=True)
    counts = _append_chunks(job, draft, _read_json(job, job.count_file))
    if not counts["trained"]:
        with (draft / NOTES).open("rb") as notes:
            raise nothing_to_train(job.inputs, notes.readline(), counts)
    lengths = map_array(draft / RECORDS, RECORD)["length"]
    histogram = count_lengths(lengths)
    with (draft / BY_LENGTH).open("wb") as output:
        write_by_length(lengths, histogram, output)
        _sync(output)
    files = (*APPENDED, BY_LENGTH)
    sizes = {name: (draft / name).stat().st_size for name in files}
    manifest = Manifest(
        version=STORE_VERSION,
        dtype=job.encoder.tokenizer.dtype,
        digest=digest_content(lengths, outside_digest, sizes, lambda name: digest_file(draft / name)),
        ledger=counts,
        histogram=histogram.tolist(),
        bytes=sizes,
        made_from=[source.name for source in job.inputs[:10]],
    )
    for name in files:
        write_sums(draft / name)
    write_json(draft / MANIFEST, {**manifest, "sum": digest(manifest)})
    restrict(draft, readers)
    draft.rename(job.folder)
    shutil.rmtree(job.work_folder, ignore_errors=True)


def _append_chunks(job: Job, draft: Path, chunk_count: int) -> Counter[str]:
    """Append the chunks to the files in `draft`, and return their counts of rows and tokens.

    Chunks are deleted once their copy is safe, so that the disk never holds the store twice.
    """
    progress_file = job.work_folder / "merged.json"
    progress = _Progress(chunks=0, ledger={}, bytes=dict.fromkeys(APPENDED, 0))
    if progress_file.exists():
        progress = _read_json(job, progress_file)
    counts = Counter(progress["ledger"])
    token_bytes = np.dtype(job.encoder.tokenizer.dtype).itemsize
    with contextlib.ExitStack() as stack:
        files: dict[str, BinaryIO] = {name: stack.enter_context((draft / name).open("ab")) for name in APPENDED}
        for name, file in files.items():
            saved_size = progress["bytes"].get(name, 0)
            if file.tell() < saved_size:  # Truncating would fill it up with zeros.
                raise job.abandon(draft / name)
            file.truncate(saved_size)
            file.seek(saved_size)
        for number in range(progress["chunks"], chunk_count):
            chunk = job.read(number)
            append_chunk(chunk, files, token_bytes)
            counts.update(chunk.row_log.counts)

            sizes = {name: file.tell() for name, file in files.items()}
            unsaved_bytes = sum(sizes.values()) - sum(progress["bytes"].values())
            if number == chunk_count - 1 or unsaved_bytes > _BYTES_BETWEEN_SAVES:
                for file in files.values():
                    _sync(file)
                newly_saved = range(progress["chunks"], number + 1)
                progress = _Progress(chunks=number + 1, ledger=counts, bytes=sizes)
                write_json(progress_file, progress)
                for saved_number in newly_saved:
                    job.chunk_file(saved_number).unlink(missing_ok=True)
    for name, size in progress["bytes"].items():
        if not (draft / name).exists() or (draft / name).stat().st_size != size:
            raise job.abandon(draft / name)
    return counts


def append_chunk(chunk: Encoded, files: Mapping[str, BinaryIO], token_bytes: int) -> None:
    """Write a chunk at the ends of a store's files."""
    if chunk.tokens is not None:
        chunk.move(files[TOKENS].tell() // token_bytes)
    arrays = {
        RECORDS: chunk.records,
        TOKENS: chunk.tokens,
        MASK: chunk.mask,
        FORKS: chunk.forks,
        WEIGHTS: chunk.weights,
        MARGINS: chunk.margins,
        COLUMN_ENDS: files[COLUMNS].tell() + np.cumsum([len(columns) for columns in chunk.columns], dtype="<i8"),
    }
    files[COLUMNS].writelines(chunk.columns)
    for name, array in arrays.items():
        if array is not None:
            files[name].write(array.data)
    notes = sorted(chunk.row_log.notes, key=lambda note: (note["file"], note["row"]))
    files[NOTES].writelines(f"{json.dumps(note)}\n".encode() for note in notes)


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _read_json(job: Job, path: Path) -> JsonValue:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise job.abandon(path) from error


def digest_content(
    lengths: np.ndarray, outside_digest: str | None, sizes: Mapping[str, int], digest_of: Callable[[str], str]
) -> str:
    """Return the digest of a store's sequences, by which a checkpoint knows its data."""
    names = [TOKENS, MASK]
    # Empty tables are left out, so that the same tokens have the digest that version 1 gave them.
    names += [name for name in (FORKS, WEIGHTS, MARGINS, COLUMNS) if sizes[name]]
    return digest([_digest_lengths(lengths), outside_digest, *map(digest_of, names)])


def _digest_lengths(lengths: np.ndarray) -> str:
    hasher = xxhash.xxh3_128()
    for start in range(0, len(lengths), _LENGTHS_AT_ONCE):
        hasher.update(lengths[start : start + _LENGTHS_AT_ONCE].tobytes())
    return hasher.hexdigest()


def nothing_to_train(inputs: Sequence[Input], first_note: bytes, counts: Counter[str]) -> PadlessError:
    """Return the error for a store with no trained token, which tells what became of the first row."""
    name = inputs[0].name
    if len(inputs) > 1:
        name += " and the files with it"
    if not first_note and counts["rows_of_other_side"]:
        return PadlessError(f"`holdout` leaves this loader none of the {counts['rows']:,} rows in {name}. Change it.")
    if not first_note:
        return PadlessError(f"There are no rows to train on in {name}. Check the path, and that the file is not empty.")
    note = json.loads(first_note)
    return PadlessError(
        f"None of the rows in {name} is left to train on, of {counts['rows']:,} in all. "
        f"Row {note['row']} was {note['fate']}: "
        f"{note['reason'].rstrip('.')}. Check the data, `max_seq_len` and `truncate_field`."
    )
