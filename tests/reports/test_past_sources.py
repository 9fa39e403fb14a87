"""What the commands say of a run that has lost a source."""

import json
from pathlib import Path

import padless
from helpers import ask, pairs, run_config, save_yaml, write_rows
from padless.__main__ import main


def test_plan_counts_the_present_sources_and_show_still_has_the_past_one(numbers, tiny):
    sources = {"a": {"path": write_rows("a.jsonl", pairs(9))}, "b": {"path": write_rows("b.jsonl", pairs(14, seed=1))}}
    steps = padless.Steps("finetuning", numbers, {"sources": sources, "max_seq_len": 64}, global_batch_size=4)
    list(next(iter(steps)))
    Path("state.json").write_text(json.dumps(steps.state_dict()))
    config = save_yaml(run_config(tiny, {"sources": {"b": sources["b"]}, "on_change": "continue"}))
    plan = ask("plan", config, "--checkpoint", "state.json", main=main)
    assert (plan["rows"], [source["name"] for source in plan["sources"]]) == (14, ["b"])
    shown = ask("show", config, "--step", 1, "--checkpoint", "state.json", main=main)
    assert [entry["source"] for entry in shown] == ["a"] * 4
