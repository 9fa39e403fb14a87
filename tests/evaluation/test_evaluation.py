"""Evaluation by generation, and `padless score`."""

import json
import re
from pathlib import Path

import pytest
import torch
from composer import Trainer
from transformers import AutoModelForCausalLM, AutoTokenizer

import padless
from helpers import SMOLLM2, ask, pairs, read_rows, run_config, save_yaml, words, write_rows
from padless import PadlessError
from padless.evaluation.metrics import score_text, text_metrics
from runs import train
from tiny_models import example, loss_alone


def evaluate(model, dataset, **keys):
    if isinstance(model, str):
        model = padless.CausalLM(AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model))
    trainer = Trainer(model=model, seed=1)
    callback = padless.GenerationEval(dataset={"max_seq_len": 64, **dataset}, **{"max_new_tokens": 6, **keys})
    scores = callback.evaluate(trainer.state, trainer.logger)["eval"]
    return scores, read_rows(scores["predictions"])


def predictions(*arguments, **keys):
    return [line["prediction"] for line in evaluate(*arguments, **keys)[1]]


@pytest.mark.parametrize("name", [SMOLLM2, "gpt2"])
def test_batched_predictions_are_those_of_the_stock_model_one_at_a_time(name):
    prompts = [
        "The capital of France is",
        "Hi",
        "Once upon a time, in a land far, far away, there lived a",
        "1, 2, 3,",
        "def add(",
    ]
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    expected = []
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        expected.append(tokenizer.decode(tokens, skip_special_tokens=True))
    before = (tokenizer.pad_token, tokenizer.padding_side)
    path = write_rows("a.jsonl", [{"prompt": prompt, "response": "x"} for prompt in prompts])
    assert predictions(padless.CausalLM(model, tokenizer), {"path": path}, batch_size=4) == expected
    assert (tokenizer.pad_token, tokenizer.padding_side) == before


@pytest.mark.quick
@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"repetition_penalty": 2.0}, {"num_beams": 2}], ids=str)
def test_each_row_is_scored_once_and_alike_for_any_batch_size(tiny, options):
    dataset = {"path": write_rows("a.jsonl", pairs(5))}
    keys = {"metrics": ["token_f1", "loss"], "generation_kwargs": options}
    runs = [evaluate(tiny, dataset, batch_size=size, **keys) for size in (1, 2, 3, 3)]
    for scores, lines in runs:
        assert [line["row"] for line in lines] == [1, 2, 3, 4, 5]
        assert [line["prediction"] for line in lines] == [line["prediction"] for line in runs[0][1]]
        assert scores["loss"] == pytest.approx(runs[0][0]["loss"], rel=1e-6)
    assert runs[2] == runs[3]
    assert not options or [line["prediction"] for line in runs[0][1]] != predictions(tiny, dataset)


def test_loss_alone_generates_nothing_and_is_the_loss_of_training(tiny, monkeypatch):
    monkeypatch.delattr("composer.models.HuggingFaceModel.generate")
    rows = [{"prompt": "5 6", "response": "7"}, {"prompt": "8", "response": "9 10 11"}]
    scores, lines = evaluate(tiny, {"path": write_rows("a.jsonl", rows)}, metrics=["loss"])
    expected = loss_alone(
        AutoModelForCausalLM.from_pretrained(tiny), [example([5, 6, 7, 2], 2), example([8, 9, 10, 11, 2], 1)]
    )
    assert scores["loss"] == ask("score", scores["predictions"])["loss"] == pytest.approx(expected.item(), rel=1e-6)
    assert [line["prediction"] for line in lines] == [None, None]


@pytest.mark.quick
def test_a_stop_string_ends_the_answer(tiny):
    dataset = {"path": write_rows("a.jsonl", pairs(3))}
    whole = predictions(tiny, dataset)
    stop = f" {whole[0].split()[2]} "
    assert predictions(tiny, dataset, stop=stop) == [each.split(stop)[0] for each in whole]


def test_references_are_the_original_text_and_metadata_comes_back_unchanged(tiny):
    metadata = {"id": "007", "deep": {"a": [1, None, {"b": 2.5}]}, "nothing": None, "text": "é\u2028"}
    path = write_rows("a.jsonl", [{"prompt": "5", "answers": ["Unknown  Wörds", "6"], **metadata}])
    (line,) = evaluate(tiny, {"path": path, "reference_field": "answers"})[1]
    assert (line["file"], line["row"], line["prompt"]) == ("a.jsonl", 1, "5")
    assert (line["references"], line["metadata"]) == (["Unknown  Wörds", "6"], metadata)


