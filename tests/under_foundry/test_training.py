"""Training in one process, through Foundry and through plain Composer."""

import re
from pathlib import Path

import pytest
import torch
from composer import Trainer
from composer.loggers import InMemoryLogger
from composer.models import HuggingFaceModel
from llmfoundry.utils.builders import build_eval_loaders
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, BertForMaskedLM, T5Config

import padless
from helpers import ROOT, ask, command, loader, on_ranks, one_epoch, pairs, read_rows, run_config, words, write_rows
from padless import PadlessError
from padless_foundry.causal_lm import PadlessCausalLM
from padless_foundry.transform import transform
from runs import train
from tiny_models import example, gradient, loss_alone, tiny_model, with_reference


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("microbatch", [1, 2])
def test_examples_with_3_and_90_targets_give_one_gradient(numbers, ranks, microbatch):
    examples = [example([5, 6, 7, 8, 9], 2), example(list(range(10, 105)), 5)]
    path = write_rows("a.jsonl", [{"input_ids": tokens, "labels": labels} for tokens, labels in examples])
    model, reference = with_reference("llama")
    wrapped, specs = padless.CausalLM(model).train(), on_ranks(ranks, numbers, {"path": path, "max_seq_len": 96}, 2)
    parts = [part for spec in specs for batch in spec.dataloader for part in spec.split_batch(batch, microbatch)]
    weights = [specs[0].get_num_tokens_in_batch(part, "loss_generating") for part in parts]
    sum(wrapped(part).loss * weight / 93 for part, weight in zip(parts, weights, strict=True)).backward()
    loss_alone(reference, examples).backward()
    torch.testing.assert_close(gradient(model), gradient(reference))


def test_the_example_for_plain_composer_in_the_docs_runs(tiny):
    code, _ = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "composer.md").read_text(), re.DOTALL)
    write_rows("train.jsonl", pairs(20))
    scope = {}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny), scope)
    assert scope["trainer"].state.timestamp.sample == 20


def test_plain_composer_refuses_a_stock_model_on_flat_rows(numbers, tiny):
    model = HuggingFaceModel(AutoModelForCausalLM.from_pretrained(tiny), numbers)
    trainer = Trainer(
        model=model, train_dataloader=loader(numbers, {"path": write_rows("a.jsonl", pairs(4))}), max_duration="1ba"
    )
    with pytest.raises(PadlessError, match=r"padless\.CausalLM.*collator: padded"):
        trainer.fit()


def test_a_step_without_targets_logs_a_finite_loss(tiny):
    rows = [*pairs(4), *[{"prompt": "5 " * 70, "response": "6"}] * 4]
    for model, collator in (("padless_causal_lm", "padding_free"), ("hf_causal_lm", "padded")):
        config = run_config(
            tiny, {"path": write_rows("a.jsonl", rows), "lazy": True}, callbacks={"padless_monitor": {}}
        )
        config["model"]["name"], config["train_loader"]["collator"] = model, collator
        record = train(config, model)
        assert (record.losses[0] > 1, record.losses[1]) == (True, 0)
        assert record.values("padless/lost/dropped") == [0, 4 * 72]


@pytest.mark.parametrize("checkpoint", ["ep0-ba2", "ep0-ba5", "ep1-ba5", "ep1-ba7"])
def test_a_resumed_run_is_bit_identical_with_dropout(tiny, checkpoint):
    """Mid-epoch, on an epoch's last step, between epochs, and in a later epoch."""
    config = run_config(tiny, {"path": write_rows("a.jsonl", pairs(19)), "shuffle": True}, max_duration="2ep")
    config["model"]["config_overrides"] = {"attention_dropout": 0.3}
    whole = train(
        {**config, "save_folder": "saved", "save_interval": "1ep" if checkpoint == "ep1-ba5" else "1ba"}, "whole"
    )
    resumed = train({**config, "load_path": f"saved/{checkpoint}-rank0.pt"}, "resumed")
    assert resumed.losses == whole.losses[int(checkpoint[-1]) :]
    assert resumed.has_the_weights_of(whole)


def test_a_subset_of_an_epoch_resumes_to_its_end(tiny):
    config = run_config(
        tiny, {"path": write_rows("a.jsonl", pairs(40))}, max_duration="2ep", train_subset_num_batches=3
    )
    whole = train({**config, "save_folder": "saved", "save_interval": "2ba"}, "whole")
    assert train({**config, "load_path": "saved/ep0-ba2-rank0.pt"}).losses == whole.losses[2:]


