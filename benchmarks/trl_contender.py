"""TRL's `SFTTrainer` with `padding_free`, on the settings in the first argument."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.turns import Turns

TURNS = Turns()


class TakeTurns(TrainerCallback):
    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        TURNS.count_tokens_of(model)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        TURNS.begin_step()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" in logs:
            TURNS.end_step(float(logs["loss"]))


settings = json.loads(sys.argv[1])
rows = map(json.loads, Path(settings["path"]).read_text().splitlines())
config = SFTConfig(
    output_dir=settings["folder"],
    padding_free=True,
    max_length=None,
    per_device_train_batch_size=settings["batch_size"],
    train_sampling_strategy="sequential",
    learning_rate=settings["learning_rate"],
    max_grad_norm=0,
    bf16=settings["precision"] == "amp_bf16",
    gradient_checkpointing=False,  # On by default, which would cost it a second forward pass.
    use_cpu=not torch.cuda.is_available(),
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
SFTTrainer(
    AutoModelForCausalLM.from_pretrained(settings["model"], dtype=torch.float32, use_cache=False),
    config,
    train_dataset=Dataset.from_list([{"prompt": row["prompt"], "completion": row["response"]} for row in rows]),
    processing_class=AutoTokenizer.from_pretrained(settings["model"]),
    callbacks=[TakeTurns()],
).train()
