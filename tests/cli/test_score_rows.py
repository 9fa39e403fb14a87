"""`padless score-rows`, against each sequence run alone."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from helpers import EOS, command, read_rows, run_config, save_yaml, words, write_rows
from padless.__main__ import main

PROMPT = list(range(10, 30))
GROUPS = [{"prompt": words([*PROMPT, 40 + row]), "completions": ["5 6", words([7] * (1 + row))]} for row in range(9)]


def score(config, *options):
    status, output, errors = command("score-rows", save_yaml(config), "--output", "out.jsonl", *options, main=main)
    assert status == 0, errors
    return read_rows("out.jsonl"), output


def logprob(model, prompt, answer):
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return pytest.approx(logits.log_softmax(-1)[range(len(answer)), answer].sum().item(), rel=1e-5)


@pytest.mark.parametrize("stop", [[EOS], []])
def test_each_row_has_a_line_in_the_files_order_and_one_that_is_cut_or_dropped_says_so(tiny, stop, monkeypatch):
    monkeypatch.setattr("padless.evaluation.row_scores._ROWS_AT_ONCE", 4)
    rows = [*GROUPS, {"prompt": words([5] * 40), "completions": ["6"]}, {"prompt": "5"}]
    dataset = {"path": write_rows("a.jsonl", rows), "max_seq_len": 30, "shuffle": True, "on_bad_row": "skip"}
    config = run_config(tiny, dataset, loader_name="padless_groups")
    lines, output = score(config, *([] if stop else ["--without-stop-token"]))
    model = AutoModelForCausalLM.from_pretrained(tiny)
    for row, line in enumerate(lines[:9]):
        answers = [[5, 6, *stop], ([7] * (1 + row) + stop)[:9]]
        assert line["logprob"] == [logprob(model, [*PROMPT, 40 + row], answer) for answer in answers]
        assert line["tokens"] == list(map(len, answers))
    assert [(line["file"], line["row"]) for line in lines] == [("a.jsonl", row) for row in range(1, 12)]
    assert [line.get("fate") for line in lines] == [None] * 8 + ["truncated", "dropped", "skipped"]
    assert lines[9]["reason"] == "the prompt alone fills `max_seq_len` of 30"
    assert "Wrote the scores of 11 rows" in output
    assert not Path("cache").exists()


def test_the_eval_loader_is_scored_before_the_train_loader_and_may_be_an_array_of_tokens(tiny):
    np.save("a.npy", np.array([5, 6, EOS, 7, 8, 9, EOS], np.uint16))
    config = run_config(tiny, {"path": "absent.jsonl"})
    config["eval_loader"] = {"name": "padless_text", "dataset": {"path": "a.npy", "max_seq_len": 64}}
    model = AutoModelForCausalLM.from_pretrained(tiny)
    expected = [[logprob(model, [5], [6, EOS])], [logprob(model, [7], [8, 9, EOS])]]
    assert [line["logprob"] for line in score(config)[0]] == expected


@pytest.mark.parametrize(
    ("loader", "answers"),
    [
        ("finetuning", {"response": "5 6"}),
        ("preference", {"chosen": "5 6", "rejected": "7"}),
        ("groups", {"completions": ["5 6", "7", "8"]}),
    ],
)
def test_a_reward_model_scores_single_answers_pairs_and_groups(tiny, loader, answers):
    model = AutoModelForSequenceClassification.from_pretrained(tiny, num_labels=1)
    model.save_pretrained("reward")
    path = write_rows("a.jsonl", [{"prompt": words(PROMPT), **answers}])
    config = run_config(tiny, {"path": path}, loader_name=f"padless_{loader}")
    config["model"]["name"] = "padless_reward"
    ((line,), _) = score(config, "--checkpoint", "reward")
    expected = [model(torch.tensor([[*PROMPT, *answer, EOS]])).logits.item() for answer in ([5, 6], [7], [8])]
    count = {"finetuning": 1, "preference": 2, "groups": 3}[loader]
    assert line == {"file": "a.jsonl", "row": 1, "reward": pytest.approx(expected[:count], abs=1e-5)}
    status, _, errors = command("score-rows", "run.yaml", "--output", "other.jsonl", main=main)
    assert (status, "has no trained score" in errors, Path("other.jsonl").exists()) == (1, True, False)


def test_neither_the_data_nor_an_earlier_output_is_lost(tiny):
    config = save_yaml(run_config(tiny, {"path": write_rows("a.jsonl", [*GROUPS, {}])}, loader_name="padless_groups"))
    Path("out.jsonl").write_text("earlier")
    for output, message in (("a.jsonl", "which is being read"), ("out.jsonl", "a.jsonl, row 10")):
        status, _, errors = command("score-rows", config, "--output", output, main=main)
        assert (status, message in errors) == (1, True), errors
    assert (Path("out.jsonl").read_text(), len(read_rows("a.jsonl"))) == ("earlier", 10)


@pytest.mark.once
def test_two_ranks_write_what_one_does(tiny):
    alone, _ = score(run_config(tiny, {"path": write_rows("a.jsonl", GROUPS)}, loader_name="padless_groups"))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    arguments = ["-m", "padless", "score-rows", "run.yaml", "--output", "two.jsonl"]
    subprocess.run([*launcher, "--rdzv-endpoint=127.0.0.1:0", *arguments], check=True)
    assert read_rows("two.jsonl") == [{**line, "logprob": pytest.approx(line["logprob"], rel=1e-5)} for line in alone]