def test_a_stock_checkpoint_gets_a_message_whose_remedies_work(tiny, capfd):
    dataset = {"hf_name": "json", "hf_kwargs": {"data_files": write_rows("a.jsonl", pairs(16)), "cache_dir": "hf"}}
    config = run_config(tiny, {**dataset, "split": "train", "shuffle": False, "decoder_only_format": True})
    stock = {
        "name": "finetuning",
        "num_workers": 0,
        "prefetch_factor": None,
        "persistent_workers": False,
        "drop_last": False,
    }
    train(
        {**config, "train_loader": {**config["train_loader"], **stock}, "save_folder": "saved", "max_duration": "2ba"}
    )
    config["load_path"] = "saved/latest-rank0.pt"
    with pytest.raises(PadlessError, match="stock loader"):
        train(config, "refused")
    assert list(train({**config, "load_weights_only": True}, "weights").steps) == [1, 2, 3, 4]
    assert list(train({**config, "load_ignore_keys": ["state/dataset_state"]}, "clock").steps) == [3, 4]
    assert "restored without the loader's state" in capfd.readouterr().err


def test_eval_loss_is_the_same_for_any_batch_size_packing_and_collator_and_twice(tiny):
    config = run_config(tiny, {"path": write_rows("a.jsonl", pairs(7))}, eval_first=True)
    config["optimizer"]["lr"] = 1e-30
    found = []
    for size, packing, collator in ((1, False, None), (2, True, None), (3, False, None), (3, False, "padded")):
        dataset = {"path": "a.jsonl", "max_seq_len": 64, "packing": packing, "shuffle": True}
        evaluation = {"name": "padless_finetuning", "dataset": dataset, "collator": collator, "drop_last": True}
        record = train({**config, "eval_loader": evaluation, "device_eval_batch_size": size}, f"{size}{collator}")
        found += record.values("metrics/eval/LanguageCrossEntropy")
    examples = [(f"{row['prompt']} {row['response']} 2".split(), len(row["prompt"].split())) for row in pairs(7)]
    expected = loss_alone(
        AutoModelForCausalLM.from_pretrained(tiny), [example(list(map(int, a)), b) for a, b in examples]
    )
    assert found == pytest.approx([expected.item()] * 8, rel=1e-6)


@pytest.mark.parametrize("collator", ["padding_free", "padded"])
def test_the_monitor_logs_each_source_and_saves_the_order(tiny, collator):
    rows = {"a": [{"prompt": "10 5 5", "response": "6"}] * 3, "b": [{"prompt": "11", "response": "7 8 9"}]}
    sources = [{"name": name, "path": write_rows(f"{name}.jsonl", own)} for name, own in rows.items()]
    config = run_config(
        tiny,
        {"sources": sources, "prompt_template": r"{prompt}"},
        callbacks={"padless_monitor": {}},
        save_folder="saved",
    )
    config["train_loader"]["collator"] = collator
    record = train(config)
    expected = {"tokens/real": 20, "tokens/trained": 10, "tokens/padding_avoided": 4 * 64 - 20, "rank_balance": 1}
    expected |= {"ledger/read": 20, "sources/a/tokens": 15, "sources/b/trained": 4}
    assert {name: record.values(f"padless/{name}")[0] for name in expected} == expected
    alone = loss_alone(AutoModelForCausalLM.from_pretrained(tiny), [example([11, 7, 8, 9, 2], 1)])
    assert record.values("padless/sources/b/loss") == pytest.approx([alone.item()], rel=1e-5)

    (saved,) = Path("saved").glob("padless-order-*.yaml")
    assert [each["source"] for each in ask("show", saved, "--step", 1)] == ["a", "a", "a", "b"]
    write_rows("b.jsonl", pairs(1))
    assert "data of `b`: was" in command("show", saved, "--step", 1)[2]


def test_the_monitor_saves_the_order_under_plain_composer(numbers, tiny):
    dataset = {"path": write_rows("a.jsonl", pairs(9)), "shuffle": True, "prompt_template": "{prompt} ${response}"}
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    spec, model = (
        loader(tokenizer, dataset, seed=4),
        padless.CausalLM(AutoModelForCausalLM.from_pretrained(tiny), tokenizer),
    )
    Trainer(
        model=model, train_dataloader=spec, max_duration="1ep", callbacks=padless.Monitor(), save_folder="saved"
    ).fit()
    (saved,) = Path("saved").glob("padless-order-*.yaml")
    assert ask("plan", saved)["steps"] == 3


@pytest.mark.parametrize("is_lora", [False, True])
def test_hf_checkpointer_output_loads_in_plain_transformers_and_icl_tasks_score_as_stock(tiny, is_lora):
    write_rows("icl.jsonl", [{"context": row["prompt"], "continuation": "5"} for row in pairs(5)])
    task = {"label": "task", "dataset_uri": "icl.jsonl", "num_fewshot": [0], "icl_task_type": "language_modeling"}
    config = run_config(
        tiny, {"path": write_rows("a.jsonl", [{**row, "response": "5"} for row in pairs(40)])}, icl_tasks=[task]
    )
    config["optimizer"]["lr"] = 0.03
    if is_lora:
        config["model"]["peft_config"] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4}
        config["model"]["peft_config"].update(target_modules=["q_proj", "v_proj", "down_proj"], lora_alpha=32)
    config["callbacks"] = {"hf_checkpointer": {"save_folder": "hf", "save_interval": "1ep", "precision": "float32"}}
    record = train(config)
    (folder,) = Path("hf/huggingface").iterdir()
    assert not any("padless" in path.read_text().replace(tiny, "") for path in folder.glob("*config.json"))
    saved = AutoModelForCausalLM.from_pretrained(folder)
    right = [
        saved(torch.tensor([list(map(int, row["prompt"].split()))])).logits[0, -1].argmax() == 5 for row in pairs(5)
    ]
    assert record.values("metrics/task/0-shot/InContextLearningLMAccuracy") == pytest.approx([int(sum(right)) / 5])
    assert any(right)


