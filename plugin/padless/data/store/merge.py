"""Joining chunks into a store, which gets its name only when it is whole."""

import contextlib
import json
import os
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from padless.data.examples.encoded import RECORD
from padless.data.store.chunks import Job
from padless.data.store.lengths import count_lengths, write_by_length
from padless.data.store.reader import BY_LENGTH, FORKS, MANIFEST, MASK, NOTES, RECORDS, STORE_VERSION, TOKENS, WEIGHTS
from padless.util.checked import write_sums
from padless.util.disk import digest, digest_file, map_array, write_json
from padless.util.errors import PadlessError

_APPENDED = (RECORDS, TOKENS, MASK, NOTES, FORKS, WEIGHTS)
_BYTES_BETWEEN_SAVES = 1 << 28


def merge(job: Job, outside_digest: str | None) -> None:
    """`outside_digest` stands for the tokens where the store does not hold them."""
    draft = job.workshop / "store"
    draft.mkdir(exist_ok=True)
    ledger = _append_chunks(job, draft, _read_json(job, job.count_file))
    if not ledger["trained"]:
        raise _nothing_to_train(job, draft, ledger)
    lengths = map_array(draft / RECORDS, RECORD)["length"]
    histogram = count_lengths(lengths)
    with (draft / BY_LENGTH).open("wb") as output:
        write_by_length(lengths, histogram, output)
        output.flush()
        os.fsync(output.fileno())
    # Empty tables are left out, so that the same tokens have the digest that version 1 gave them.
    content = [TOKENS, MASK, *(name for name in (FORKS, WEIGHTS) if (draft / name).stat().st_size)]
    manifest = {
        "version": STORE_VERSION,
        "dtype": job.encoder.tokenizer.dtype,
        "digest": digest([_digest_lengths(lengths), outside_digest, *(digest_file(draft / n) for n in content)]),
        "ledger": ledger,
        "histogram": histogram.tolist(),
        "bytes": {name: (draft / name).stat().st_size for name in (*_APPENDED, BY_LENGTH)},
        "made_from": [source.name for source in job.inputs[:10]],
    }
    for name in (*_APPENDED, BY_LENGTH):
        write_sums(draft / name)
    write_json(draft / MANIFEST, {**manifest, "sum": digest(manifest)})
    draft.rename(job.folder)
    shutil.rmtree(job.workshop, ignore_errors=True)


def _append_chunks(job: Job, draft: Path, count: int) -> Counter[str]:
    """Chunks are deleted once their copy is safe, so that the disk never holds the store twice."""
    saved = job.workshop / "merged.json"
    progress: dict[str, Any] = {"chunks": 0, "ledger": {}, "bytes": dict.fromkeys(_APPENDED, 0)}
    if saved.exists():
        progress = _read_json(job, saved)
    ledger = Counter[str](progress["ledger"])
    token_bytes = np.dtype(job.encoder.tokenizer.dtype).itemsize
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((draft / name).open("ab")) for name in _APPENDED}
        for name, file in files.items():
            if file.tell() < progress["bytes"].get(name, 0):  # Truncating would fill it up with zeros.
                raise job.abandon(draft / name)
            file.seek(file.truncate(progress["bytes"].get(name, 0)))
        for number in range(progress["chunks"], count):
            chunk = job.read(number)
            if chunk.tokens is not None:
                chunk.move(files[TOKENS].tell() // token_bytes)
            arrays = {
                RECORDS: chunk.records,
                TOKENS: chunk.tokens,
                MASK: chunk.mask,
                FORKS: chunk.forks,
                WEIGHTS: chunk.weights,
            }
            for name, array in arrays.items():
                if array is not None:
                    files[name].write(array.data)
            notes = sorted(chunk.row_log.notes, key=lambda note: (note["file"], note["row"]))
            files[NOTES].writelines(f"{json.dumps(note)}\n".encode() for note in notes)
            ledger.update(chunk.row_log.counts)

            sizes = {name: file.tell() for name, file in files.items()}
            if number == count - 1 or sum(sizes.values()) - sum(progress["bytes"].values()) > _BYTES_BETWEEN_SAVES:
                for file in files.values():
                    file.flush()
                    os.fsync(file.fileno())
                merged, progress = progress["chunks"], {"chunks": number + 1, "ledger": ledger, "bytes": sizes}
                write_json(saved, progress)
                for old in range(merged, number + 1):
                    job.chunk_file(old).unlink(missing_ok=True)
    for name, size in progress["bytes"].items():
        if not (draft / name).exists() or (draft / name).stat().st_size != size:
            raise job.abandon(draft / name)
    return ledger


def _read_json(job: Job, path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise job.abandon(path) from error


def _digest_lengths(lengths: np.ndarray) -> str:
    hasher = xxhash.xxh3_128()
    for first in range(0, len(lengths), 1 << 20):
        hasher.update(lengths[first : first + (1 << 20)].tobytes())
    return hasher.hexdigest()


def _nothing_to_train(job: Job, draft: Path, ledger: Counter[str]) -> PadlessError:
    name = job.inputs[0].name + (" and the files with it" if len(job.inputs) > 1 else "")
    with (draft / NOTES).open("rb") as notes:
        first = json.loads(notes.readline() or "null")
    if first is None:
        return PadlessError(f"There are no rows to train on in {name}. Check the path, and that the file is not empty.")
    return PadlessError(
        f"None of the rows in {name} is left to train on, of {ledger['rows']:,} in all. "
        f"Row {first['row']} was {first['fate']}: "
        f"{first['reason'].rstrip('.')}. Check the data, `max_seq_len` and `truncate_field`."
    )
