"""`padless_dpo` and `padless_reward`, under Foundry and `padless train`."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from helpers import ROOT, pairs, run_config, write_rows
from padless import PadlessError
from pair_helpers import log_prob, pair_loss, preference_rows, reward_loss, score
from runs import launch, train, train_plain

ROWS, HELD = preference_rows(9), preference_rows(5, seed=1)
SAVE = {"hf_checkpointer": {"save_folder": "hf", "save_interval": "1ep", "huggingface_folder_name": "last"}}
FSDP = {
    "fsdp_config": {
        "mixed_precision": "FULL",
        "activation_checkpointing": True,
        "activation_checkpointing_reentrant": False,
    },
    "code_paths": [str(ROOT / "tests" / "as_on_gpus.py")],
    "callbacks": SAVE,
    "dist_timeout": 60,
}
LORA = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "target_modules": "all-linear", "lora_dropout": 0.1}


def config_for(tiny, name="padless_dpo", model=(), **keys):
    config = run_config(tiny, {"path": write_rows("a.jsonl", ROWS)}, loader_name="padless_preference")
    config["model"].update(model, name=name)
    held = {"path": write_rows("held.jsonl", HELD), "max_seq_len": 64}
    config["eval_loader"] = {"name": "padless_preference", "dataset": held}
    sgd = {"name": "sgd", "lr": 0.1}
    return {**config, "optimizer": sgd, "device_train_microbatch_size": 1, "device_eval_batch_size": 2, **keys}


def plain_losses(model, loss_of):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for rows in (ROWS[:4], ROWS[4:8], ROWS[8:]):
        (loss := sum(map(loss_of, rows)) / len(rows)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_dpo_takes_the_steps_of_a_plain_loop_on_one_rank_and_under_fsdp(tiny):
    model, reference = (AutoModelForCausalLM.from_pretrained(tiny) for _ in range(2))
    expected = plain_losses(model, lambda row: pair_loss(model, reference, row))
    chosen, rejected = (
        torch.tensor([0.1 * (log_prob(model, row, side)[0] - log_prob(reference, row, side)[0]) for row in HELD])
        for side in ("chosen", "rejected")
    )
    one = train(config_for(tiny, callbacks={"padless_monitor": {}}), "one")
    shutil.rmtree("cache/references")
    two = launch(config_for(tiny, **FSDP), 2, "two")
    assert one.has_the_weights_of(two, 1e-5)
    for record in (one, two):
        assert record.losses == pytest.approx(expected, rel=1e-4)
        assert record.values("metrics/train/PreferenceLoss")[:3] == pytest.approx(expected, rel=1e-4)
        assert record.totals["samples"] == 9
        values = {"ChosenReward": chosen, "RejectedReward": rejected, "RewardMargin": chosen - rejected}
        for name, value in {**values, "PreferenceAccuracy": (chosen > rejected).float()}.items():
            assert record.values(f"metrics/eval/{name}")[-1] == pytest.approx(value.mean().item(), abs=1e-4)
    saved = AutoModelForCausalLM.from_pretrained("hf/huggingface/last")
    assert torch.allclose(saved.lm_head.weight, model.lm_head.weight, atol=1e-5)


@pytest.mark.parametrize("model", [{}, {"peft_config": LORA}])
def test_a_resume_keeps_the_reference_even_without_the_cache(tiny, model):
    config = config_for(tiny, model=model, max_duration="5ba", save_folder="saved", save_interval="2ba")
    whole = train(config, "whole")
    shutil.rmtree("cache/references")
    resumed = train({**config, "load_path": "saved/ep0-ba2-rank0.pt", "save_folder": None}, "resumed")
    assert resumed.losses == pytest.approx(whole.losses[2:], rel=1e-5)
    assert abs(resumed.losses[1] - 0.693147) > 1e-4


def test_a_run_from_fine_tuned_weights_has_those_as_its_reference_and_keeps_them(tiny):
    train(run_config(tiny, {"path": write_rows("b.jsonl", pairs(8))}, save_folder="tuned"), "tuning")
    start = {"load_path": "tuned/ep1-ba2-rank0.pt", "load_weights_only": True}
    whole = train(config_for(tiny, **start, save_folder="saved", save_interval="1ba"), "whole")
    assert whole.losses[0] == pytest.approx(0.693147, abs=1e-5)
    shutil.rmtree("cache/references")
    resumed = train(config_for(tiny, load_path="saved/ep0-ba1-rank0.pt"), "resumed")
    assert resumed.losses == pytest.approx(whole.losses[1:], rel=1e-5)


def test_a_run_that_keeps_a_clock_without_a_reference_must_name_one(tiny):
    config = config_for(tiny, save_folder="saved", save_interval="2ba")
    train(config, "first")
    config.update(load_path="saved/ep0-ba2-rank0.pt", load_ignore_keys=["state/dataset_state"], save_folder=None)
    with pytest.raises(PadlessError, match="names no reference"):
        train(config, "refused")
    config["model"]["reference_model_name_or_path"] = tiny
    assert abs(train(config, "named").losses[0] - 0.693147) > 1e-4


@pytest.mark.sweep
def test_lora_under_fsdp_resumes_without_the_cache(tiny):
    keys = {**FSDP, "save_folder": "saved", "save_interval": "1ba"}
    config = config_for(tiny, model={"peft_config": LORA, "should_save_peft_only": False}, **keys)
    whole = launch(config, 2, "whole")
    shutil.rmtree("cache/references")
    resumed = launch({**config, "load_path": "saved/ep0-ba1-rank0.pt", "save_folder": None}, 2, "resumed")
    assert resumed.losses == pytest.approx(whole.losses[1:], rel=1e-5)


def assert_scores_alike(record, saved):
    expected = sum(score(saved.eval(), row, "chosen").item() for row in HELD) / len(HELD)
    assert record.values("metrics/eval/ChosenReward")[-1] == pytest.approx(expected, abs=1e-4)


def test_a_reward_model_takes_the_steps_of_a_plain_loop_and_is_saved_for_transformers(tiny, numbers):
    model = AutoModelForSequenceClassification.from_pretrained(tiny, num_labels=1)
    for each in (model, numbers):
        each.save_pretrained("start")
    record = launch(config_for("start", "padless_reward", **FSDP), 2)
    assert record.losses == pytest.approx(plain_losses(model, lambda row: reward_loss(model, row)), rel=1e-4)
    assert_scores_alike(record, AutoModelForSequenceClassification.from_pretrained("hf/huggingface/last"))


@pytest.mark.parametrize("run", [train, train_plain])
@pytest.mark.parametrize("model", [{}, {"peft_config": LORA}])
def test_a_reward_model_from_a_language_model_is_saved_with_its_head(tiny, run, model):
    optimizer = {"name": "decoupled_adamw", "lr": 1e-2}
    record = run(config_for(tiny, "padless_reward", model, callbacks=SAVE, optimizer=optimizer))
    saved = AutoModelForSequenceClassification.from_pretrained("hf/huggingface/last", num_labels=1)
    assert_scores_alike(record, saved)


@pytest.mark.quick
def test_padless_train_takes_the_steps_that_foundry_takes(tiny):
    config = config_for(
        tiny, model={"loss_type": "ipo", "beta": 0.3}, optimizer={"name": "decoupled_adamw", "lr": 1e-3}
    )
    assert train_plain(config, "plain").losses == pytest.approx(train(config).losses, rel=1e-4)


def test_a_loader_and_a_model_that_do_not_go_together_are_refused(tiny):
    for name in ("padless_causal_lm", "hf_causal_lm"):
        with pytest.raises(PadlessError, match="`name` to `padless_dpo`"):
            train(config_for(tiny, name))
    config = config_for(tiny)
    config["eval_loader"]["name"] = "padless_finetuning"
    with pytest.raises(PadlessError, match=r"`eval_loader` does not suit `padless_dpo`.*`padless_preference`"):
        train(config)
