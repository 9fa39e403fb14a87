"""Groups, columns, rows in memory, and where a sequence came from."""

import copy
import csv
import json
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

import padless
from helpers import EOS, ask, make_number_tokenizer, run_config, save_yaml, sequences, words, write_rows
from padless import PadlessError, Steps
from padless.data.examples import tokenizer as tokenizer_module
from tiny_models import tiny_model

pytestmark = pytest.mark.quick

PROMPT = list(range(10, 20))


def microbatches(kind, tokenizer, dataset, batch_size=100, **keys):
    steps = Steps(kind, tokenizer, {"max_seq_len": 64, **dataset}, global_batch_size=batch_size, **keys)
    return [microbatch for step in steps for microbatch in step]


def targets_of(microbatch):
    return [[label for label in labels if label != -100] for labels in sequences(microbatch, "labels")]


def scores_of(microbatch):
    model = padless.FlatModel(tiny_model("llama"), objective=lambda scores: scores.logprobs.sum())
    return model(microbatch, scores_only=True)


def groups(count):
    rows = []
    for row in range(count):
        completions = [[30 + number] * (1 + (row + number) % 3) for number in range(1 + row % 4)]
        rows.append({"prompt": [100 + row, *PROMPT], "completions": completions, "id": f"r{row}"})
        rows[-1]["rewards"] = [row + number / 4 for number in range(len(completions))]
        rows[-1]["sampled"] = [[-token - index / 8 for index, token in enumerate(tokens)] for tokens in completions]
    return rows


@pytest.mark.parametrize("prompt", [PROMPT, words(PROMPT)])
def test_token_ids_are_trained_as_they_are_and_text_ends_in_eos(numbers, prompt):
    rows = [
        {"prompt": prompt, "completions": [[5, 6], [5, 6], [5], "7 8", ""]},
        {"prompt": prompt, "completions": ["7 8", "", "9"]},
    ]
    (microbatch,) = microbatches("groups", numbers, {"rows": rows})
    expected = [[5, 6], [5, 6], [5], [7, 8, EOS], [EOS], [7, 8, EOS], [EOS], [9, EOS]]
    assert targets_of(microbatch) == expected
    assert sequences(microbatch) == [PROMPT + completion for completion in expected]
    assert scores_of(microbatch).group.tolist() == [0] * 5 + [1] * 3


def test_a_chat_is_what_its_template_writes_whichever_way_a_completion_is_given(smollm2):
    chat = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Yo"},
        {"role": "user", "content": "2+2?"},
    ]
    prompt = smollm2.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt, reply = (smollm2.encode(text) for text in (prompt, "Four.<|im_end|>"))
    ways = ["Four.", [{"role": "assistant", "content": "Four."}], {"role": "assistant", "content": "Four."}, ""]
    rows = [{"prompt": chat, "completions": ways}, {"prompt": chat, "completions": [reply]}]
    (microbatch,) = microbatches("groups", smollm2, {"rows": rows, "max_seq_len": 99})
    assert targets_of(microbatch) == [reply, reply, reply, reply[-1:], reply]
    assert {tuple(tokens[: len(prompt)]) for tokens in sequences(microbatch)} == {tuple(prompt)}


