"""Tokenising in chunks, which survive a kill and which any process that shares the cache may take."""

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
from padless.util.disk import atomic_write, check_unchanged
from padless.util.errors import PadlessError

# Chunks start small, so that a small file keeps every core busy, and grow, so that a large one makes few files.
_SMALLEST_CHUNK, _LARGEST_CHUNK = 1 << 18, 1 << 23
_ROWS_AT_ONCE = 1024


class Chunk(NamedTuple):
    number: int
    blocks: list[tuple[int, Block]]  # Each with the index of its input.

    @property
    def size(self) -> int:
        return sum(block.size for _, block in self.blocks)


@dataclass(frozen=True)
class Job:
    """The making of one store."""

    folder: Path
    inputs: Sequence[Input]
    encoder: Encoder
    keeps_tokens: bool
    stamps: Sequence[dict[Path, tuple[int, int]]]  # For each input, of its files as they were when they were hashed.

    def check_unchanged(self, files: Iterable[int]) -> None:
        for path, before in (each for file in files for each in self.stamps[file].items()):
            check_unchanged(path, before)

    @property
    def workshop(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.unfinished")

    @property
    def count_file(self) -> Path:
        """Holds the number of chunks, once all exist."""
        return self.workshop / "chunks.json"

    def chunk_file(self, number: int) -> Path:
        return self.workshop / f"{number}.npz"

    def is_encoded(self) -> bool:
        return self.count_file.exists() or self.folder.exists()

    def has(self, number: int) -> bool:
        # In this order, since each of these is deleted only after the next has come to exist.
        return self.chunk_file(number).exists() or self.is_encoded()

    def chunks(self) -> Iterator[Chunk]:
        blocks: list[tuple[int, Block]] = []
        number = size = before = 0
        for file, source in enumerate(self.inputs):
            for block in self.encoder.blocks(source):
                blocks.append((file, block))
                size += block.size
                if size >= min(max(before // 32, _SMALLEST_CHUNK), _LARGEST_CHUNK):
                    yield Chunk(number, blocks)
                    blocks, number, size, before = [], number + 1, 0, before + size
        if blocks:
            yield Chunk(number, blocks)

    def encode(self, chunk: Chunk) -> bool:
        """Whether the chunk now exists. If not, another process is making it."""
        try:
            with FileLock(f"{self.chunk_file(chunk.number)}.lock", timeout=0):
                if not self.has(chunk.number):
                    encoded = join(list(self._parts(chunk)))
                    self.check_unchanged({file for file, _ in chunk.blocks})  # Other rows must never be saved.
                    self._write(chunk.number, encoded)
        except Timeout:
            return False
        return True

    def _parts(self, chunk: Chunk) -> Iterator[Encoded]:
        for file, block in chunk.blocks:
            rows = iter(block.rows())
            while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
                yield self.encoder.encode(batch, file, self.inputs[file].name)

    def _write(self, number: int, encoded: Encoded) -> None:
        row_log = json.dumps([encoded.row_log.counts, encoded.row_log.notes]).encode()
        arrays = {"records": encoded.records, "account": np.frombuffer(row_log, np.uint8)}
        for name, array in ((each, getattr(encoded, each)) for each in ("tokens", "mask", "forks", "weights")):
            if self.keeps_tokens and array is not None:
                arrays[name] = array
        with atomic_write(self.chunk_file(number)) as output:
            np.savez(output, **arrays)

    def read(self, number: int) -> Encoded:
        try:
            return self._read(number)
        except (FileNotFoundError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise self.abandon(self.chunk_file(number)) from error

    def abandon(self, damaged: Path) -> PadlessError:
        shutil.rmtree(self.workshop, ignore_errors=True)
        return PadlessError(f"{damaged} is missing or damaged, so the unfinished store was deleted. Run again.")

    def _read(self, number: int) -> Encoded:
        with np.load(self.chunk_file(number)) as arrays:
            ledger, notes = json.loads(arrays["account"].tobytes())
            tables = {name: arrays[name] for name in ("forks", "weights") if name in arrays}
            row_log = RowLog(Counter(ledger), notes)
            return Encoded(arrays["records"], arrays.get("tokens"), arrays.get("mask"), row_log, **tables)


def encode_all(job: Job) -> int:
    """See that every chunk exists, and return how many there are."""
    while True:
        count, left_to_others = _one_pass(job)
        for number in left_to_others:
            if not job.has(number):
                with FileLock(f"{job.chunk_file(number)}.lock"):
                    pass
        if all(map(job.has, left_to_others)):  # Otherwise whoever took one has died or met a bad row.
            return count


def _one_pass(job: Job) -> tuple[int, list[int]]:
    sizes = [source.size for source in job.inputs]
    total = None if None in sizes else sum(filter(None, sizes))
    count, left_to_others = 0, []
    is_quiet = os.environ.get("LOCAL_RANK", "0") != "0"
    with tqdm(desc="Tokenising", total=total, unit="B", unit_scale=True, delay=0.5, disable=is_quiet) as bar:
        for number, size, exists in _results(job):
            count = number + 1
            bar.update(size)
            if not exists:
                left_to_others.append(number)
    return count, left_to_others


def _results(job: Job) -> Iterator[tuple[int, int, bool]]:
    chunks = itertools.takewhile(lambda _: not job.is_encoded(), job.chunks())
    head = list(itertools.islice(chunks, 2))
    processes = _cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if len(head) < 2 or processes < 2 or multiprocessing.current_process().daemon:
        for chunk in itertools.chain(head, chunks):
            yield chunk.number, chunk.size, job.has(chunk.number) or job.encode(chunk)
        return
    # Forked, so that workers have the user's preprocessing function even if it cannot be pickled.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_worker, (job,))
    running: deque[tuple[int, int, Future[bool]]] = deque()
    try:
        _fork_workers(pool)
        for chunk in itertools.chain(head, chunks):
            if job.has(chunk.number):
                done: Future[bool] = Future()
                done.set_result(True)
            else:
                done = pool.submit(_encode_in_worker, chunk)
            running.append((chunk.number, chunk.size, done))
            if len(running) > 2 * processes:
                number, size, done = running.popleft()
                yield number, size, done.result()
        for number, size, done in running:
            yield number, size, done.result()
    except BrokenProcessPool:
        raise PadlessError("A tokenising process was killed, most likely for memory. Run again to go on.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _fork_workers(pool: ProcessPoolExecutor) -> None:
    """Each worker has one core, and the tokenizer reads its setting as the process forks."""
    name, before = "TOKENIZERS_PARALLELISM", os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ[name] = "false"
    try:
        pool.submit(int).result()  # The first task forks them all.
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_worker_job: Job


def _start_worker(job: Job) -> None:
    global _worker_job
    _worker_job = job
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """An orphan would wait for work for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)


def _encode_in_worker(chunk: Chunk) -> bool:
    return _worker_job.encode(chunk)
