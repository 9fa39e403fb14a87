"""`padless prepare`, `plan`, `show` and `find`."""

import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ask, command, pairs, run_config, save_yaml, words, write_mds, write_rows
from runs import train

pytestmark = pytest.mark.quick


def as_tokens(entries):
    return sorted([2 if word == "</s>" else int(word) for word in each["text"].split()] for each in entries)


def place(entry):
    return tuple(entry[key] for key in ("step", "epoch", "file", "row", "start", "end"))


def documents():
    return [{"text": words([10 + row] + [5] * (row * 13 % 90))} for row in range(19)]


CASES = {
    "unpacked": (lambda: {"path": write_rows("a.jsonl", pairs(21))}, "padless_finetuning", "2ep"),
    "packed": (lambda: {"path": write_rows("a.jsonl", pairs(50)), "packing": True}, "padless_finetuning", "1300tok"),
    "split": (lambda: {"path": write_rows("a.jsonl", documents()), "packing": True}, "padless_text", "40sp"),
    "lazy": (lambda: {"path": write_rows("a.jsonl", documents()), "lazy": True}, "padless_text", "7ba"),
    "stream": (
        lambda: {"local": write_mds("mds", documents(), {"text": "str"}, size_limit=700)},
        "padless_text",
        "30sp",
    ),
    "packed stream": (
        lambda: {"local": write_mds("mds", documents(), {"text": "str"}, size_limit=900), "packing": True},
        "padless_text",
        "2ep",
    ),
    "mix": (
        lambda: {
            "sources": [
                {"name": n, "path": write_rows(f"{n}.jsonl", pairs(9, seed=w)), "weight": w}
                for n, w in (("a", 1), ("b", 3))
            ]
        },
        "padless_finetuning",
        "400tok",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_show_is_what_the_trainer_got_find_is_its_inverse_and_plan_is_composers_count(tiny, case):
    dataset, name, duration = CASES[case]
    config = run_config(tiny, {**dataset(), "shuffle": True}, loader_name=name, max_duration=duration)
    config["scheduler"]["t_warmup"] = "0" + duration.lstrip("0123456789")
    record, path = train(config), save_yaml(config)
    assert ask("plan", path)["run"] == {"max_duration": duration, **record.totals}
    shown = {step: ask("show", path, "--step", step) for step in record.steps}
    assert {step: as_tokens(entries) for step, entries in shown.items()} == record.steps
    entries = [entry for each in shown.values() for entry in each]
    for file, row in sorted({(entry["file"], entry["row"]) for entry in entries})[::4]:
        expected = sorted(place(each) for each in entries if (each["file"], each["row"]) == (file, row))
        assert sorted(map(place, ask("find", path, "--file", file, "--row", row))) == expected


@pytest.mark.parametrize("keys", [{"drop_last": True}, {"collator": "padded", "token_counter": "all"}, {}], ids=str)
def test_plan_counts_as_composer_does_with_leftovers_padding_and_a_subset(tiny, keys):
    config = run_config(tiny, {"path": write_rows("a.jsonl", pairs(21)), "shuffle": True}, max_duration="2ep")
    config["train_loader"].update(keys)
    config["train_subset_num_batches"] = -1 if keys else 3
    assert ask("plan", save_yaml(config))["run"] == {"max_duration": "2ep", **train(config).totals}


@pytest.fixture
def lossy(tiny):
    rows = [
        {"prompt": "5 6", "response": "7"},
        {"prompt": words([8] * 6), "response": "9 9 9 300"},
        {"prompt": words([8] * 9), "response": "9"},
        {"prompt": "5"},
    ]
    return save_yaml(run_config(tiny, {"path": write_rows("a.jsonl", rows), "max_seq_len": 8, "on_bad_row": "skip"}))


def test_plan_has_the_ledger_and_lists_the_rows_that_lost_tokens(lossy):
    plan = ask("plan", lossy, "--world-size", 2)
    assert plan["tokens"] == {"read": 26, "trained": 4, "context": 8, "truncated": 3, "dropped": 11}
    assert (plan["examples"], plan["steps_per_epoch"], plan["fill"]) == (2, 1, 12 / 16)
    assert plan["stock_padding"]["default"] == 4
    assert plan["rank_balance"] == pytest.approx(6 / 8, rel=0.005)
    assert [(each["row"], each["fate"]) for each in plan["listed_rows"]] == [
        (2, "truncated"),
        (3, "dropped"),
        (4, "skipped"),
    ]
    text = command("plan", lossy)[1]
    assert "a.jsonl, row 3: dropped: the prompt alone fills" in text
    assert "Warning: In a.jsonl, 1 of 4 rows was truncated" in text
    assert "####" in text


def test_plan_warns_of_an_eos_that_is_never_trained(tiny):
    path = write_rows("a.jsonl", [{"prompt": "5", "response": words([6] * 70)}])
    assert any(
        "EOS is never trained" in each for each in ask("plan", save_yaml(run_config(tiny, {"path": path})))["warnings"]
    )


def test_plan_counts_the_tokens_that_the_model_computes(tiny):
    rows = [{"prompt": words([100 + row % 3] * 25 + [10 + row]), "response": "5"} for row in range(24)]
    config = run_config(tiny, {"path": write_rows("a.jsonl", rows), "shuffle": True}, callbacks={"padless_monitor": {}})
    config.update(global_train_batch_size=8)
    computed = sum(train(config).values("padless/tokens/computed"))
    assert ask("plan", save_yaml(config))["computed_tokens"] == computed < 24 * 28 * 0.7
    assert ask("plan", "run.yaml", "model.share_prefixes=false")["computed_tokens"] == 24 * 28


def test_find_by_text_looks_at_what_is_fed(lossy):
    assert [each["row"] for each in ask("find", lossy, "--text", "8 9 9", "max_duration=2ep")] == [2, 2]
    assert ask("find", lossy, "--text", "300") == []
    assert "Row 3 of a.jsonl was dropped" in command("find", lossy, "--file", Path("a.jsonl").resolve(), "--row", 3)[2]


def test_find_by_text_gives_the_pieces_that_hold_it(tiny):
    path = write_rows("a.jsonl", [{"text": words(range(100, 123))}])
    config = save_yaml(run_config(tiny, {"path": path, "max_seq_len": 8}, loader_name="padless_text"))
    assert [(each["start"], each["end"]) for each in ask("find", config, "--text", "110 111")] == [(8, 16)]
    assert [(each["start"], each["end"]) for each in ask("find", config, "--text", "115 116")] == [(8, 16), (16, 24)]


def test_show_sets_trained_text_apart_and_prints_no_escape_code(smollm2):
    path = write_rows("a.jsonl", [{"prompt": "[bold]Q\x1b[2J\r:", "response": " yes\nno"}])
    status, text, _ = command("show", save_yaml(run_config(smollm2.name_or_path, {"path": path})), "--step", 1)
    assert (status, text.split("\n")[1:4]) == (
        0,
        [r"  context | [bold]Q\x1b[2J\r:", "  TRAINED >  yes", "  TRAINED > no<|im_end|>"],
    )


def test_loader_picks_an_eval_loader_and_prepare_builds_them_all(tiny):
    config = run_config(tiny, {"path": write_rows("a.jsonl", pairs(9))}, device_eval_batch_size=3)
    config["eval_loader"] = [
        {
            "label": name,
            "name": "padless_finetuning",
            "dataset": {"path": write_rows(f"{name}.jsonl", pairs(rows)), "max_seq_len": "${max_seq_len}"},
        }
        for name, rows in (("small", 2), ("large", 7))
    ]
    assert [each["examples"] for each in ask("prepare", save_yaml(config))["stores"]] == [9, 2, 7]
    assert [each["row"] for each in ask("show", "run.yaml", "--loader", "large", "--step", 3)] == [7]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["plan", "nowhere.yaml"], "Cannot read nowhere.yaml"),
        (["plan", "run.yaml", "train_loader.dataset.pakcing=true"], "Did you mean `packing`"),
        (["plan", "run.yaml", "train_loader.dataset.path=b.jsonl"], "No file matches b.jsonl"),
        (["plan", "run.yaml", "train_loader.dataset.path=${nothing}"], "nothing"),
        (["plan", "run.yaml", "train_loader.name=finetuning"], "Set it to padless_finetuning"),
        (["plan", "run.yaml", "--loader", "eval"], "has no loader `eval`"),
        (["plan", "run.yaml", "--world-size", "3"], "cannot be divided among 3"),
        (["plan", "run.yaml", "tokenizer.name=./nowhere"], "Cannot load the tokenizer"),
        (["show", "run.yaml", "--step", "0"], "Steps count from 1"),
        (["show", "run.yaml", "--step", "2"], "The run ends at step 1"),
        (["find", "run.yaml", "--file", "b.jsonl", "--row", "1"], "does not read b.jsonl"),
        (["score", "a.jsonl"], "row 1: The row has no field `prediction`"),
    ],
)
def test_an_error_is_one_message(lossy, arguments, cause):
    status, output, errors = command(*arguments)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert cause in errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "absent"), [(["--help"], "numpy torch"), (["plan", "run.yaml"], "llmfoundry composer")]
)
def test_commands_import_only_what_they_need(lossy, arguments, absent):
    code = f"import sys; sys.modules.update(dict.fromkeys({absent.split()})); from padless_foundry.cli import main; "
    assert (
        subprocess.run([sys.executable, "-c", f"{code}sys.exit(main({arguments}))"], capture_output=True).returncode
        == 0
    )


def test_plan_says_when_grouping_by_prefix_would_pay(tiny):
    rows = [{"prompt": " ".join([str(100 + row % 12)] * 50 + [str(10 + row)]), "response": "5"} for row in range(48)]
    path = save_yaml(run_config(tiny, {"path": write_rows("a.jsonl", rows)}))
    plan, grouped = ask("plan", path), ask("plan", path, "train_loader.dataset.group_by_prefix=true")
    assert plan["computed_tokens_if_grouped"] == grouped["computed_tokens"] == 12 * (50 + 4 * 3)
    assert (["3.4 times fewer" in each for each in plan["warnings"]], grouped["warnings"]) == ([True], [])