@pytest.mark.parametrize(("field", "prompt"), [("context", "10 11 12 9"), (None, "27 28 29 9")])
def test_room_is_left_for_the_answer_and_a_shortened_prompt_is_marked(tiny, field, prompt):
    path = write_rows(
        "a.jsonl", [{"context": words(range(10, 30)), "response": "5"}, {"context": "10", "response": "5"}]
    )
    dataset = {"path": path, "prompt_template": "{context} 9", "truncate_field": field, "max_seq_len": 10}
    lines = evaluate(tiny, dataset)[1]
    assert [(line["prompt"].split(), line["prompt_truncated"]) for line in lines] == [
        (prompt.split(), True),
        (["10", "9"], False),
    ]


def test_the_prompt_of_a_chat_is_all_before_the_last_reply(smollm2):
    from tiny_models import tiny_model

    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 3, "abcde", strict=False)]
    model = padless.CausalLM(tiny_model("llama", vocab_size=len(smollm2)), smollm2)
    path = write_rows("a.jsonl", [{"messages": turns, "gold": "f"}])
    for field, count, reference in ((None, 3, "d"), ("gold", 5, "f")):
        (line,) = evaluate(model, {"path": path, "reference_field": field, "max_seq_len": 99})[1]
        assert line["prompt"] == smollm2.apply_chat_template(turns[:count], add_generation_prompt=True, tokenize=False)
        assert line["references"] == [reference]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("prediction", "references", "f1", "exact"),
    [
        ("cat cat dog", ["cat dog dog"], 2 / 3, 0),
        ("The Cat!", ["dog", "a cat"], 1, 1),
        ("the", ["an"], 1, 1),
        ("", [], 1, 1),
        ("cat", ["the"], 0, 0),
        ("", ["", "cat"], 0, 0),
        ("cat", ["", "cat sat"], 2 / 3, 0),
    ],
)
def test_f1_and_exact_match_follow_squad_2(prediction, references, f1, exact):
    scores = score_text(text_metrics(["token_f1", "exact_match"]), prediction, references, None)
    assert scores == pytest.approx({"token_f1": f1, "exact_match": exact})


def test_score_takes_a_pattern_groups_and_rouge():
    lines = [
        {"prediction": "3 and 4 is 7", "references": ["so #### 7"], "metadata": {"kind": "sum"}},
        {"prediction": "один два три", "references": ["один три 9"], "metadata": {"kind": None}},
    ]
    scores = ask("score", write_rows("p.jsonl", lines), "--answer-pattern", r"\d+", "--group-by", "kind")
    assert (scores["exact_match"], scores["groups"]["sum"]["token_f1"], scores["groups"]["null"]["token_f1"]) == (
        0.5,
        1,
        0,
    )
    assert ask("score", "p.jsonl", "--metrics", "rouge_l")["rouge_l"] == pytest.approx((2 / 7 + 2 / 3) / 2)


def length(prediction, references):
    return len(prediction)


def test_another_package_adds_a_metric(tmp_path, monkeypatch):
    info = tmp_path / "other-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: other\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[padless_metrics]\nlength = {__name__}:length\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert (
        ask("score", write_rows("p.jsonl", [{"prediction": "abc", "references": []}]), "--metrics", "length")["length"]
        == 3
    )


@pytest.fixture
def config(tiny):
    rows = [{"q": str(10 + row), "a": f"5 {6 + row % 2}", "kind": row % 2} for row in range(20)]
    dataset = {"path": write_rows("a.jsonl", rows), "prompt_template": "{q} 9", "response_template": "{a}"}
    config = run_config(tiny, dataset, eval_interval="2ba")
    config["model"]["config_overrides"] = {"attention_dropout": 0.2}
    config["optimizer"]["lr"] = 0.03
    return config


def evaluating(config, **keys):
    return {
        **config,
        "callbacks": {"padless_generation_eval": {"dataset": {"path": "a.jsonl"}, "max_new_tokens": 3, **keys}},
    }


