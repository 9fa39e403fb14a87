"""Tokenises rows in chunks, which survive a kill, and which any process that shares the cache may make."""

import itertools
import json
import multiprocessing
import os
import shutil
import threading
import zipfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from padless.data.examples.encoded import Encoded, RowLog, join
from padless.data.examples.encoder import Encoder
from padless.data.sources.rows import Block, Input
from padless.util.corrections import recording_corrections
from padless.util.disk import Stamp, atomic_write, check_unchanged
from padless.util.errors import PadlessError

# Chunks start small, so that a small file keeps every core busy, and grow, so that a large one makes few files.
_SMALLEST_CHUNK = 1 << 18
_LARGEST_CHUNK = 1 << 23
_ROWS_AT_ONCE = 1024


class Chunk(NamedTuple):
    """Consecutive blocks of rows, which one process tokenises and saves as one file."""

    number: int
    blocks: list[tuple[int, Block]]  # Each block comes with the index of its input.

    @property
    def size(self) -> int:
        return sum(block.size for _, block in self.blocks)


class _ChunkResult(NamedTuple):
    """The outcome of trying to make a chunk. If it does not exist, another process is making it."""

    number: int
    size: int
    exists: bool


@dataclass(frozen=True)
class Job:
    """The work of making one store in `folder`: its inputs, its encoder, and the files of its chunks."""

    folder: Path
    inputs: Sequence[Input]
    encoder: Encoder
    keeps_tokens: bool
    stamps: Sequence[dict[Path, Stamp]]  # The stamps that each input's files had when they were hashed.

    def check_unchanged(self, files: Iterable[int]) -> None:
        """Raise an error if any of the inputs at these indices has changed since it was hashed."""
        for file in files:
            for path, before in self.stamps[file].items():
                check_unchanged(path, before)

    @property
    def work_folder(self) -> Path:
        """The folder that holds the chunks and the unfinished store. It is deleted when the store is whole."""
        return self.folder.with_name(f"{self.folder.name}.unfinished")

    @property
    def count_file(self) -> Path:
        """The file that holds the number of chunks. It is written once they all exist."""
        return self.work_folder / "chunks.json"

    def chunk_file(self, number: int) -> Path:
        return self.work_folder / f"{number}.npz"

    def is_encoded(self) -> bool:
        """Return whether every chunk has been made."""
        return self.count_file.exists() or self.folder.exists()

    def has(self, number: int) -> bool:
        """Return whether a chunk has been made, even if it has since been merged and deleted."""
        # The order of the checks matters, since each of these is deleted only after the next has come to exist.
        return self.chunk_file(number).exists() or self.is_encoded()

    def chunks(self) -> Iterator[Chunk]:
        """Cut the inputs into chunks, in the same way in every process."""
        blocks: list[tuple[int, Block]] = []
        number = size = size_before = 0
        for file, source in enumerate(self.inputs):
            for block in self.encoder.blocks(source):
                blocks.append((file, block))
                size += block.size
                target_size = min(max(size_before // 32, _SMALLEST_CHUNK), _LARGEST_CHUNK)
                if size >= target_size:
                    yield Chunk(number, blocks)
                    number += 1
                    size_before += size
                    blocks, size = [], 0
        if blocks:
            yield Chunk(number, blocks)

    def encode(self, chunk: Chunk) -> bool:
        """Tokenise and save a chunk, and return whether it now exists. If not, another process is making it."""
        try:
            with FileLock(f"{self.chunk_file(chunk.number)}.lock", timeout=0):
                if not self.has(chunk.number):
                    encoded = join(list(self._encode_batches(chunk)))
                    self.check_unchanged({file for file, _ in chunk.blocks})  # Other rows must never be saved.
                    self._write(chunk.number, encoded)
        except Timeout:
            return False
        return True

    def _encode_batches(self, chunk: Chunk) -> Iterator[Encoded]:
        for file, block in chunk.blocks:
            yield from encode_block(self.encoder, block, file, self.inputs[file].name)

    def _write(self, number: int, encoded: Encoded) -> None:
        row_log = json.dumps([encoded.row_log.counts, encoded.row_log.notes]).encode()
        arrays = {"records": encoded.records, "account": np.frombuffer(row_log, np.uint8)}
        if self.keeps_tokens:
            optional = {
                "tokens": encoded.tokens,
                "mask": encoded.mask,
                "forks": encoded.forks,
                "weights": encoded.weights,
                "margins": encoded.margins,
                "columns": np.frombuffer(b"\n".join(encoded.columns), np.uint8),  # JSON has no line break of its own.
            }
            arrays.update({name: array for name, array in optional.items() if array is not None})
        with atomic_write(self.chunk_file(number)) as output:
            np.savez(output, **arrays)

    def read(self, number: int) -> Encoded:
        """Load a chunk that has been saved."""
        try:
            return self._read(number)
        except (FileNotFoundError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise self.abandon(self.chunk_file(number)) from error

    def abandon(self, damaged: Path) -> PadlessError:
        """Delete the unfinished work, and return the error to raise for the file `damaged`."""
        shutil.rmtree(self.work_folder, ignore_errors=True)
        return PadlessError(f"{damaged} is missing or damaged, so the unfinished store was deleted. Run again.")

    def _read(self, number: int) -> Encoded:
        with np.load(self.chunk_file(number)) as arrays:
            counts, notes = json.loads(arrays["account"].tobytes())
            tables = {name: arrays[name] for name in ("forks", "weights", "margins") if name in arrays}
            row_log = RowLog(Counter(counts), notes)
            columns = arrays["columns"].tobytes().splitlines() if "columns" in arrays else []
            return Encoded(
                arrays["records"], arrays.get("tokens"), arrays.get("mask"), row_log, **tables, columns=columns
            )


def encode_block(encoder: Encoder, block: Block, file: int, name: str) -> Iterator[Encoded]:
    """Tokenise a block of the input with this index and name, a batch of rows at a time."""
    rows = iter(block.rows())
    while True:
        with recording_corrections() as causes:  # A reader notes its own as it parses the rows.
            batch = list(itertools.islice(rows, _ROWS_AT_ONCE))
        if not batch:
            return
        encoded = encoder.encode_and_trace(batch, file, name)
        encoded.row_log.counts.update(f"corrected:{cause}" for cause in causes)
        yield encoded


def encode_all(job: Job) -> int:
    """Make every chunk that is missing, or wait for the process that is making it. Return the number of chunks."""
    while True:
        count, left_to_others = _one_pass(job)
        for number in left_to_others:
            if not job.has(number):
                with FileLock(f"{job.chunk_file(number)}.lock"):  # This waits for the process that holds the lock.
                    pass
        if all(map(job.has, left_to_others)):  # Otherwise whoever took one has died or met a bad row.
            return count


def _one_pass(job: Job) -> tuple[int, list[int]]:
    """Try to make each chunk once. Return the number of chunks, and those that other processes had taken."""
    count = 0
    left_to_others = []
    is_quiet = os.environ.get("LOCAL_RANK", "0") != "0"
    total = _total_size(job.inputs)
    with tqdm(desc="Tokenising", total=total, unit="B", unit_scale=True, delay=0.5, disable=is_quiet) as bar:
        for result in _encode_chunks(job):
            count = result.number + 1
            bar.update(result.size)
            if not result.exists:
                left_to_others.append(result.number)
    return count, left_to_others


def _total_size(inputs: Sequence[Input]) -> int | None:
    total = 0
    for source in inputs:
        size = source.size
        if size is None:
            return None
        total += size
    return total


def _encode_chunks(job: Job) -> Iterator[_ChunkResult]:
    """Try to make the chunks, in a pool of workers if there are several chunks and several cores."""
    unread_chunks = itertools.takewhile(lambda _: not job.is_encoded(), job.chunks())
    first_chunks = list(itertools.islice(unread_chunks, 2))
    chunks = itertools.chain(first_chunks, unread_chunks)
    processes = _cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    can_have_children = not multiprocessing.current_process().daemon
    if len(first_chunks) > 1 and processes > 1 and can_have_children:
        yield from _encode_in_pool(job, chunks, processes)
    else:
        for chunk in chunks:
            exists = job.has(chunk.number) or job.encode(chunk)
            yield _ChunkResult(chunk.number, chunk.size, exists)


def _encode_in_pool(job: Job, chunks: Iterable[Chunk], processes: int) -> Iterator[_ChunkResult]:
    # Workers are forked, so that they have the user's preprocessing function even if it cannot be pickled.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_worker, (job,))
    running: deque[Future[_ChunkResult]] = deque()
    try:
        _fork_workers(pool)
        for chunk in chunks:
            if job.has(chunk.number):
                future: Future[_ChunkResult] = Future()
                future.set_result(_ChunkResult(chunk.number, chunk.size, exists=True))
            else:
                future = pool.submit(_encode_in_worker, chunk)
            running.append(future)
            if len(running) > 2 * processes:  # Chunks that wait for a worker take memory.
                yield running.popleft().result()
        for future in running:
            yield future.result()
    except BrokenProcessPool:
        raise PadlessError("A tokenising process was killed, most likely for memory. Run again to go on.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _fork_workers(pool: ProcessPoolExecutor) -> None:
    """Start the workers with the tokenizer's threads off.

    Each worker has one core, and the tokenizer reads its setting as the process forks.
    """
    name = "TOKENIZERS_PARALLELISM"
    before = os.environ.get(name)
    os.environ[name] = "false"
    try:
        pool.submit(int).result()  # The first task forks them all.
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


_worker_job: Job


def _start_worker(job: Job) -> None:
    global _worker_job
    _worker_job = job
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """End this worker when its parent ends, since an orphan would wait for work for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)


def _encode_in_worker(chunk: Chunk) -> _ChunkResult:
    return _ChunkResult(chunk.number, chunk.size, exists=_worker_job.encode(chunk))
