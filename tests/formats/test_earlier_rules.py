"""A checkpoint of earlier rules for tokens resumes with its own holdout, and stops if its tokens differ."""

import json
from pathlib import Path

import pytest
from earlier_runs import CASES, ROWS, rows_in, steps_of
from pins import read_pin

import padless
from helpers import ask, run_config, save_yaml, write_rows
from padless.__main__ import main
from padless.batching import earlier_rules

pytestmark = pytest.mark.quick


def pinned(case):
    return read_pin("e860d4b/rules.json")[case]


@pytest.mark.parametrize("case", ["holdout", "lazy holdout", "packed stream with holdout"])
def test_a_checkpoint_keeps_its_holdout_and_so_does_its_evaluation(numbers, case):
    pin, is_stream = pinned(case), "stream" in case
    opened_before = None if is_stream else steps_of(numbers, case, evaluation=True)  # Streaming opens a folder once.
    steps = steps_of(numbers, case)
    assert opened_before is None or rows_in(opened_before) != pin["aside"]
    steps.load_state_dict(pin["state"])
    later_state = steps.state_dict()
    assert rows_in(steps) == pin["rest"]
    if not is_stream:
        assert rows_in(opened_before) == rows_in(steps_of(numbers, case, evaluation=True)) == pin["aside"]
        resumed_again = steps_of(numbers, case)
        resumed_again.load_state_dict(later_state)
        assert rows_in(resumed_again) == pin["rest"]


def test_the_commands_answer_with_a_checkpoints_holdout(tiny):
    pin = pinned("holdout")
    Path("state.json").write_text(json.dumps(pin["state"]))
    dataset = {"path": write_rows("a.jsonl", ROWS), "max_seq_len": 48, "holdout": 0.3}
    entries = ask("show", save_yaml(run_config(tiny, dataset)), "--step", 2, "--checkpoint", "state.json", main=main)
    assert [entry["row"] + 9 for entry in entries] == pin["rest"][:4]


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("corrected")])
def test_a_checkpoint_whose_tokens_change_stops_with_the_cause(numbers, case):
    with pytest.raises(padless.PadlessError, match=r"(?s)a pair's `margin` is read.*on_change: continue"):
        steps_of(numbers, case).load_state_dict(pinned(case)["state"])


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("corrected")])
def test_it_goes_on_when_told_to_and_loses_no_row(numbers, case):
    steps = steps_of(numbers, case, dataset={"on_change": "continue"})
    steps.load_state_dict(pinned(case)["state"])
    rest = rows_in(steps)
    if case in ("corrected, lazy", "corrected, streamed"):
        assert rest == pinned(case)["rest"]
    else:
        assert sorted(rest[::2]) == list(range(10, 40))


@pytest.mark.parametrize("case", ["corrected", "corrected, lazy", "corrected, packed stream"])
def test_it_resumes_as_before_once_its_tokens_are_as_before(numbers, case):
    steps = steps_of(numbers, case, dataset={"ignore_fields": ["margin"]})
    steps.load_state_dict(pinned(case)["state"])
    assert rows_in(steps) == pinned(case)["rest"]


def test_a_large_lazy_corpus_stops_at_the_first_corrected_row_even_after_another_resume(numbers, monkeypatch):
    monkeypatch.setattr(earlier_rules, "_MOST_ROWS_READ_WHOLE", 10)
    monkeypatch.setattr("padless.data.concat._INDICES_IN_A_SCAN", 10)
    steps, again, seen = steps_of(numbers, "corrected, lazy"), steps_of(numbers, "corrected, lazy"), []
    steps.load_state_dict(pinned("corrected, lazy")["state"])
    again.load_state_dict(steps.state_dict())
    with pytest.raises(padless.PadlessError, match=r"(?s)a pair's `margin` is read.*on_change: continue"):
        for step in again:
            seen += rows_in([step])
    assert seen == pinned("corrected, lazy")["rest"][:40]
