"""Each stage of post-training starts from the export of the one before."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from helpers import (
    EOS,
    ROOT,
    ask,
    command,
    pairs,
    read_rows,
    run_config,
    save_tiny_llama,
    save_yaml,
    write_rows,
)
from padless.__main__ import main
from padless.cli.host import Host
from padless.cli.main import main as run_command
from padless.util.extensions import is_installed
from runs import train, train_plain

LORA = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "target_modules": ["q_proj", "v_proj"]}
HOSTS = [train_plain, *([train] if is_installed("llmfoundry") else [])]
TOKENS = torch.tensor([[5, 6, 7, 8]])


class WithoutComposer(Host):
    train = None


def stage(name, start, model_name, loader, **export):
    config = run_config(start, {"path": "rows.jsonl"}, loader_name=loader)
    config["model"] |= {"name": model_name, "peft_config": LORA}
    config["eval_loader"] = config["train_loader"]
    config["optimizer"]["lr"] = 0.02
    config["callbacks"] = {"hf_checkpointer": {"save_folder": name, "save_interval": "1ba", **export}}
    return json.loads(json.dumps(config))


@pytest.mark.parametrize("run", HOSTS)
def test_the_pipeline_hands_over(tiny, run):
    rows = [{**row, "chosen": row["response"], "rejected": row["prompt"]} for row in pairs(8)]
    write_rows("rows.jsonl", rows)
    tuning = stage("sft", tiny, "padless_causal_lm", "padless_finetuning")
    tuning["model"]["config_overrides"] = {"rms_norm_eps": 0.01}
    run(tuning, "tuned")
    adapter = "sft/huggingface/ba2"
    tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny, rms_norm_eps=0.01), adapter)

    dpo = {**stage("dpo", adapter, "padless_dpo", "padless_preference", merge_lora=True), "eval_first": True}
    record = run(dpo, "preferred")
    assert record.losses[0] == pytest.approx(0.69315, abs=1e-4)
    assert (
        record.values("metrics/eval/PreferenceAccuracy")[0] == record.values("metrics/train/PreferenceAccuracy")[0] == 0
    )
    (start,) = (
        AutoModelForCausalLM.from_pretrained(folder) for folder in Path("cache/merged").glob("*/") if folder.is_dir()
    )
    torch.testing.assert_close(start(TOKENS).logits, tuned(TOKENS).logits, atol=1e-4, rtol=1e-4)

    export = "dpo/huggingface/ba2"
    assert not Path(export, "adapter_config.json").exists()
    for entry in (main, lambda arguments: run_command(arguments, WithoutComposer())):
        scores = ask("evaluate", save_yaml(dpo), "--checkpoint", export, main=entry)["eval_loader"]
        for name in ("PreferenceLoss", "RewardMargin"):
            assert scores[name] == pytest.approx(record.values(f"metrics/eval/{name}")[-1], rel=1e-3)

    reward = stage("reward", export, "padless_reward", "padless_preference")
    margin = run(reward, "rewarded").values("metrics/eval/RewardMargin")[-1]
    ask(
        "score-rows", save_yaml(reward), "--checkpoint", "reward/huggingface/ba2", "--output", "scores.jsonl", main=main
    )
    rewards = torch.tensor([line["reward"] for line in read_rows("scores.jsonl")])
    assert (rewards[:, 0] - rewards[:, 1]).mean().item() == pytest.approx(margin, rel=1e-3)
    tokenizer = AutoTokenizer.from_pretrained(export)
    chosen = torch.tensor([[*tokenizer.encode(f"{rows[0]['prompt']} {rows[0]['chosen']}"), EOS]])
    classifier = AutoModelForSequenceClassification.from_pretrained("reward/huggingface/ba2")
    assert classifier(chosen).logits.item() == pytest.approx(rewards[0, 0].item(), abs=1e-4)

    policy = AutoModelForCausalLM.from_pretrained(export)
    assert policy.generate(**tokenizer("5 6 7", return_tensors="pt"), min_new_tokens=3, max_new_tokens=3).shape == (
        1,
        6,
    )
    assert (policy(TOKENS).logits - tuned(TOKENS).logits).abs().max() > 1e-2


@pytest.mark.once
def test_an_adapter_is_scored_on_its_own_base_and_no_head_is_made_up(tiny):
    other = AutoModelForCausalLM.from_pretrained(tiny)
    other.lm_head.weight.data *= 3
    other.save_pretrained("other")
    get_peft_model(AutoModelForCausalLM.from_pretrained("other"), LoraConfig(**LORA)).save_pretrained("adapter")
    AutoModelForSequenceClassification.from_pretrained(tiny, num_labels=1).save_pretrained("classifier")
    path = save_yaml(run_config(tiny, {"path": write_rows("a.jsonl", pairs(2))}))
    for folder in ("other", "adapter"):
        ask("score-rows", path, "--checkpoint", folder, "--output", f"{folder}.jsonl", main=main)
    assert read_rows("adapter.jsonl")[0]["logprob"] == pytest.approx(read_rows("other.jsonl")[0]["logprob"])
    for arguments, cause in (
        ("--checkpoint classifier", "predicts no tokens"),
        ("model.pretrained_model_name_or_path=classifier", "predicts no tokens"),
        ("--checkpoint other model.name=padless_reward", "no trained score"),
        ("--checkpoint adapter model.name=padless_reward", "no trained score"),
        ("model.pretrained_lora_id_or_path=adapter model.name=padless_reward", "trained for another head"),
    ):
        assert cause in command("score-rows", path, "--output", "scores.jsonl", *arguments.split(), main=main)[2]


def test_each_export_gets_predictions_of_its_own_and_an_adapter_on_an_adapter_is_not_left_alone(tiny):
    write_rows("rows.jsonl", pairs(8))
    config = stage("sft", tiny, "padless_causal_lm", "padless_finetuning")
    record = train_plain(config)
    config["callbacks"]["padless_generation_eval"] = {"dataset": {"path": "rows.jsonl"}, "max_new_tokens": 2}
    results = [
        ask("evaluate", save_yaml(config), "--checkpoint", f"sft/huggingface/ba{step}", main=main) for step in (1, 2)
    ]
    assert len({result["eval"]["predictions"] for result in results}) == 2
    expected = record.values("metrics/eval/LanguageCrossEntropy")[-1]
    assert results[1]["eval_loader"]["LanguageCrossEntropy"] == pytest.approx(expected, rel=1e-4)
    second = stage("next", "sft/huggingface/ba2", "padless_causal_lm", "padless_finetuning", merge_lora=False)
    status, _, errors = command("train", save_yaml(second), main=main)
    assert (status, "has no base that lasts" in errors) == (1, True)


@pytest.mark.parametrize("run", HOSTS[-1:])
def test_an_exported_tokenizer_gives_the_trained_tokens_under_transformers_4_and_5(run):
    from padless.cli.tokenizer import load_tokenizer

    trained, text = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct", {}), "PEP  8 of  2001<|im_end|>"
    config = run_config(save_tiny_llama("base", trained), {"path": write_rows("a.jsonl", pairs(4, longest=2))})
    config["tokenizer"]["name"] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    run({**config, "callbacks": {"hf_checkpointer": {"save_folder": "hf", "save_interval": "1ep"}}})
    code = "from transformers import AutoTokenizer as A; t = A.from_pretrained('hf/huggingface/ba1'); "
    code += f"print(dict(t({text!r})), t.eos_token_id, sorted(t.all_special_ids), len(t.chat_template))"
    expected = (
        f"{dict(trained(text))} {trained.eos_token_id} {sorted(trained.all_special_ids)} {len(trained.chat_template)}"
    )
    other = ".venv-core" if is_installed("llmfoundry") else ".venv"
    done = subprocess.run([ROOT / other / "bin" / "python", "-c", code], capture_output=True, text=True)
    assert done.stdout.strip() == expected, done.stderr
    assert AutoTokenizer.from_pretrained("hf/huggingface/ba1")(text) == trained(text)
