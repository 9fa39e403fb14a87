"""`padless train`. These run on transformers 4.51 and on 5."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from architectures import build
from helpers import ROOT, ask, command, pairs, read_rows, run_config, save_yaml, write_rows
from padless.__main__ import main
from padless.integrations.composer.train import run
from padless.util.extensions import is_installed
from runs import launch_plain, train_plain

MLFLOW = {"save_folder": "hf", "save_interval": "1ep", "mlflow_registered_model_name": "a"}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("icl_tasks=tasks.yaml", "`icl_tasks` needs LLM Foundry. Remove it"),
        ("tp_config.strategy=ffn", "`tp_config` needs LLM Foundry"),
        ("max_duraton=1ep", "`max_duraton` is not a known key. Did you mean `max_duration`?"),
        ("model.name=padless_mpt", "`model.name: padless_mpt` needs LLM Foundry"),
        ("model.load_in_8bit=true", "`model.load_in_8bit` needs LLM Foundry"),
        ("model.pretraned=true", "Did you mean `pretrained`?"),
        ("train_loader.name=finetuning", "`train_loader.name: finetuning` needs LLM Foundry"),
        ("train_loader.dataset.shufle=true", "Did you mean `shuffle`?"),
        ("tokenizer.name=tiktoken", "`tokenizer.name: tiktoken` needs LLM Foundry"),
        ("tokenizer.padding_side=left", "`tokenizer.padding_side` is not a known key"),
        ("optimizer.name=clip_lion", "`optimizer.name: clip_lion` needs LLM Foundry"),
        ("optimizer.momentum=0.9", "unexpected keyword argument 'momentum'"),
        ("scheduler.name=cosine", "`scheduler.name: cosine` is not known"),
        ("callbacks.kill_loss_spike={}", "`callbacks.kill_loss_spike` needs LLM Foundry"),
        (f"callbacks.hf_checkpointer={MLFLOW}", "mlflow_registered_model_name"),
        ("fsdp_config.shard=true", "`fsdp_config.shard` is not a known key"),
        ("train_loader.dataset.path=none.jsonl", "No file matches none.jsonl"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_before_the_model_loads(tiny, monkeypatch, override, cause):
    monkeypatch.setattr(run, "build_model", None)
    path = save_yaml(run_config(tiny, {"path": write_rows("a.jsonl", pairs(4))}))
    status, _, errors = command("train", path, override, main=main)
    assert status == 1
    assert cause in errors


@pytest.mark.skipif(is_installed("llmfoundry"), reason="for an environment without Foundry")
def test_streams_without_streaming_and_code_for_foundry_are_refused_by_their_keys(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "streaming", None)
    path = save_yaml(run_config(tiny, {"remote": "s3://bucket/data"}))
    assert "`train_loader.dataset.remote` needs `streaming`" in command("train", path, main=main)[2]
    Path("mine.py").write_text("from llmfoundry.registry import loggers")
    assert "of `code_paths`, needs LLM Foundry" in command("train", path, "code_paths=[mine.py]", main=main)[2]


@pytest.mark.quick
def test_a_run_evaluates_autoresumes_and_saves_a_folder_with_its_weights(tiny):
    dataset = {"path": write_rows("a.jsonl", pairs(16)), "shuffle": True}
    callbacks = {
        "hf_checkpointer": {"save_folder": "hf", "save_interval": "1ep"},
        **{name: {} for name in ("speed_monitor", "lr_monitor", "padless_monitor")},
        "scheduled_gc": {"batch_interval": 3},
    }
    config = run_config(tiny, dataset, callbacks=callbacks, max_duration="6ba", eval_first=True)
    config["eval_loader"] = [{**config["train_loader"], "label": "held"}]
    config["optimizer"].update(disable_grad="embed", param_groups=[{"param_str_match": "norm", "lr": 0.1}])
    whole = train_plain(config, "whole")
    assert list(whole.metric("metrics/eval/held/TokenAccuracy")) == [0, 4, 6]
    assert whole.values("lr-DecoupledAdamW/group1")[0] == 0.1
    saved, first = (AutoModelForCausalLM.from_pretrained(each) for each in ("hf/huggingface/ba6", tiny))
    weights = saved.state_dict()
    assert torch.equal(torch.cat([weights[name].flatten() for name in sorted(weights)]), whole.weights)
    assert torch.equal(saved.model.embed_tokens.weight, first.model.embed_tokens.weight)

    config.update(run_name="run", save_folder="saved", autoresume=True)
    callbacks["hf_checkpointer"]["save_folder"] = "another"
    train_plain({**config, "max_duration": "3ba"}, "first")
    resumed = train_plain(config, "resumed")
    assert resumed.losses == whole.losses[3:]
    assert resumed.has_the_weights_of(whole)


@pytest.mark.sweep
def test_a_multimodal_checkpoint_trains_on_text_under_ddp_and_is_saved_whole(numbers):
    (model := build("gemma3")).save_pretrained("gemma")
    numbers.save_pretrained("gemma")
    callbacks = {"hf_checkpointer": {"save_folder": "hf", "save_interval": "1ep"}}
    record = launch_plain(run_config("gemma", {"path": write_rows("a.jsonl", pairs(12))}, callbacks=callbacks), 2)
    assert len(record.losses) == 3
    saved = AutoModelForCausalLM.from_pretrained("hf/huggingface/ba3").state_dict()
    changed = [name for name, weight in model.state_dict().items() if not torch.equal(weight, saved[name])]
    assert changed
    assert not any("vision" in name for name in changed)


@pytest.mark.once
def test_with_mixed_initialisation_one_rank_loads_and_fsdp_gives_the_weights_of_one_rank(tiny):
    callbacks = {"hf_checkpointer": {"save_folder": "hf", "save_interval": "1ep"}}
    config = run_config(
        tiny, {"path": write_rows("a.jsonl", pairs(12))}, optimizer={"name": "torch.optim:SGD", "lr": 0.2}
    )
    one = train_plain(config, "one")
    config["model"]["init_device"] = "mixed"
    config.update(fsdp_config={"activation_checkpointing": True}, callbacks=callbacks)
    assert launch_plain(config, 2, FSDP_VERSION="2").has_the_weights_of(one, 1e-5)
    weights = AutoModelForCausalLM.from_pretrained("hf/huggingface/ba3").state_dict()
    torch.testing.assert_close(torch.cat([weights[name].flatten() for name in sorted(weights)]), one.weights)


@pytest.mark.skipif("smollm3" not in transformers.CONFIG_MAPPING, reason="needs transformers 5")
def test_the_lora_yaml_trains_smollm3_evaluates_and_saves_an_adapter(smollm2):
    runpy.run_path(str(ROOT / "demo" / "make_data.py"))["main"]([])
    build("smollm3", vocab_size=len(smollm2)).save_pretrained("smollm3")
    smollm2.save_pretrained("smollm3")
    arguments = ROOT / "yamls" / "lora.yaml", "variables.model=smollm3", "precision=fp32"
    before = ask("evaluate", *arguments, main=main)["eval"]["loss"]
    status, _, errors = command("train", *arguments, "max_duration=5ba", "optimizer.lr=0.02", main=main)
    assert status == 0, errors
    assert len(read_rows("runs/lora/predictions/eval-step5.jsonl")) == 32
    after = ask("score", "runs/lora/predictions/eval-step5.jsonl", main=main)["loss"]
    assert after < before - 0.05
    folder = "runs/lora/huggingface/ba5"
    arguments += ("callbacks.padless_generation_eval.output_dir=adapter",)
    assert ask("evaluate", *arguments, "--checkpoint", folder, main=main)["eval"]["loss"] == pytest.approx(after)
    assert type(AutoModelForCausalLM.from_pretrained(folder)).__name__ == "SmolLM3ForCausalLM"
