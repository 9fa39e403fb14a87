"""Many files, rows that unpack to much more than they take on disk, and numbers that are far too large."""

import contextlib
import os
import resource
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import padless
from helpers import EOS, ask, command, pairs, run_config, save_yaml, sequences, write_mds, write_rows
from padless.data.sources.arrow import read_arrow, read_parquet

pytestmark = pytest.mark.quick


@contextlib.contextmanager
def few_open_files(more):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + more, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def epoch(numbers, dataset, kind="text", batch_size=8, **keys):
    steps = padless.Steps(kind, numbers, {"max_seq_len": 32, **dataset}, global_batch_size=batch_size, **keys)
    return [tokens for step in steps for batch in step for tokens in sequences(batch)]


@pytest.mark.parametrize(("sources", "files"), [(4, 40), (70, 1)])
def test_a_loader_keeps_no_file_open(numbers, sources, files):
    for source in range(sources):
        os.mkdir(f"source{source}")
        for file in range(files):
            np.save(f"source{source}/{file}.npy", np.uint16([10 + source, 100 + file, EOS]))
    dataset = {"sources": [{"name": str(source), "path": f"source{source}/*.npy"} for source in range(sources)]}
    with few_open_files(60):
        fed = epoch(numbers, {**dataset, "shuffle": True})
    assert sorted(fed) == [[10 + source, 100 + file, EOS] for source in range(sources) for file in range(files)]


CELL = "5 " * 500_000


def shared_cell(shape, rows):
    cells = pa.DictionaryArray.from_arrays(pa.array([0] * rows, pa.int32()), pa.array([CELL]))
    if shape == "messages":
        return pa.ListArray.from_arrays(list(range(rows + 1)), pa.StructArray.from_arrays([cells], ["content"]))
    return cells


@pytest.mark.parametrize("shape", ["text", "messages"])
@pytest.mark.parametrize("stored", ["parquet", "typed parquet", "arrow"])
def test_rows_that_share_a_cell_are_read_a_few_at_a_time(tmp_path, shape, stored):
    table, path = pa.table({shape: shared_cell(shape, 100)}), tmp_path / "data"
    if stored == "arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write(table)
    else:
        options = {"dictionary_pagesize_limit": 1 << 23, "store_schema": stored == "typed parquet"}
        parquet.write_table(table, path, compression="zstd", **options)
    assert path.stat().st_size < 1.1 * len(CELL)
    rows = most_in_arrow = 0
    tracemalloc.start()
    for block in (read_arrow if stored == "arrow" else read_parquet)(path):
        rows += sum(
            CELL in (fields[shape], *(turn["content"] for turn in fields.get("messages", ())))
            for _, fields in block.rows()
        )
        most_in_arrow = max(most_in_arrow, pa.total_allocated_bytes())
    most_in_python = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 100
    assert max(most_in_arrow, most_in_python) < 50 * len(CELL)


def test_one_row_that_repeats_a_cell_too_often_is_refused_unread(numbers):
    column = pa.ListArray.from_arrays([0, 5000], shared_cell("text", 5000))
    options = {"dictionary_pagesize_limit": 1 << 23, "store_schema": False}
    parquet.write_table(pa.table({"text": column}), "a.parquet", compression="zstd", **options)
    with pytest.raises(padless.PadlessError, match=r"a\.parquet, row 1: The row is over the limit"):
        epoch(numbers, {"path": "a.parquet"})


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        ({"sources": [{"name": "a", "path": "a.jsonl", "repeat": 1e18}]}, "repeat"),
        ({"sources": [{"name": name, "path": "a.jsonl", "weight": 1e308} for name in "ab"]}, "weight"),
        ({"path": "a.jsonl", "max_seq_len": 10**30, "packing": True}, "max_seq_len"),
        ({"path": "a.jsonl", "skip_steps": [10**30]}, "skip_steps"),
        ({"streams": {"a": {"local": "mds", "repeat": 1e18}}}, "repeat"),
        ({"streams": {"a": {"local": "mds", "choose": 10**30}}}, "choose"),
        ({"local": "mds", "epoch_size": 10**30}, "epoch_size"),
        ({"local": "mds", "shuffle": True, "shuffle_block_size": 10**30}, "shuffle_block_size"),
        ({"local": "mds", "num_canonical_nodes": 10**30}, "num_canonical_nodes"),
    ],
)
def test_a_huge_number_is_refused_by_its_key(numbers, keys, key):
    write_rows("a.jsonl", pairs(8))
    write_mds("mds", pairs(8), {"prompt": "str", "response": "str"})
    with pytest.raises(padless.PadlessError, match=f"[`.]{key}`"):
        epoch(numbers, keys, "finetuning")


def test_a_huge_batch_is_refused_by_its_key(numbers, tiny):
    dataset = {"path": write_rows("a.jsonl", pairs(8))}
    with pytest.raises(padless.PadlessError, match="`global_batch_size`"):
        epoch(numbers, dataset, "finetuning", 10**30)
    with pytest.raises(padless.PadlessError, match="`global_train_batch_size`"):
        padless.build_finetuning_loader(numbers, 10**30, {**dataset, "max_seq_len": 32})
    path = save_yaml(run_config(tiny, dataset, global_train_batch_size=10**30))
    assert "`global_train_batch_size` must be" in command("plan", path)[2]


def test_lazy_evaluation_finds_a_small_holdout_behind_a_skipped_line(numbers):
    rows = [{"prompt": f"{10 + row % 400} {10 + row // 400}", "response": "5"} for row in range(3000)]
    keys = {"holdout": 0.005, "on_bad_row": "skip"}
    held_out = epoch(numbers, {"path": write_rows("all.jsonl", rows), **keys}, "finetuning", evaluation=True)
    prompts = {f"{first} {second}" for first, second, *_ in held_out}
    rows.sort(key=lambda row: row["prompt"] in prompts)
    dataset = {"path": write_rows("a.jsonl", [{"prompt": "5"}, *rows]), "lazy": True, **keys}
    assert epoch(numbers, dataset, "finetuning", 500, evaluation=True) == held_out
    with pytest.raises(padless.PadlessError, match=r"nothing to evaluate.*`holdout` keeps 20 of them"):
        epoch(numbers, {**dataset, "path": write_rows("b.jsonl", rows[:20])}, "finetuning", evaluation=True)


def test_find_reads_no_row_beyond_the_end_of_the_run(tiny):
    dataset = {"path": write_rows("a.jsonl", [*pairs(11), {"prompt": "5"}]), "lazy": True}
    assert ask("find", save_yaml(run_config(tiny, dataset, max_duration="2ba")), "--row", 12) == []


def test_find_gives_each_answer_of_a_pair_as_show_does(tiny):
    rows = [{"prompt": f"{10 + row} 5", "chosen": "6 7", "rejected": "8 9 9"} for row in range(4)]
    config = run_config(tiny, {"path": write_rows("a.jsonl", rows)}, loader_name="padless_preference")
    config["model"]["name"] = "padless_dpo"
    shown = [entry for entry in ask("show", save_yaml(config), "--step", 1) if entry["row"] == 2]
    expected = [{key: value for key, value in entry.items() if key not in ("text", "parts")} for entry in shown]
    assert [entry["answer"] for entry in expected] == ["chosen", "rejected"]
    assert ask("find", "run.yaml", "--row", 2) == expected
    assert ask("find", "run.yaml", "--text", "11 5 8") == expected[1:]
    assert ask("find", "run.yaml", "--text", "</s> 8") == []
