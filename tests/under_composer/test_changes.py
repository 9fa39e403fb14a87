"""Changes of course under Composer's clock, and the losses that the monitor keeps."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from composer import Trainer
from pyarrow import parquet
from transformers import AutoModelForCausalLM

import padless
from helpers import ROOT, ask, command, loader, pairs, run_config, save_yaml, words, write_rows
from padless.__main__ import main
from pair_helpers import preference_rows
from runs import train_plain
from tiny_models import tiny_model

SGD = {"name": "recorder:Sgd", "lr": 0.0}


def shown(path, step, *more):
    entries = ask("show", path, "--step", step, *more, main=main)
    return sorted([int(word) if word.isdigit() else 2 for word in each["text"].split()] for each in entries)


@pytest.mark.parametrize(("batch", "steps"), [(8, 4 + 1 + 3), (2, 4 + 4 + 12)])
def test_epochs_and_the_schedule_end_with_the_data_after_another_batch_size(tiny, batch, steps):
    dataset = {"path": write_rows("a.jsonl", pairs(24)), "shuffle": True, "on_change": "continue"}
    config = run_config(tiny, dataset, max_duration="2ep", save_folder="saved", save_interval="4ba", run_name="run")
    config["scheduler"] = {"name": "linear_decay_with_warmup", "t_warmup": "0ba"}
    config["callbacks"] = {"padless_monitor": {}, "lr_monitor": {}}
    first = train_plain(config, "first")
    config.update(global_train_batch_size=batch, load_path="saved/ep0-ba4-rank0.pt", save_overwrite=True)
    second = train_plain(config, "second")
    fed = {**dict(list(first.steps.items())[:4]), **second.steps}
    assert (list(fed), second.totals["samples"]) == (list(range(1, steps + 1)), 48)
    assert sorted(tokens[0] for step in fed.values() for tokens in step) == sorted([*range(10, 34)] * 2)
    assert second.values("lr-DecoupledAdamW/group0")[-2:] == pytest.approx([2 * 3e-3 / steps, 3e-3 / steps])
    (order,) = Path("saved").glob("padless-order-*.yaml")
    for path, *more in ([order], ["second.yaml"], ["second.yaml", "--checkpoint", "saved/latest-rank0.pt"]):
        assert {step: shown(path, step, *more) for step in (3, 5, steps)} == {step: fed[step] for step in (3, 5, steps)}
        assert ask("plan", path, *more, main=main)["run"] == {"max_duration": "2ep", **second.totals}


def test_a_stage_at_a_fraction_of_the_run_counts_the_steps_of_a_subset(tiny):
    sources = {
        name: {"path": write_rows(f"{name}.jsonl", rows)}
        for name, rows in (("a", pairs(60)[:30]), ("b", pairs(60)[30:]))
    }
    dataset = {"sources": sources, "stages": [{"at": "0.5dur", "weights": {"a": 0, "b": 1}}]}
    record = train_plain(run_config(tiny, dataset, max_duration="3ep", train_subset_num_batches=4))
    assert [min(step)[0] >= 40 for step in record.steps.values()] == [False] * 6 + [True] * 6
    assert shown("record.yaml", 7) == record.steps[7]


@pytest.mark.parametrize("on_tokens", [True, False])
def test_a_skipped_step_leaves_the_weights_alone(numbers, on_tokens):
    model = padless.CausalLM(tiny_model("llama"))
    trainer = Trainer(
        model=model,
        train_dataloader=loader(numbers, {"path": write_rows("a.jsonl", pairs(20)), "skip_steps": [3]}),
        optimizers=torch.optim.AdamW(model.parameters(), 0.1),
        accumulate_train_batch_on_tokens=on_tokens,
        progress_bar=False,
    )
    weights = []
    for _ in range(4):
        trainer.fit(duration="1ba")
        weights.append(torch.cat([each.detach().flatten() for each in model.parameters()]))
    assert [torch.equal(weights[step], weights[step + 1]) for step in range(3)] == [False, True, False]
    assert trainer.state.timestamp.sample == 12


def keeping(tiny, dataset, **keys):
    monitor = {"padless_monitor": {"keep_losses": True}}
    return run_config(tiny, dataset, **{"callbacks": monitor, "save_folder": "saved", "run_name": "run", **keys})


def kept(folder="saved"):
    return parquet.read_table(f"{folder}/padless-losses").to_pylist()


@pytest.mark.parametrize("way", [{}, {"packing": True}, {"lazy": True}, {"collator": "padded"}], ids=str)
def test_each_rows_loss_is_that_of_the_row_alone(tiny, numbers, way):
    rows = pairs(22, 25)
    files = {"a.jsonl": rows[:9], "b.jsonl": rows[9:]}
    config = keeping(tiny, {"path": [write_rows(*each) for each in files.items()], "shuffle": True}, optimizer=SGD)
    (config["train_loader"] if "collator" in way else config["train_loader"]["dataset"]).update(way)
    record = train_plain({**config, "device_train_microbatch_size": 1})
    model = AutoModelForCausalLM.from_pretrained(tiny)
    assert len(kept()) == 22
    for each in kept():
        prompt, response = numbers(list(files[each["file"]][each["row"] - 1].values()))["input_ids"]
        tokens, labels = [*prompt, *response, 2], [-100] * len(prompt) + [*response, 2]
        assert "collator" in way or tokens in record.steps[each["step"]]
        alone = model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss.item()
        assert (each["loss"], each["trained"]) == (pytest.approx(alone, rel=1e-4), len(response) + 1)
    listed = ask("losses", "record.yaml", main=main)
    assert [each["step_loss"] for each in listed] == pytest.approx([record.losses[each["step"] - 1] for each in listed])
    assert [each["excess"] for each in listed] == sorted(
        (each["loss"] - each["step_loss"] for each in listed), reverse=True
    )


def test_losses_finds_the_odd_rows_by_source_and_step_and_draws_them(tiny):
    def rows(first):
        return [{"prompt": str(first + row), "response": words([5, 6, 7, 8])} for row in range(60)]

    odd = rows(100)
    odd[40]["response"] = words([300, 77, 412, 9])
    sources = {"_a $x$": {"path": write_rows("a.jsonl", rows(10))}, "b": {"path": write_rows("b.jsonl", odd)}}
    stages = [{"at": "20ba", "weights": {"_a $x$": 1, "b": 2}}]
    dataset = {"sources": sources, "stages": stages, "skip_steps": [2]}
    record = train_plain(keeping(tiny, dataset, optimizer={"name": "decoupled_adamw", "lr": 0.02}))
    assert record.values("padless/lost/skipped_sequences") == [4]
    worst = ask("losses", "record.yaml", "--plot", "losses.png", main=main)[0]
    assert (worst["source"], worst["file"], worst["row"], worst["text"]) == (
        "b",
        "b.jsonl",
        41,
        "140 300 77 412 9 </s>",
    )
    assert "TRAINED > 300 77 412 9" in command("losses", "record.yaml", "--step", worst["step"], main=main)[1]
    some = ask("losses", "record.yaml", "--source", "b", "--steps", "2:4", main=main)
    assert {(each["source"], each["step"]) for each in some} == {("b", 3), ("b", 4)}
    assert "Did you mean `b`" in command("losses", "record.yaml", "--source", "bb", main=main)[2]
    assert "No loss was kept" in command("losses", "record.yaml", "--step", 2, main=main)[2]
    assert "steps 21 to 30" in command("plan", "record.yaml", "--plot", "plan.svg", main=main)[1]
    assert Path("losses.png").read_bytes().startswith(b"\x89PNG")
    assert "_a $x$" in Path("plan.svg").read_text()
    assert "Cannot save the plot" in command("plan", "record.yaml", "--plot", "no/plan.png", main=main)[2]
    next(Path("saved/padless-losses").iterdir()).write_bytes(b"PAR1")
    assert "parquet is damaged" in command("losses", "record.yaml", main=main)[2]


def test_a_pair_has_one_loss(tiny):
    config = keeping(tiny, {"path": write_rows("a.jsonl", preference_rows(9))}, loader_name="padless_preference")
    config["model"]["name"] = "padless_dpo"
    record = train_plain({**config, "device_train_microbatch_size": 1})
    assert [each["row"] for each in kept()] == list(range(1, 10))
    assert sum(each["loss"] for each in kept() if each["step"] == 2) / 4 == pytest.approx(record.losses[1])
    assert [each["answer"] for each in ask("losses", "record.yaml", main=main)[0]["sequences"]] == [
        "chosen",
        "rejected",
    ]


def test_losses_in_an_object_store_hold_each_step_once_after_a_resume(tiny, s3):
    config = keeping(tiny, {"path": write_rows("a.jsonl", pairs(24))}, save_interval="2ba")
    config["callbacks"]["padless_monitor"]["save_folder"] = "s3://bucket/{run_name}"
    train_plain(config, "first")
    train_plain({**config, "load_path": "saved/ep0-ba2-rank0.pt", "save_folder": "again", "save_interval": "3ba"})
    listed = ask("losses", "record.yaml", main=main)
    assert sorted((each["step"], each["row"]) for each in listed) == [(1 + row // 4, 1 + row) for row in range(24)]


def test_an_order_file_of_version_1_still_answers(numbers):
    shutil.copytree(ROOT / "tests" / "formats" / "1", ".", dirs_exist_ok=True)
    numbers.save_pretrained("tokenizer")
    run = yaml.safe_load(Path("mixes.json").read_text())[2]
    order = {"order_version": 1, "fingerprint": yaml.safe_load(run["state"]["fingerprint"])}
    path = save_yaml(run_config("tokenizer", run["dataset"], seed=17, max_duration="3ep", variables={"padless": order}))
    for step in (1, 17, len(run["steps"])):
        assert [tokens[0] for tokens in shown(path, step)] == sorted(run["steps"][step - 1])


@pytest.mark.parametrize(("batch", "before", "after"), [(4, 2, -1), (2, 6, 6)])
def test_another_subset_leaves_the_past_as_it_was(tiny, batch, before, after):
    dataset = {"path": write_rows("a.jsonl", pairs(24)), "shuffle": True, "on_change": "continue"}
    config = keeping(tiny, dataset, max_duration="3ep", save_interval="4ba", save_overwrite=True)
    config["scheduler"] = {"name": "cosine_with_warmup", "t_warmup": "1ep", "t_max": "3ep"}
    first = train_plain({**config, "global_train_batch_size": batch, "train_subset_num_batches": before}, "first")
    checkpoint = str(next(Path("saved").glob("*-ba4-*")))
    second = train_plain({**config, "load_path": checkpoint, "train_subset_num_batches": after})
    fed = {**dict(list(first.steps.items())[:4]), **second.steps}
    assert {step: shown("record.yaml", step) for step in fed} == fed
    assert ask("plan", "record.yaml", main=main)["steps"] == len(fed)


def test_an_older_checkpoint_trims_the_losses_and_edited_data_lends_them_no_text(tiny, caplog):
    config = keeping(tiny, {"path": write_rows("a.jsonl", pairs(24))}, save_interval="2ba", save_overwrite=True)
    train_plain(config)
    for step, skipped in ((2, []), (4, [6])):
        config["train_loader"]["dataset"]["skip_steps"] = skipped
        train_plain({**config, "load_path": f"saved/ep0-ba{step}-rank0.pt", "save_interval": "1ep"})
    assert [each["row"] for each in kept()] == list(range(1, 21))
    assert shown("record.yaml", 6, "train_loader.dataset.skip_steps=[]") == []
    write_rows("a.jsonl", pairs(24)[1:])
    assert {each["text"] for each in ask("losses", "record.yaml", main=main)} == {None}
    assert "fresh start, and not that of saved/padless-order" in caplog.text