def test_t5_trains_through_foundry(numbers):
    T5Config(
        vocab_size=512, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=2
    ).save_pretrained("t5")
    numbers.save_pretrained("t5")
    config = run_config("t5", {"path": write_rows("a.jsonl", pairs(6)), "decoder_only_format": False})
    config["model"].update(name="hf_t5", pretrained=False)
    config["train_loader"]["collator"] = "padded"
    config["callbacks"] = {
        "padless_generation_eval": {
            "dataset": {"path": "a.jsonl"},
            "metrics": ["loss", "token_f1"],
            "max_new_tokens": 3,
        }
    }
    record = train(config)
    assert record.totals["tokens"] == sum(len(words(row.values()).split()) + 1 for row in pairs(6))
    assert len(read_rows("predictions/eval-step2.jsonl")) == 6


def test_a_masked_language_model_trains_under_plain_composer():
    tokenizer = AutoTokenizer.from_pretrained("bert-base-uncased")
    path = write_rows("a.jsonl", [{"text": f"row {row} " + "is about the sea . " * (1 + row % 9)} for row in range(64)])
    spec = loader(tokenizer, {"path": path, "mlm_probability": 0.15}, 32, kind="text", collator="padded")
    first, second = (next(iter(list(spec.dataloader))) for _ in range(2))
    is_target = first["labels"] != -100
    assert 0.1 < is_target.sum() / first["attention_mask"].sum() < 0.2
    assert 0.7 < (first["input_ids"][is_target] == tokenizer.mask_token_id).float().mean() < 0.9
    assert not set(first["labels"][is_target].tolist()) & set(tokenizer.all_special_ids)
    assert not torch.equal(first["labels"], second["labels"])

    model = BertForMaskedLM(
        BertConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    )
    logger = InMemoryLogger()
    trainer = Trainer(
        model=HuggingFaceModel(model, tokenizer), train_dataloader=spec, max_duration="1ep", loggers=logger
    )
    trainer.fit()
    assert trainer.state.timestamp.token == sum(len(tokenizer(row["text"])["input_ids"]) for row in read_rows(path))
    assert 9 < logger.most_recent_values["loss/train/total"] < 11


def test_a_sharded_stock_checkpoint_gets_the_same_message(tiny):
    torch.distributed.checkpoint.save({"state": {"dataset_state": {"train": None}}}, checkpoint_id="sharded")
    with pytest.raises(PadlessError, match="stock loader"):
        train(run_config(tiny, {"path": "a.jsonl"}, load_path="sharded"))


def test_plain_composer_resumes_bit_identically_with_dropout(numbers):
    def run(**keys):
        model = padless.CausalLM(tiny_model("llama", attention_dropout=0.3))
        spec = loader(numbers, {"path": write_rows("a.jsonl", pairs(16)), "shuffle": True})
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        Trainer(model=model, train_dataloader=spec, optimizers=optimizer, max_duration="1ep", seed=1, **keys).fit()
        return torch.cat([each.flatten() for each in model.parameters()])

    assert torch.equal(run(save_folder="saved", save_interval="2ba"), run(load_path="saved/ep0-ba2-rank0.pt"))


def test_foundrys_eval_command_scores_every_row_in_spite_of_drop_last(numbers):
    dataset = {"path": write_rows("a.jsonl", pairs(5)), "max_seq_len": 64}
    (evaluator,) = build_eval_loaders({"name": "padless_finetuning", "dataset": dataset, "drop_last": True}, numbers, 2)
    assert len(one_epoch(evaluator.dataloader)) == 5


def test_tensor_parallelism_without_replication_is_refused_before_anything_loads(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    config = run_config("none", {"path": "a.jsonl"}, tp_config={"strategy": "ffn", "tensor_parallel_degree": 2})
    with pytest.raises(PadlessError, match=r"`train_loader.dataset.replication` is 1. Set it to 2"):
        transform(config)
    config["train_loader"]["dataset"]["replication"] = 2
    assert transform(config) is config


def test_the_attention_that_the_yaml_names_is_kept(tiny, numbers):
    assert PadlessCausalLM(numbers, tiny, attn_implementation="sdpa").config._attn_implementation == "sdpa"
