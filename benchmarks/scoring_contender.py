"""`padless score-rows`, or a padded loop that does the same, with the settings in the first argument."""

import json
import random
import sys
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from benchmarks.turns import Turns
from padless.__main__ import main
from padless.cli import saved_model

TURNS, SETTINGS = Turns(), json.loads(sys.argv[1])
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
load_model, draw = saved_model.load_model, random.Random(0)


def load_and_count(keys: object) -> torch.nn.Module:
    model = load_model(keys)
    TURNS.count_tokens_of(model)
    return model


def with_padless(path: str) -> tuple[dict[int, float], float]:
    """Run the whole command, which loads the model. Return each row's summed log-probability, and no time left out."""
    output = Path(path).with_suffix(".scores")
    assert main(["score-rows", SETTINGS["config"], f"train_loader.dataset.path={path}", "--output", str(output)]) == 0
    lines = map(json.loads, output.read_text().splitlines())
    return {line["row"]: sum(line["logprob"]) for line in lines}, 0.0


@torch.no_grad()
def padded(path: str) -> tuple[dict[int, float], float]:
    """Each group is a batch. A quarter of them are run, and stand for the others by their padded tokens."""
    model = AutoModelForCausalLM.from_pretrained(SETTINGS["model"], use_cache=False).float().to(DEVICE)
    TURNS.count_tokens_of(model)
    groups, start, sums = [json.loads(line) for line in Path(path).read_text().splitlines()], TURNS.now(), {}
    widths = [len(group["prompt"]) + max(map(len, group["completions"])) for group in groups]
    for index in draw.sample(range(len(groups)), len(groups) // 4):
        rows = [torch.tensor(tokens) for tokens in groups[index]["completions"]]
        completions = pad_sequence(rows, batch_first=True).to(DEVICE)
        prompts = torch.tensor(groups[index]["prompt"], device=DEVICE).expand(len(rows), -1)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=SETTINGS["precision"] == "amp_bf16"):
            logits = model(torch.cat([prompts, completions[:, :-1]], 1), logits_to_keep=completions.shape[1]).logits
        logprobs = logits.float().log_softmax(-1).gather(2, completions[..., None])
        sums[index + 1] = sum(values[: len(row)].sum().item() for values, row in zip(logprobs, rows, strict=True))
    factor = sum(widths) / sum(widths[row - 1] for row in sums)
    TURNS.computed *= factor
    return sums, (TURNS.now() - start) * (factor - 1)


saved_model.load_model = load_and_count
for path in SETTINGS["paths"]:
    TURNS.begin_step()
    sums, seconds_left_out = (with_padless if SETTINGS["is_padless"] else padded)(path)
    groups = map(json.loads, Path(path).read_text().splitlines())
    tokens = sum(len(group["prompt"] + completion) for group in groups for completion in group["completions"])
    TURNS.end_step(
        0.0,
        seconds_left_out,
        tokens=tokens,
        **{"sequence_losses" if SETTINGS["is_padless"] else "sampled_losses": sums},
    )
TURNS.begin_step()  # Saying that it is ready ends the last turn.
