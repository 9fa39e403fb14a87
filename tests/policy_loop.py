"""Three SGD steps of the guide's policy loss, alone or under torchrun. The argument is a model's folder."""

import os
import random
import re
import sys

import torch
from torch import distributed
from transformers import AutoModelForCausalLM, AutoTokenizer

import padless
from helpers import ROOT

GUIDE = (ROOT / "docs" / "guides" / "own-loss.md").read_text()
LOSS_CODE, LOOP_CODE = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
COLUMNS = ["rewards", "sampler_logprobs"]


def policy_loss():
    exec(LOSS_CODE, names := {})
    return names["policy_loss"]


def draw_rollouts(count):
    """Groups of 2 to 5, with log-probabilities near a random model's, so that only some ratios are clipped."""
    draw, rows = random.Random(0), []
    for _ in range(count):
        prompt = [*range(10, 20), *(draw.randrange(3, 200) for _ in range(draw.randint(1, 8)))]
        completions = [[draw.randrange(3, 200) for _ in range(draw.randint(1, 7))] for _ in range(draw.randint(2, 5))]
        rows.append({"prompt": prompt, "completions": completions, "rewards": [draw.random() for _ in completions]})
        rows[-1]["sampler_logprobs"] = [[draw.uniform(-7, -5.5) for _ in tokens] for tokens in completions]
    return rows


def train(folder, wrap=lambda model: model):
    """The weights. The last step has one group, so a second rank has only filler."""
    model = padless.FlatModel(AutoModelForCausalLM.from_pretrained(folder), objective=policy_loss()).train()
    wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.3)
    dataset = {"rows": draw_rollouts(11), "columns": COLUMNS, "max_seq_len": 40}
    steps = padless.Steps(
        "groups", AutoTokenizer.from_pretrained(folder), dataset, global_batch_size=5, microbatch_size=1
    )
    assert len(steps) == 3
    for step in steps:
        for microbatch in step:
            wrapped(microbatch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    weights = train(sys.argv[1], torch.nn.parallel.DistributedDataParallel)
    if os.environ["RANK"] == "0":
        torch.save(weights, "weights.pt")
    distributed.barrier()
    distributed.destroy_process_group()
