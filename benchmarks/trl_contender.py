"""TRL's `SFTTrainer` with `padding_free`, or its `DPOTrainer`, on the settings in the first argument."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from benchmarks.turns import Turns

TURNS = Turns()


class TakeTurns(TrainerCallback):
    reference_seconds = 0.0

    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        TURNS.count_tokens_of(model)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        TURNS.begin_step()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" in logs:
            TURNS.end_step(float(logs["loss"]), reference_seconds=self.reference_seconds)


class OnGivenTokens(DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *_: Any, **__: Any) -> Dataset:
        return dataset.rename_columns({name: f"{name}_ids" for name in dataset.column_names})


def load() -> Any:
    return AutoModelForCausalLM.from_pretrained(settings["model"], dtype=torch.float32, use_cache=False)


settings = json.loads(sys.argv[1])
rows = list(map(json.loads, Path(settings["path"]).read_text().splitlines()))
keys = {
    "output_dir": settings["folder"],
    "max_length": None,
    "per_device_train_batch_size": settings["batch_size"],
    "train_sampling_strategy": "sequential",
    "learning_rate": settings["learning_rate"],
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "bf16": settings["precision"] == "amp_bf16",
    "gradient_checkpointing": False,  # On by default, which would cost it a second forward pass.
    "use_cpu": not torch.cuda.is_available(),
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
# As the file has it. In transformers 5, `AutoTokenizer` splits some spaces before a digit in another way.
parts = {"processing_class": PreTrainedTokenizerFast.from_pretrained(settings["model"]), "callbacks": [TakeTurns()]}
if settings.get("is_dpo"):
    model, config, start = load(), DPOConfig(precompute_ref_log_probs=True, **keys), TURNS.now()
    trainer = OnGivenTokens(model, args=config, train_dataset=Dataset.from_list(rows), **parts)
    TakeTurns.reference_seconds = TURNS.now() - start
    trainer.train()
else:
    rows = [{"prompt": row["prompt"], "completion": row["response"]} for row in rows]
    SFTTrainer(load(), SFTConfig(padding_free=True, **keys), train_dataset=Dataset.from_list(rows), **parts).train()