@pytest.mark.parametrize("way", ["rows", "dataset", "prepared", "lazy", "packed", "mixed", "csv", "parquet"])
def test_on_any_ranks_a_group_stays_whole_with_its_columns_and_its_origin(numbers, way):
    rows, dataset = groups(9), {"columns": ["rewards", "sampled", "id"], "max_seq_len": 16, "shuffle": True}
    file = "rows" if way in ("rows", "dataset") else f"a.{way if way in ('csv', 'parquet') else 'jsonl'}"
    if way in ("rows", "dataset"):
        dataset["rows"] = rows if way == "rows" else datasets.Dataset.from_list(rows)
    elif way == "csv":
        with Path(file).open("w", newline="") as output:
            cells = [
                {**row, **{name: json.dumps(row[name]) for name in ("completions", "rewards", "sampled")}}
                for row in rows
            ]
            writer = csv.DictWriter(output, list(rows[0]))
            writer.writeheader()
            writer.writerows({**row, "prompt": words(row["prompt"])} for row in cells)
    elif way == "parquet":
        datasets.Dataset.from_list(rows).to_parquet(file)
    else:
        write_rows(file, rows)
    if way == "mixed":
        dataset["sources"] = [{"name": "data", "path": file, "repeat": 1}]
    elif file != "rows":
        dataset |= {"path": file, "lazy": way == "lazy", "packing": way == "packed"}
    seen = []
    for rank in range(2):
        for microbatch in microbatches("groups", numbers, dataset, 4, microbatch_size=1, rank=rank, world_size=2):
            origins, scores = padless.origins(microbatch), scores_of(microbatch)
            first_row = 2 if way == "csv" else 1  # A table's header is its row 1.
            own = [rows[number - first_row] for number in dict.fromkeys(origin.row for origin in origins)]
            assert {origin[:2] for origin in origins} <= {("data", file)}
            assert sequences(microbatch) == [row["prompt"] + tokens for row in own for tokens in row["completions"]]
            assert scores.columns["rewards"].tolist() == [reward for row in own for reward in row["rewards"]]
            assert list(scores.columns["id"]) == [row["id"] for row in own for _ in row["completions"]]
            assert scores.token_columns["sampled"].tolist() == [
                x for row in own for each in row["sampled"] for x in each
            ]
            seen += [row["id"] for row in own]
    assert sorted(seen) == [row["id"] for row in rows]


@pytest.mark.parametrize(
    ("kind", "row", "values", "token_values"),
    [
        ("finetuning", {"prompt": "5 6", "response": "7 8", "a": 2, "b": [1, 2, 3]}, [2], [1, 2, 3]),
        ("finetuning", {"prompt": "5 6", "response": "7 8 9 9 9", "a": [2], "b": [[1, 2, 3, 4, 5, 6]]}, [2], [1, 2, 3]),
        ("finetuning", {"input_ids": [5, 6, 7], "labels": [-100, -100, 7], "a": True, "b": [1, 2, 3]}, [True], [3]),
        (
            "preference",
            {"prompt": "5", "chosen": "6", "rejected": "7 8", "a": [1, 2], "b": [[1, 2], [3, 4, 5]]},
            [1, 2],
            [1, 2, 3, 4, 5],
        ),
        (
            "groups",
            {"prompt": [5, 6], "completions": [[7] * 5, [8]], "a": 1 << 40, "b": [[1, 2, 3, 4, 5], [6]]},
            [1 << 40] * 2,
            [1, 2, 3, 6],
        ),
        ("text", {"text": "3 4 5 6 7 8 9", "a": 0.5, "b": [3, 4, 5, 6, 7, 8, 9, 2]}, [0.5, 0.5], [4, 5, 6, 7, 9, 2]),
    ],
)
def test_every_loader_carries_columns_and_cuts_them_as_it_cuts_tokens(numbers, kind, row, values, token_values):
    dataset = {"path": write_rows("a.jsonl", [row]), "columns": ["a", "b"], "max_seq_len": 5}
    (microbatch,) = microbatches(kind, numbers, dataset)
    scores = scores_of(microbatch)
    assert (scores.columns["a"].tolist(), scores.token_columns["b"].tolist()) == (values, token_values)
    assert (list(scores.columns), "b" in scores.columns) == (["a"], False)
    with pytest.raises(PadlessError, match=r"reads `columns\['c'\]`.* List `c` under the dataset's `columns`"):
        scores.columns["c"]


