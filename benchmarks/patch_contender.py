"""`Trainer`, `DPOTrainer` or `GRPOTrainer`, with or without `padless.patch`, on the settings in the first argument."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

import padless
from benchmarks.turns import Turns

TURNS, SETTINGS = Turns(), json.loads(sys.argv[1])
ARGUMENTS = {
    "output_dir": SETTINGS["folder"],
    "num_train_epochs": 1,
    "learning_rate": 1e-6,
    "lr_scheduler_type": "constant",
    "bf16": SETTINGS["precision"] == "amp_bf16",
    "gradient_checkpointing": False,  # TRL has it on by default, which costs a second forward pass.
    "use_cpu": not torch.cuda.is_available(),
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
IN_ORDER = {"per_device_train_batch_size": SETTINGS["rows_in_step"], "train_sampling_strategy": "sequential"}
Rows = list[dict[str, Any]]


class TakeTurns(TrainerCallback):
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        TURNS.begin_step()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" in logs:  # GRPO's loss is the same for any model, so the gradient is compared too.
            TURNS.end_step(float(logs["loss"]), gradient_norm=float(logs["grad_norm"]))

    def on_train_end(self, *_: Any, **__: Any) -> None:
        TURNS.begin_step()  # Saying that it is ready ends the last turn.


class OnGivenTokens(DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *_: Any, **__: Any) -> Dataset:
        return dataset.rename_columns({name: f"{name}_ids" for name in dataset.column_names})


def load_model() -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(SETTINGS["model"], dtype=torch.float32, use_cache=False)
    TURNS.count_tokens_of(model)
    return model


def load_tokenizer() -> Any:
    tokenizer = AutoTokenizer.from_pretrained(SETTINGS["model"])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def plain_trainer(rows: Rows) -> Trainer:
    return Trainer(load_model(), TrainingArguments(**ARGUMENTS, **IN_ORDER), train_dataset=Dataset.from_list(rows))


def dpo_trainer(rows: Rows) -> Trainer:
    return OnGivenTokens(
        load_model(),
        ref_model=load_model(),
        args=DPOConfig(max_length=None, **ARGUMENTS, **IN_ORDER),
        train_dataset=Dataset.from_list(rows),
        processing_class=load_tokenizer(),
    )


def grpo_trainer(rows: Rows) -> Trainer:
    by_prompt, group_size = {row["prompt"]: row for row in rows}, len(rows[0]["rewards"])

    def stored_solutions(prompts: list[str], trainer: Trainer) -> dict[str, Any]:
        row = by_prompt[prompts[0]]
        return {
            "prompt_ids": [row["prompt_ids"]] * group_size,
            "completion_ids": row["completion_ids"],
            "logprobs": None,
        }

    def is_correct(prompts: list[str], **_: Any) -> list[float]:
        return by_prompt[prompts[0]]["rewards"]

    sizes = {"per_device_train_batch_size": group_size, "num_generations": group_size}
    return GRPOTrainer(
        load_model(),
        reward_funcs=is_correct,
        args=GRPOConfig(shuffle_dataset=False, **sizes, **ARGUMENTS),
        train_dataset=Dataset.from_dict({"prompt": list(by_prompt)}),
        processing_class=load_tokenizer(),
        rollout_func=stored_solutions,
    )


build = {"Trainer": plain_trainer, "DPOTrainer": dpo_trainer, "GRPOTrainer": grpo_trainer}[SETTINGS["trainer"]]
trainer = build([json.loads(line) for line in Path(SETTINGS["path"]).read_text().splitlines()])
trainer.add_callback(TakeTurns())
if SETTINGS["is_patched"]:
    padless.patch(trainer)
trainer.train()