@pytest.mark.quick
def test_a_run_evaluates_at_its_interval_and_end_and_trains_as_without(config):
    sets = {
        "all": {"path": "a.jsonl", "group_by": "kind"},
        "other": {"path": write_rows("b.jsonl", pairs(3)), "prompt_template": None},
    }
    keys = {"dataset": None, "datasets": sets, "generation_kwargs": {"do_sample": True}, "eval_first": True}
    record = train(evaluating(config, **keys))
    assert sorted(path.name for path in Path("predictions").iterdir()) == [
        f"{n}-step{s}.jsonl" for n in sets for s in (0, 2, 4, 5)
    ]
    assert read_rows("predictions/all-step5.jsonl")[0]["prompt"] == "10 9"
    scores = ask("score", "predictions/all-step5.jsonl", "--group-by", "kind")
    assert 0 < scores["token_f1"] == record.metric("metrics/generation/all/token_f1")[5]
    assert scores["groups"]["1"]["token_f1"] == record.metric("metrics/generation/all/kind=1/token_f1")[5]
    assert record.has_the_weights_of(train(config, "without"))


def test_eval_first_of_a_run_that_evaluates_only_by_generation(config):
    train({**evaluating(config), "eval_first": True})
    assert Path("predictions/eval-step0.jsonl").exists()


@pytest.mark.parametrize("is_lora", [False, True])
def test_a_saved_checkpoint_gives_the_file_that_its_run_wrote(config, is_lora):
    if is_lora:
        config["model"]["peft_config"] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4}
    config = evaluating(config, interval="1ep", metrics=["token_f1", "loss"])
    config["callbacks"]["hf_checkpointer"] = {"save_folder": "hf", "save_interval": "1ep", "precision": "float32"}
    train({**config, "save_folder": "saved"})
    expected = read_rows("predictions/eval-step5.jsonl")
    for checkpoint, name in (("saved/latest-rank0.pt", "step5"), ("hf/huggingface/ba5", "ba5-[0-9a-f]{6}")):
        result = ask(
            "evaluate",
            save_yaml(config),
            "--checkpoint",
            checkpoint,
            "callbacks.padless_generation_eval.output_dir=again",
        )
        assert re.fullmatch(rf"again/eval-{name}\.jsonl", result["eval"]["predictions"])
        for found, line in zip(read_rows(result["eval"]["predictions"]), expected, strict=True):
            assert (found["prediction"], found["scores"]) == (
                line["prediction"],
                pytest.approx(line["scores"], rel=1e-4),
            )


def test_predictions_and_the_order_are_uploaded(config, s3):
    config = evaluating(config, output_dir="s3://bucket/{run_name}", interval="1ep")
    config["callbacks"]["padless_monitor"] = {"save_folder": "s3://bucket/checkpoints"}
    train({**config, "run_name": "mine"})
    lines = s3.get_object(Bucket="bucket", Key="mine/eval-step5.jsonl")["Body"].read().splitlines()
    assert [json.loads(line)["row"] for line in lines] == list(range(1, 21))
    assert s3.list_objects(Bucket="bucket")["Contents"][0]["Key"].startswith("checkpoints/padless-order-")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"metrics": ["token_f2"]}, "Did you mean `token_f1`"),
        ({"max_tokens": 3}, "Did you mean `max_new_tokens`"),
        ({"generation_kwargs": {"temprature": 1}}, "Did you mean `temperature`"),
        ({"answer_pattern": "("}, "no regular expression"),
        ({"interval": "often"}, "Use a time"),
        ({"max_new_tokens": 64}, "no room for a prompt"),
        ({"group_by": "kinds"}, r"a\.jsonl, row 1: The row has no field `kinds`"),
        ({"dataset": {"path": "a.jsonl", "reference_field": "answers"}}, "row 1: The row has no field `answers`"),
    ],
)
def test_a_wrong_name_fails_before_the_first_step(config, keys, cause):
    with pytest.raises(PadlessError, match=cause):
        train(evaluating(config, **keys))
    assert not any("sequences" in path.read_text() for path in Path("record").glob("rank*"))


def test_evaluating_draws_no_random_number_and_restores_the_mode(tiny):
    model = padless.CausalLM(AutoModelForCausalLM.from_pretrained(tiny), AutoTokenizer.from_pretrained(tiny)).train()
    trainer = Trainer(model=model)
    callback = padless.GenerationEval(
        dataset={"path": write_rows("a.jsonl", pairs(2)), "max_seq_len": 99}, generation_kwargs={"do_sample": True}
    )
    before = torch.get_rng_state()
    callback.evaluate(trainer.state, trainer.logger)
    assert torch.equal(before, torch.get_rng_state())
    assert all(module.training for module in model.modules())
