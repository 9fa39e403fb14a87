"""Shards and downloads that are written again, or damaged."""

import functools
import gc
import http.server
import os
import shutil
import threading
from pathlib import Path

import pytest

from helpers import ask, closing_streams, loader, one_epoch, run_config, save_yaml, write_mds, write_rows
from padless import PadlessError
from padless.order import streams as stream_order


@pytest.fixture(autouse=True)
def closed_streams():
    with closing_streams():
        yield


def shards(odd, folder="remote", **options):
    """Sets with the same index, which differ in one row of a middle shard."""
    shutil.rmtree(folder, ignore_errors=True)
    rows = [{"prompt": str(100 + row), "response": str(odd if row == 20 else 11)} for row in range(40)]
    return write_mds(folder, rows, {"prompt": "str", "response": "str"}, size_limit=400, **options)


def odd_one(numbers, dataset):
    gc.collect()  # Streaming lets one reader at a time have a `local`.
    return next(tokens[1] for tokens in one_epoch(loader(numbers, dataset)) if tokens[0] == 120)


def flip(path):
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[:-1] + bytes([content[-1] ^ 2]))


@pytest.fixture(params=["folder", "s3"])
def publish(request):
    def publish(odd):
        folder = shards(odd)
        for path in Path(folder).iterdir() if request.param == "s3" else ():
            request.getfixturevalue("s3").upload_file(str(path), "bucket", f"data/{path.name}")
        return folder if request.param == "folder" else "s3://bucket/data"

    return publish


@pytest.mark.parametrize("local", [None, "local"])
def test_a_remote_that_is_written_again_is_read_anew_and_refuses_a_resume(numbers, publish, local):
    dataset = {"remote": publish(50), "local": local}
    state = loader(numbers, dataset).dataloader.dataset.state_dict()
    assert odd_one(numbers, dataset) == 50
    publish(60)
    assert odd_one(numbers, dataset) == 60
    gc.collect()
    with pytest.raises(PadlessError, match=f"data of {dataset['remote']}: was"):
        loader(numbers, dataset).dataloader.dataset.load_state_dict(state)


def test_a_copy_of_the_shards_is_no_change_and_its_downloads_are_kept(numbers, publish):
    dataset = {"remote": publish(50), "local": "local"}
    state = loader(numbers, {"local": shards(50, "copy")}).dataloader.dataset.state_dict()
    loader(numbers, dataset).dataloader.dataset.load_state_dict(state)
    times = [odd_one(numbers, dataset) and os.stat("local/shard.00001.mds").st_mtime_ns for _ in range(2)]
    assert times[0] == times[1]


@pytest.mark.parametrize("key", ["remote", "local"])
def test_shards_that_are_written_again_during_a_run_stop_it(numbers, key):
    batches = iter(loader(numbers, {key: shards(50), "predownload": 1}).dataloader)
    next(batches)
    shards(60)
    with pytest.raises(PadlessError, match=r"shard\.0000\d\.mds .*has changed since the run began"):
        list(batches)


def test_the_lengths_of_other_shards_are_not_used(numbers):
    dataset = {"local": shards(50), "packing": True}
    assert odd_one(numbers, dataset) == 50
    shards("  ")  # An empty response is dropped.
    assert len(one_epoch(loader(numbers, dataset))) == len(one_epoch(loader(numbers, {"path": "remote"})))
    assert len(list(Path("cache").rglob("manifest.json"))) == 3


@pytest.mark.parametrize("key", ["remote", "local"])
def test_validate_hash_sees_local_and_prefetched_shards(numbers, key):
    dataset = {key: shards(50, hashes=["sha1"]), "validate_hash": "sha1", "predownload": 40}
    flip("remote/shard.00002.mds")
    with pytest.raises(PadlessError, match=r"shard\.00002\.mds of remote is missing or corrupt"):
        odd_one(numbers, dataset)
    with pytest.raises(PadlessError, match="has no `xxh64` hashes"):
        loader(numbers, {**dataset, "validate_hash": "xxh64"})


@pytest.mark.parametrize("options", [{}, {"hashes": ["sha1"]}, {"compression": "zstd"}], ids=str)
@pytest.mark.parametrize("cache", ["cache", "other"])
def test_a_damaged_copy_is_downloaded_again(numbers, options, cache):
    dataset = {"remote": shards(50, **options), "local": "local"}
    expected = one_epoch(loader(numbers, dataset))
    gc.collect()
    flip("local/shard.00001.mds")
    assert one_epoch(loader(numbers, {**dataset, "cache_dir": cache})) == expected


@pytest.mark.parametrize("stream", [{}, {"repeat": 1.5}], ids=str)
def test_plan_writes_no_order_file_for_each_short_epoch(tiny, stream):
    config = run_config(tiny, {"streams": {"a": {"local": shards(50), **stream}}}, max_duration="1000000ba")
    assert ask("plan", save_yaml(config))["run"]["tokens"] == 1_000_000 * 4 * 3
    assert not Path("cache/orders").exists()


def test_a_damaged_order_file_is_named(numbers, monkeypatch):
    monkeypatch.setattr(stream_order, "_WORTH_A_FILE", 0)
    assert odd_one(numbers, {"local": shards(50)}) == 50
    flip(next(Path("cache/orders").glob("*/0.bin")))
    with pytest.raises(PadlessError, match=r"0\.bin.* is damaged"):
        odd_one(numbers, {"local": "remote"})


@pytest.fixture(params=["http", "s3"])
def served(request, tmp_path, monkeypatch):
    """The address of a.jsonl, a function that publishes it, and a list that grows with each download."""
    from padless.data.sources import downloads

    fetched, fetch = [], downloads._fetch
    monkeypatch.setattr(downloads, "_fetch", lambda *arguments: fetched.append(fetch(*arguments)))

    def publish(odd):
        write_rows("a.jsonl", [{"prompt": str(100 + row), "response": str(odd)} for row in range(40)])
        os.utime("a.jsonl", (odd, odd))
        if request.param == "s3":
            request.getfixturevalue("s3").upload_file("a.jsonl", "bucket", "a.jsonl")

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        folder = "s3://bucket" if request.param == "s3" else f"http://127.0.0.1:{server.server_port}"
        yield f"{folder}/a.jsonl", publish, fetched
        server.shutdown()


def test_an_address_is_downloaded_only_when_it_has_changed_and_disturbs_no_run(numbers, served):
    address, publish, fetched = served
    dataset = {"path": address, "lazy": True}
    publish(50)
    running = loader(numbers, dataset)
    assert (odd_one(numbers, dataset), len(fetched)) == (50, 1)
    publish(60)
    assert (odd_one(numbers, dataset), len(fetched)) == (60, 2)
    assert {tokens[1] for tokens in one_epoch(running)} == {50}
    for copy in Path("cache/downloads").rglob("a.jsonl"):
        flip(copy)
    assert (odd_one(numbers, dataset), len(fetched)) == (60, 3)
