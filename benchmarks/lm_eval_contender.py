"""lm-evaluation-harness with one of its models, on the settings in the first argument. A turn is one task."""

import json
import statistics
import sys

import torch
from lm_eval.api.registry import get_model
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate

from benchmarks.turns import Turns
from padless.integrations.lm_eval import register

TURNS, SETTINGS = Turns(), json.loads(sys.argv[1])
TASK = {
    "task": "choices",
    "dataset_path": "json",
    "test_split": "train",
    "output_type": "multiple_choice",
    "description": SETTINGS["shots"],
    "num_fewshot": 0,
    "doc_to_text": "query",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}

register()
model = get_model(SETTINGS["name"])(
    SETTINGS["model"],
    batch_size=SETTINGS["batch_size"],
    device="cuda" if torch.cuda.is_available() else "cpu",
    dtype="bfloat16" if SETTINGS["precision"] == "amp_bf16" else "float32",
)
TURNS.count_tokens_of(model.model)
for turn in SETTINGS["turns"]:
    task = ConfigurableTask(config={**TASK, "dataset_kwargs": {"data_files": turn["path"]}})
    TURNS.begin_step()
    results = evaluate(model, {"choices": task}, bootstrap_iters=0)
    logprobs = [logprob for sample in results["samples"]["choices"] for logprob, _ in sample["filtered_resps"]]
    accuracy = float(results["results"]["choices"]["acc,none"])
    TURNS.end_step(-statistics.mean(logprobs), accuracy=accuracy, tokens=turn["tokens"])
TURNS.begin_step()  # Saying that it is ready ends the last turn.
