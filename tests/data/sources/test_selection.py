"""Splits, slices, `holdout`, and rows that a preprocessing function leaves out."""

import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from helpers import ask, command, ledger, loader, one_epoch, pairs, run_config, save_yaml, write_mds, write_rows
from padless import PadlessError
from pair_helpers import preference_rows

pytestmark = pytest.mark.quick

ROWS = pairs(20)


def rows_of(tokenizer, dataset, **keys):
    return sorted(each[0] - 10 for each in one_epoch(loader(tokenizer, dataset, **keys)))


def two_files():
    Path("parts").mkdir(exist_ok=True)
    write_rows("parts/train-0.jsonl", ROWS[:7])
    write_rows("parts/train-1.jsonl", ROWS[7:])
    return "parts"


def with_blank_lines():
    path = Path(write_rows("a.jsonl", ROWS))
    path.write_text(path.read_text().replace("\n", "\n\n"))
    return str(path)


@pytest.mark.parametrize(
    "dataset",
    [
        lambda: {"path": with_blank_lines()},
        lambda: {"path": with_blank_lines(), "lazy": True},
        lambda: {"path": two_files(), "packing": True},
        lambda: {"path": two_files(), "lazy": True},
        lambda: {"path": parquet.write_table(pa.Table.from_pylist(ROWS), "a.parquet") or "a.parquet"},
        lambda: {"path": write_mds("mds", ROWS, {"prompt": "str", "response": "str"})},
        lambda: {"sources": [{"name": "a", "path": two_files()}]},
    ],
)
def test_a_slice_takes_the_rows_that_datasets_would(numbers, dataset):
    dataset = dataset()
    for text, rows in {":90%": range(18), "90%:": range(18, 20), "5:9": range(5, 9), "-3:": range(17, 20)}.items():
        assert rows_of(numbers, {**dataset, "split": f"train[{text}]"}) == list(rows)


def test_a_lazy_checkpoint_does_not_resume_on_another_slice(numbers):
    first, second = (
        loader(numbers, {"path": two_files(), "lazy": True, "split": split}).dataloader.dataset
        for split in ("train[:4]", "train[1:5]")
    )
    with pytest.raises(PadlessError, match="data: was"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        ({"path": "a.jsonl", "split": "test"}, "`split: test` names nothing"),
        ({"path": "a.jsonl", "split": "train[30:]"}, "leaves no row"),
        ({"path": "a.jsonl", "split": "train[:5]+train[7:]"}, "at most one slice"),
        ({"local": "mds", "split": "train[:5]"}, "cannot slice a stream"),
        ({"path": "a.npy", "split": "train[:5]"}, "cannot slice the token array"),
        ({"path": "a.npy", "holdout": 0.1}, "`holdout` cannot"),
    ],
)
def test_a_selection_that_cannot_be_made_is_refused(numbers, dataset, cause):
    write_rows("a.jsonl", [{"text": "3 4"}] * 9)
    np.save("a.npy", np.arange(9))
    with pytest.raises(PadlessError, match=cause):
        loader(numbers, dataset, kind="text")


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("finetuning", pairs),
        ("preference", preference_rows),
        ("text", lambda count: [{"text": row["prompt"]} for row in pairs(count)]),
    ],
)
@pytest.mark.parametrize("lazy", [False, True])
def test_a_row_keeps_its_side_of_the_holdout_as_the_file_grows(numbers, kind, make, lazy):
    def sides(rows):
        dataset = {"path": write_rows("a.jsonl", rows), "holdout": 0.25, "lazy": lazy}
        return [set(rows_of(numbers, dataset, kind=kind, evaluation=each)) for each in (False, True)]

    rows = make(200)
    trained, held = sides(rows[:120])
    assert sorted([*trained, *held]) == list(range(120))
    assert 15 < len(held) < 45
    grown = [dict(reversed(row.items())) for row in random.Random(0).sample(rows + rows[:50], 250)]
    assert [side & set(range(120)) for side in sides(grown)] == [trained, held]


def test_a_row_that_preprocessing_returns_none_for_is_left_out_and_counted(numbers):
    dataset = {"path": write_rows("a.jsonl", ROWS), "preprocessing_fn": lambda row: row if row in ROWS[5:] else None}
    assert rows_of(numbers, dataset) == list(range(5, 20))
    assert ledger(loader(numbers, dataset))["filtered_rows"] == 5


def test_sources_may_be_a_mapping_and_an_override_may_reach_into_either_form(tiny):
    sources = {name: {"path": write_rows(f"{name}.jsonl", ROWS), "weight": 1} for name in "ab"}
    listed = [{"name": name, **keys} for name, keys in sources.items()]
    for given, key in ((sources, "a"), (listed, "0")):
        path = save_yaml(run_config(tiny, {"sources": given}))
        plan = ask("plan", path, f"train_loader.dataset.sources.{key}.weight=3")
        assert [each["asked_share"] for each in plan["sources"]] == [0.75, 0.25]
    assert "too small to draw a row" in command("plan", path, "train_loader.dataset.sources.0.weight=0.001")[2]
    status, _, errors = command("plan", path, "train_loader.dataset.sources.x.weight=1")
    assert (status, "sources.x.weight" in errors) == (1, True)


def test_overlap_lists_repeated_and_leaked_rows_and_plan_warns(tiny):
    config = run_config(tiny, {"path": write_rows("a.jsonl", [*ROWS[:9], ROWS[2]])})
    held = write_rows("b.jsonl", [ROWS[15], ROWS[4], {**ROWS[5], "response": "3 3"}])
    path = save_yaml(
        {**config, "eval_loader": {"name": "padless_finetuning", "dataset": {"path": held, "max_seq_len": 64}}}
    )
    found = ask("overlap", path)
    assert [(each["row"], each["train_row"]) for each in found["repeated"]] == [(10, 3)]
    assert [(each["row"], each["train_row"], each["same"]) for each in found["leaked"]] == [
        (2, 5, "example"),
        (3, 6, "prompt"),
    ]
    assert "b.jsonl, row 3 has the prompt of a.jsonl, row 6" in command("overlap", path)[1]
    assert any("`padless overlap`" in each for each in ask("plan", path)["warnings"])


def test_an_override_follows_an_interpolation_as_under_foundry(tiny):
    config = run_config(tiny, {"path": write_rows("a.jsonl", ROWS)}, eval_loader="${train_loader}")
    override = f"eval_loader.dataset.path={write_rows('b.jsonl', ROWS[:3])}"
    assert [ask("plan", save_yaml(config), override, "--loader", role)["rows"] for role in ("train", "eval")] == [20, 3]


def test_streamed_rows_beyond_max_seq_len_are_announced_with_both_sizes_of_a_step(numbers, caplog):
    rows = [{"tokens": np.arange(3, 259)}] * 4
    loader(numbers, {"local": write_mds("mds", rows, {"tokens": "ndarray:int64"})}, kind="text")
    assert "has 1,024, where Foundry cuts each to `max_seq_len` and has 256" in caplog.text
