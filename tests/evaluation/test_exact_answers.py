"""Wrong answers do not score, and cut prompts are counted."""

import pytest

from helpers import ask, command, pairs, read_rows, run_config, save_yaml, words, write_rows
from padless.__main__ import main
from padless.evaluation.metrics import score_text, text_metrics

DIFFERENT = [
    *[("-7", "7"), ("3.25", "325"), ("3/4", "34"), ("3/4", "3.4"), (".5", "5"), ("1,5", "15"), ("4-6", "46")],
    *[("-$8", "$8"), ("1e-3", "1e3"), ("2^-1", "2^1"), ("9:30", "930"), ("x = -2", "x = 2"), ("", "A")],
    (r"-\frac{1}{3}", r"\frac{1}{3}"),
]
SAME = [("7.", "7"), ("12,000", "12000"), ("$8", "8"), ("The B-52!", "b52"), ("-3.5", "(-3.5)"), ("a", "A")]


@pytest.mark.parametrize(("first", "second"), DIFFERENT + SAME)
def test_exact_match_needs_the_same_numbers_and_token_f1_does_not(first, second):
    expected = {"token_f1": 1, "exact_match": (first, second) in SAME}
    metrics = text_metrics(expected)
    assert score_text(metrics, first, [second], None) == score_text(metrics, second, [first], None) == expected


@pytest.mark.parametrize("reference", ["A", "B", ""])
def test_an_answer_without_a_match_scores_nothing(reference):
    metrics = text_metrics(["token_f1", "exact_match", "rouge_l"])
    assert set(score_text(metrics, "no idea", [reference], "[A-D]").values()) == {0}
    assert score_text(metrics, "so A", [reference], "[A-D]")["exact_match"] == (reference == "A")


def test_evaluate_reports_cut_prompts_and_replaces_only_its_own_answers(tiny):
    rows = [{**row, "kind": "short"} for row in pairs(3)]
    rows.append({"prompt": words([9] * 80), "response": "5", "kind": "long"})
    keys = {"dataset": {"path": write_rows("a.jsonl", rows)}, "max_new_tokens": 3, "group_by": "kind"}
    path = save_yaml(run_config(tiny, {"path": "a.jsonl"}, callbacks={"padless_generation_eval": keys}))
    scores = ask("evaluate", path, main=main)["eval"]
    assert (scores["prompt_truncated"], scores["groups"]["long"]["prompt_truncated"]) == (0.25, 1)
    assert ask("score", scores["predictions"], main=main)["prompt_truncated"] == 0.25
    first = read_rows(scores["predictions"])
    assert ask("evaluate", path, main=main)["eval"] == scores

    another = "evaluate", path, "model.pretrained=false"
    status, _, errors = command(*another, main=main)
    assert status != 0
    assert "`padless_generation_eval.overwrite: true`" in errors
    assert read_rows(scores["predictions"]) == first
    ask(*another, "callbacks.padless_generation_eval.overwrite=true", main=main)
    assert read_rows(scores["predictions"]) != first
