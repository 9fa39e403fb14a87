"""Foundry's `remote`, `local` and `streams`, and `lazy: true`."""

import gc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from streaming import StreamingDataset

from helpers import (
    EOS,
    ask,
    command,
    loader,
    on_ranks,
    one_epoch,
    pairs,
    run_config,
    save_yaml,
    steps,
    write_mds,
    write_rows,
)
from padless import PadlessError

pytestmark = pytest.mark.quick

COLUMNS = {"prompt": "str", "response": "str"}


@pytest.fixture
def remote():
    return write_mds("remote", pairs(90), COLUMNS, size_limit=900)


def firsts(spec):
    return [tokens[0] for tokens in one_epoch(spec)]


@pytest.mark.parametrize("algorithm", ["py1e", "py1br"])
def test_the_order_is_streamings_own(numbers, remote, algorithm):
    keys = {
        "shuffle": True,
        "shuffle_seed": 7,
        "shuffle_algo": algorithm,
        "num_canonical_nodes": 2,
        "shuffle_block_size": 16,
    }
    stock = StreamingDataset(local=remote, batch_size=2, **keys)
    spec = loader(numbers, {"remote": remote, **keys})
    for _ in range(2):
        assert firsts(spec) == [int(row["prompt"].split()[0]) for row in stock]


@pytest.mark.parametrize("nodes", [1, 4, 7])
def test_no_row_is_repeated_to_even_out_nodes_or_ranks(numbers, remote, nodes):
    found = steps(on_ranks(4, numbers, {"local": remote, "shuffle": True, "num_canonical_nodes": nodes}, 8))
    assert sorted(tokens[0] for step in found for tokens in step) == list(range(10, 100))


def test_the_first_batch_needs_few_shards_and_the_cache_keeps_its_limit(numbers, remote):
    spec = loader(numbers, {"remote": remote, "local": "local", "cache_limit": 7000, "predownload": 4})
    batches = iter(spec.dataloader)
    next(batches)
    assert len(list(Path("local").glob("*.mds"))) <= 2 < len(list(Path("remote").glob("*.mds"))) / 4
    assert len(list(batches)) == 22
    held, whole = (sum(each.stat().st_size for each in Path(folder).iterdir()) for folder in ("local", "remote"))
    assert held <= 7000 < whole


@pytest.mark.parametrize("method", ["random", "stratified", "per_stream"])
def test_streams_are_mixed_by_streaming(numbers, remote, method):
    other = write_mds("other", [{"prompt": "300", "response": "5"}] * 10, COLUMNS)
    streams = {"a": {"local": remote, "proportion": 0.25}, "b": {"local": other, "proportion": 0.75}}
    spec = loader(numbers, {"streams": streams, "epoch_size": 80, "shuffle": True, "batching_method": method})
    per_step = Counter(sum(tokens[0] == 300 for tokens in step) for step in steps([spec]))
    assert sum(count * times for count, times in per_step.items()) == 60
    assert method == "random" or per_step == {"stratified": {3: 20}, "per_stream": {4: 15, 0: 5}}[method]


def test_evaluation_scores_no_row_twice(numbers, remote):
    assert sorted(firsts(loader(numbers, {"streams": {"a": {"local": remote, "repeat": 2}}}, evaluation=True))) == list(
        range(10, 100)
    )


@pytest.mark.parametrize("key", ["path", "remote"])
@pytest.mark.parametrize(
    ("columns", "row"),
    [
        (COLUMNS, {"prompt": "5 6", "response": "7"}),
        ({"turns": "json"}, {"turns": [{"input_ids": [5, 6], "labels": [7]}]}),
        (
            {"input_ids": "bytes", "labels": "bytes"},
            {"input_ids": np.int64([5, 6]).tobytes(), "labels": np.int64([7]).tobytes()},
        ),
        ({"messages": "json"}, {"messages": [{"role": "user", "content": "5"}, {"role": "assistant", "content": "7"}]}),
    ],
    ids=["raw", "turns", "legacy", "messages"],
)
def test_each_fine_tuning_layout_of_mds(numbers, columns, row, key):
    template = (
        "{% for m in messages %}{{ m.content if m.role == 'user' else ' 6 ' + m.content + ' </s> ' }}{% endfor %}"
    )
    spec = loader(numbers, {key: write_mds("mds", [row], columns, compression="zstd"), "chat_template": template})
    assert (one_epoch(spec), one_epoch(spec, "labels")) == ([[5, 6, 7, EOS]], [[-100, -100, 7, EOS]])


@pytest.mark.parametrize("key", ["path", "remote"])
@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])], ids=["missing", "cut"]
)
def test_a_missing_or_corrupt_shard_is_named(numbers, remote, damage, key):
    damage(Path("remote/shard.00003.mds"))
    with pytest.raises(PadlessError, match=r"shard\.00003\.mds of remote is missing or corrupt"):
        one_epoch(loader(numbers, {key: remote, "download_retry": 1}))


def test_a_pickled_column_is_refused(numbers):
    with pytest.raises(PadlessError, match="never unpickles"):
        loader(numbers, {"local": write_mds("mds", [{"prompt": "5"}], {"prompt": "pkl"})})


def test_a_cache_of_other_data_is_refused(numbers, remote):
    loader(numbers, {"remote": write_mds("other", pairs(5), COLUMNS), "local": "local"})
    gc.collect()
    with pytest.raises(PadlessError, match="local holds other data than remote"):
        loader(numbers, {"remote": remote, "local": "local"})


def test_packing_remote_data_asks_for_prepare_and_then_works(numbers, tiny, remote):
    dataset = {"remote": remote, "packing": True, "shuffle": True}
    with pytest.raises(PadlessError, match="padless prepare"):
        loader(numbers, dataset)
    ask("prepare", save_yaml(run_config(tiny, dataset)))
    spec = loader(numbers, dataset)
    assert sorted(firsts(spec)) == list(range(10, 100))
    assert len(spec.dataloader) == ask("plan", "run.yaml")["steps_per_epoch"] < 9


def test_plan_does_not_download_remote_data(tiny, remote):
    config = save_yaml(run_config(tiny, {"remote": remote}))
    assert (ask("plan", config)["steps"], ask("plan", config)["examples"]) == (23, None)
    assert "padless prepare" in command("plan", config)[1]


@pytest.mark.parametrize("shuffle", [False, True])
def test_lazy_steps_are_the_prepared_ones_with_nothing_tokenised_ahead(numbers, shuffle):
    dataset = {
        "path": [write_rows("a.jsonl", pairs(30)[:11]), write_rows("b.jsonl", pairs(30)[11:])],
        "shuffle": shuffle,
    }
    lazy = steps(on_ranks(2, numbers, {**dataset, "lazy": True}, num_workers=1))
    assert not list(Path("cache").rglob("tokens.bin"))
    assert lazy == steps([loader(numbers, dataset)])


def test_a_lazy_step_whose_rows_are_all_dropped_still_gives_composer_a_divisor(numbers):
    rows = [{"prompt": "5", "response": "6"}] * 4 + [{"prompt": "5 " * 70, "response": "6"}] * 4
    spec = loader(numbers, {"path": write_rows("a.jsonl", rows), "lazy": True})
    (part,) = spec.split_batch(list(spec.dataloader)[1], 2)
    assert [spec.get_num_tokens_in_batch(part, kind) for kind in ("total", "loss_generating")] == [0, 1]
    with pytest.raises(PadlessError, match=r"nothing to train on.*prompt alone"):
        loader(numbers, {"path": write_rows("b.jsonl", rows[4:]), "lazy": True})