def test_whole_rewards_are_floats_and_a_named_field_is_not_refused_as_unread(numbers):
    rows = [{"prompt": "5", "response": "6", "label": 0, "weight": 3}]
    scores = scores_of(*microbatches("finetuning", numbers, {"rows": rows, "columns": ["label", "weight"]}))
    assert (scores.columns["label"].dtype, scores.weights.tolist()) == (torch.float32, [1, 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"completions": None}, "no `completions`"),
        ({"completions": "7 8"}, "must be a list of one or more"),
        ({"completions": [7, 8]}, "must be a list of one or more"),
        ({"completions": [[7], []]}, "no empty list or null"),
        ({"completions": [[7], [9999]]}, "has the id 9999"),
        ({"completions": [[7], [{"role": "assistant", "content": "8"}]]}, "needs a prompt of messages"),
        ({"prompt": None}, "no `prompt`"),
        ({"rewards": [1.0]}, "is a list of 1, and the row has 2 completions"),
        ({"rewards": [1.0, float("nan")]}, "is empty or not a number"),
        ({"sampled": [[1.0, 1.0], [1.0]]}, "has 1 value for completion 2, which has 3 trained tokens"),
    ],
)
def test_a_bad_row_is_named_or_skipped(numbers, change, message):
    rows = groups(3)
    rows[1] |= change
    dataset = {"rows": rows, "columns": ["rewards", "sampled"]}
    with pytest.raises(PadlessError, match=f"rows, row 2: .*{message}"):
        microbatches("groups", numbers, dataset)
    (microbatch,) = microbatches("groups", numbers, {**dataset, "on_bad_row": "skip"})
    assert {origin.row for origin in padless.origins(microbatch)} == {1, 3}


def test_rows_in_memory_leave_no_file_stay_unchanged_and_resume_as_their_file_does(numbers):
    def in_place(row):
        row["completions"][0].append(9)
        return row

    rows = groups(6)
    given = [
        {**row, "prompt": torch.tensor(row["prompt"]), "rewards": np.array(row["rewards"])}
        for row in copy.deepcopy(rows)
    ]
    dataset = {"columns": ["rewards"], "max_seq_len": 64, "shuffle": True, "preprocessing_fn": in_place}
    in_memory = Steps("groups", numbers, {"rows": given, **dataset}, global_batch_size=2)
    list(next(iter(in_memory)))
    assert [row["completions"] for row in given] == [row["completions"] for row in rows]
    assert not list(Path().iterdir())
    from_file = Steps("groups", numbers, {"path": write_rows("a.jsonl", rows), **dataset}, global_batch_size=2)
    from_file.load_state_dict(json.loads(json.dumps(in_memory.state_dict())))
    assert [sequences(step[0]) for step in from_file] == [sequences(step[0]) for step in in_memory]
    given[0]["rewards"] += 1
    with pytest.raises(PadlessError, match="data"):
        Steps("groups", numbers, {"rows": given, **dataset}, global_batch_size=2).load_state_dict(
            from_file.state_dict()
        )


def test_a_data_sets_transform_is_applied_and_other_containers_are_refused(numbers):
    rows = datasets.Dataset.from_dict({"text": ["5 6"]})
    transformed = rows.with_transform(lambda batch: {"text": [f"{text} 7" for text in batch["text"]]})
    assert sequences(*microbatches("text", numbers, {"rows": transformed})) == [[5, 6, 7, EOS]]
    for wrong, message in (
        (datasets.DatasetDict(train=rows), "give one split"),
        (["5 6"], "row 1: The row is a str, not a dict"),
        ([], "no rows to train on"),
    ):
        with pytest.raises(PadlessError, match=message):
            microbatches("text", numbers, {"rows": wrong})


def test_the_tokenizer_is_copied_once_for_many_batches_of_rows_unless_it_changes(monkeypatch):
    tokenizer, digests = make_number_tokenizer(), []
    digest = tokenizer_module.digest
    monkeypatch.setattr(tokenizer_module, "digest", lambda value: (digests.append(1), digest(value))[1])
    for _ in range(3):
        assert sequences(*microbatches("text", tokenizer, {"rows": [{"text": "5 new"}]})) == [[5, 0, EOS]]
    assert len(digests) <= 1
    tokenizer.add_tokens(["new"])
    assert sequences(*microbatches("text", tokenizer, {"rows": [{"text": "5 new"}]})) == [[5, len(tokenizer) - 1, EOS]]


def test_plan_show_and_find_work_for_groups(tiny):
    rows = groups(6)
    config = save_yaml(run_config(tiny, {"path": write_rows("a.jsonl", rows)}, loader_name="padless_groups"))
    shown = ask("show", config, "--step", 2)
    assert [entry["row"] for entry in shown] == [5, 6, 6]
    assert {entry["step"] for entry in ask("find", config, "--row", 6)} == {2}
    assert ask("plan", config, "model.objective=math:fsum")["steps"] == 2
