"""Files that change or are damaged while a store is made or read."""

import errno
import gc
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import closing_streams, loader, one_epoch, pairs, sequences, write_mds, write_rows
from padless import PadlessError
from padless.data.store import merge, prepare, reader
from padless.order import streams as stream_order
from padless.util import checked, disk


def interrupt(*arguments):
    raise KeyboardInterrupt


def test_a_file_that_is_edited_during_an_interrupted_prepare_and_restored_poisons_nothing(numbers, monkeypatch):
    dataset, encode_all = {"path": write_rows("a.jsonl", pairs(8))}, prepare.encode_all
    expected = one_epoch(loader(numbers, {**dataset, "cache_dir": "other"}))

    def edit_and_stop(job):
        write_rows("a.jsonl", pairs(9, seed=1))
        encode_all(job)
        interrupt()

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, PadlessError)):
        patch.setattr(prepare, "encode_all", edit_and_stop)
        loader(numbers, dataset)
    write_rows("a.jsonl", pairs(8))
    assert one_epoch(loader(numbers, dataset)) == expected


@pytest.mark.parametrize(
    ("stop_at", "pattern"), [("count_lengths", "*/store/tokens.bin"), ("_append_chunks", "*/0.npz")]
)
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 9)])
def test_damage_to_an_unfinished_store_is_named_and_then_mended(numbers, monkeypatch, stop_at, pattern, damage):
    dataset = {"path": write_rows("a.jsonl", pairs(8))}
    expected = one_epoch(loader(numbers, {**dataset, "cache_dir": "other"}))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(merge, stop_at, interrupt)
        loader(numbers, dataset)
    damage(file := next(Path("cache/stores").glob(pattern)))
    with pytest.raises(PadlessError, match=f"{file.name}.*Run again"):
        loader(numbers, dataset)
    assert one_epoch(loader(numbers, dataset)) == expected


@pytest.mark.parametrize("size", [4, 400])
def test_a_token_array_that_is_written_again_during_a_run_is_refused(numbers, size):
    np.save("a.npy", np.arange(3, 403))
    batches = iter(loader(numbers, {"path": "a.npy"}, 1, kind="text").dataloader)
    next(batches)
    np.save("a.npy", np.full(size, 7))
    os.utime("a.npy", (1, 1))
    with pytest.raises(PadlessError, match=r"a\.npy changed"):
        next(batches)


DIGEST = """
import json, threading
from padless.data.examples.preprocessing import Preprocessing

def make(words, limit):
    lock = threading.Lock()
    return Preprocessing(lambda row: row if lock and row["a"] in words and limit else None).full_digest()

def plain(words):
    return Preprocessing(lambda row: row if row["a"] in words else None).full_digest()

print(json.dumps([plain(set("abcdefgh")), make(set("abcdefgh"), 1), make(set("abcdefgh"), 2)]))
"""


def test_a_functions_digest_is_the_same_in_every_process_and_sees_past_what_cannot_be_pickled():
    Path("digest.py").write_text(DIGEST)
    first, second = (
        json.loads(subprocess.check_output([sys.executable, "digest.py"], env={**os.environ, "PYTHONHASHSEED": seed}))
        for seed in "12"
    )
    assert first == second
    assert len(set(first)) == 3


COLUMNS = {"prompt": "str", "response": "str"}
WAYS = {
    "prepared": lambda rows: {"path": write_rows("data/a.jsonl", rows)},
    "packed": lambda rows: {"path": write_rows("data/a.jsonl", rows), "packing": True, "shuffle": True},
    "mixed": lambda rows: {"sources": {"a": {"path": write_rows("data/a.jsonl", rows), "repeat": 1.5}}},
    "lazy": lambda rows: {"path": write_rows("data/a.jsonl", rows), "lazy": True},
    "streamed": lambda rows: {"remote": write_mds("data/mds", rows, COLUMNS, size_limit=700), "download_retry": 1},
    "packed stream": lambda rows: {"local": write_mds("data/mds", rows, COLUMNS, size_limit=700), "packing": True},
}


@pytest.mark.parametrize("way", WAYS)
@given(st.data())
@closing_streams()
def test_damage_to_any_one_file_gives_the_right_batches_or_names_the_file(numbers, monkeypatch, way, data):
    monkeypatch.setattr(checked, "_BLOCK", 64)
    monkeypatch.setattr(reader, "_CHECKED_AT_ONCE", data.draw(st.sampled_from([0, 1 << 24])))
    monkeypatch.setattr(stream_order, "_WORTH_A_FILE", 0)
    monkeypatch.chdir(tempfile.mkdtemp(dir=Path(os.environ["PADLESS_CACHE"]).parent))
    Path("data").mkdir()
    dataset = {**WAYS[way](pairs(20)), "cache_dir": "cache"}

    def batches():
        gc.collect(1)
        return (
            [sequences(each, key) for key in ("input_ids", "labels")] for each in loader(numbers, dataset, 2).dataloader
        )

    expected, when = list(batches()), data.draw(st.sampled_from(["before", "during"]))
    running = batches() if when == "during" else iter(())
    found = list(itertools.islice(running, 1))
    file = data.draw(
        st.sampled_from(sorted(each for each in Path().rglob("*") if each.is_file() and each.stat().st_size))
    )
    # A source that is altered before a run is other data, which nothing can tell from damage.
    is_other_data = when == "before" and file.parts[0] == "data"
    damage = "delete" if is_other_data else data.draw(st.sampled_from(["flip", "cut", "delete"]))
    place = data.draw(st.integers(0, file.stat().st_size - 1))
    with file.open("r+b") as stream:
        if damage == "flip":
            os.pwrite(stream.fileno(), bytes([file.read_bytes()[place] ^ 1 << data.draw(st.integers(0, 7))]), place)
            os.utime(file, ns=(0, file.stat().st_mtime_ns + 1))  # As if the clock had ticked since it was written.
        stream.truncate(place if damage == "cut" else file.stat().st_size)
    if damage == "delete":
        file.unlink()
    try:
        found += running if when == "during" else batches()
    except PadlessError as error:
        assert file.name in str(error) or "later padless" in str(error)
    else:
        assert found == expected


def test_lazy_data_holds_few_descriptors(numbers):
    Path("many").mkdir()
    for number, row in enumerate(pairs(300)):
        write_rows(f"many/{number}.jsonl", [row])
    before = len(os.listdir("/proc/self/fd"))
    spec = loader(numbers, {"path": "many", "lazy": True})
    assert len(one_epoch(spec)) == 300
    assert len(os.listdir("/proc/self/fd")) - before < 150


@pytest.mark.parametrize("lazy", [False, True])
def test_a_prepared_cache_that_cannot_be_written_to_serves_a_copy_of_the_file(numbers, monkeypatch, lazy):
    def read_only(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    dataset = {"path": write_rows("a.jsonl", pairs(8)), "split": "train[:6]", "lazy": lazy}
    expected = one_epoch(loader(numbers, dataset))
    shutil.rmtree("cache/slices")
    for name, value in {
        "_WORTH_REMEMBERING": 0,
        "_SETTLED_NS": 0,
        "atomic_write": read_only,
        "FileLock": read_only,
    }.items():
        monkeypatch.setattr(disk, name, value)
    assert one_epoch(loader(numbers, {**dataset, "path": shutil.copy("a.jsonl", "b.jsonl")})) == expected
