"""`holdout` keeps evaluation apart from training."""

from pathlib import Path

import pytest

import padless
from helpers import command, pairs, run_config, save_yaml, sequences, write_rows
from padless.__main__ import main
from padless.util.extensions import is_installed

pytestmark = pytest.mark.quick

ROWS = pairs(40)


def first_tokens(tokenizer, dataset, kind="finetuning", **keys):
    steps = padless.Steps(kind, tokenizer, {"max_seq_len": 64, "holdout": 0.3, **dataset}, global_batch_size=8, **keys)
    return {tokens[0] for step in steps for microbatch in step for tokens in sequences(microbatch)}


def as_chat(row, copy):
    turns = [("user", row["prompt"]), ("assistant", row["response"])]
    return {"messages": [{"role": role, "content": text, "id": f"{role}-{copy}"} for role, text in turns]}


TEMPLATE = "{% for m in messages %}{{ m.content }} </s> {% endfor %}"
LAYOUTS = {
    "prompt and response": ("finetuning", lambda row, copy: row, {}),
    "lazy": ("finetuning", lambda row, copy: row, {"lazy": True}),
    "templates": (
        "finetuning",
        lambda row, copy: {"q": row["prompt"], "meta": {"a": row["response"], "seen": copy}},
        {"prompt_template": "{q}", "response_template": "{meta.a}"},
    ),
    "preprocessing": (
        "finetuning",
        lambda row, copy: {"q": row["prompt"], "a": row["response"]},
        {"preprocessing_fn": lambda row: {"prompt": row["q"], "response": row["a"]}},
    ),
    "chat": ("finetuning", as_chat, {"chat_template": TEMPLATE}),
    "text": ("text", lambda row, copy: {"text": row["prompt"]}, {}),
    "pair": ("preference", lambda row, copy: {"prompt": row["prompt"], "chosen": "5", "rejected": "6"}, {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_example_under_two_ids_falls_on_one_side(numbers, layout):
    kind, reshape, keys = LAYOUTS[layout]
    rows = [{**reshape(row, copy), "id": f"{copy}-{n}"} for copy in (0, 1) for n, row in enumerate(ROWS)]
    dataset = {"path": write_rows("a.jsonl", rows), **keys}
    trained, evaluated = (first_tokens(numbers, dataset, kind, evaluation=side) for side in (False, True))
    assert not trained & evaluated
    assert trained | evaluated == set(range(10, 50))
    assert 4 < len(evaluated) < 20


def test_rows_with_the_same_named_field_fall_on_one_side(numbers):
    rows = [{**row, "story": n % 10} for n, row in enumerate(ROWS)]
    evaluated = first_tokens(numbers, {"path": write_rows("a.jsonl", rows), "holdout_by": ["story"]}, evaluation=True)
    stories = {token % 10 for token in evaluated}
    assert evaluated == {token for token in range(10, 50) if token % 10 in stories} != set()


MISMATCHES = [
    ({"holdout": 0.3}, {}, "only training has `holdout`"),
    ({}, {"holdout": 0.3}, "only evaluation has `holdout`"),
    ({"holdout": 0.2}, {"holdout": 0.3}, "larger than that of training"),
    ({"holdout": 0.3}, {"holdout": 0.3, "response_template": "{prompt}"}, "hash different fields"),
]


def config_with(model, training, evaluation, **keys):
    dataset = {"path": write_rows("a.jsonl", ROWS), "max_seq_len": 64}
    eval_loader = {"name": "padless_finetuning", "dataset": {**dataset, "path": "./a.jsonl", **evaluation}}
    return run_config(model, {**dataset, **training}, eval_loader=eval_loader, **keys)


@pytest.mark.parametrize(("training", "evaluation", "cause"), MISMATCHES)
def test_plan_refuses_an_eval_loader_that_would_read_training_rows(tiny, training, evaluation, cause):
    status, _, errors = command("plan", save_yaml(config_with(tiny, training, evaluation)), main=main)
    assert status == 1
    assert cause in errors


@pytest.mark.skipif(not is_installed("composer"), reason="needs Composer")
@pytest.mark.parametrize("by", ["loader", "set"])
def test_a_run_refuses_an_evaluation_that_would_read_training_rows(tiny, by):
    config = config_with(tiny, {"holdout": 0.3}, {}, save_folder="saved", save_interval="1ba")
    if by == "set":
        config["callbacks"] = {"padless_generation_eval": {"dataset": config.pop("eval_loader")["dataset"]}}
    status, _, errors = command("train", save_yaml(config), main=main)
    assert status == 1
    assert "only training has `holdout`" in errors
    assert not list(Path().glob("saved/*.pt"))


def test_slices_that_do_not_meet_need_no_matching_holdout(tiny):
    config = config_with(tiny, {"holdout": 0.3, "split": "train[:30]"}, {"split": "train[30:]"})
    assert command("plan", save_yaml(config), main=main)[0] == 0
