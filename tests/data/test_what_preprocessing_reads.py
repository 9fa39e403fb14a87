"""An edit to a file that `preprocessing_fn` reads rebuilds the store, and rows that lazy data loses are counted."""

import sys
from pathlib import Path

import pytest

import padless
from helpers import pairs, sequences, words, write_rows

pytestmark = pytest.mark.quick

KEEP = "def keep(row):\n    return None if row['prompt'].split()[0] in {} else row\n"
READ = "set(open('blocked.txt').read().split())"
MODULES = {
    "at import": f"BLOCKED = {READ}\n" + KEEP.format("BLOCKED"),
    "in each call": KEEP.format(READ),
    "once": f"import functools\n@functools.cache\ndef blocked():\n    return {READ}\n" + KEEP.format("blocked()"),
    "in a helper, at import": f"BLOCKED = {READ}\ndef blocked():\n    return BLOCKED\n" + KEEP.format("blocked()"),
}


@pytest.mark.parametrize("how", MODULES)
def test_an_edited_block_list_takes_effect(numbers, monkeypatch, tmp_path, how):
    monkeypatch.syspath_prepend(tmp_path)
    Path("filters.py").write_text(MODULES[how])
    dataset = {"path": write_rows("a.jsonl", pairs(4)), "max_seq_len": 64, "preprocessing_fn": "filters:keep"}

    def trained(blocked):
        Path("blocked.txt").write_text(blocked)
        sys.modules.pop("filters", None)  # As in a new process.
        ((batch,),) = padless.Steps("finetuning", numbers, dataset, global_batch_size=4)
        return [tokens[0] for tokens in sequences(batch)]

    assert [trained(blocked) for blocked in ("10", "11 12", "13", "10", "13")] == [
        [11, 12, 13],
        [10, 13],
        [10, 11, 12],
        [11, 12, 13],
        [10, 11, 12],
    ]
    assert sum(path.is_dir() for path in Path("cache/stores").iterdir()) == 3


def test_lazy_data_counts_the_rows_that_it_drops_and_cuts(numbers, caplog):
    rows = [*pairs(6, 3), {"prompt": "5", "response": ""}, {"prompt": "5", "response": words([6] * 20)}]
    dataset = {"path": write_rows("a.jsonl", rows), "max_seq_len": 12, "lazy": True}
    assert len(list(padless.Steps("finetuning", numbers, dataset, global_batch_size=2))) == 4
    assert "on this rank: 1 of 8 rows was dropped, and 1 of 8 rows was truncated, losing 11 tokens" in caplog.text
