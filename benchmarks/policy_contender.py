"""The guide's policy loss on groups, through padless or in a padded loop, with the settings in the first argument."""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import padless
from benchmarks.turns import Turns

TURNS, SETTINGS = Turns(), json.loads(sys.argv[1])
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
GUIDE = Path(__file__).parents[1] / "docs" / "guides" / "own-loss.md"
Group = dict[str, Any]


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=SETTINGS["precision"] == "amp_bf16")


def padless_step(groups: list[Group]) -> tuple[list[float], float]:
    """Return each group's summed log-probability, and the seconds that were left out."""
    dataset = {"rows": groups, "columns": ["rewards", "sampler_logprobs"], "max_seq_len": SETTINGS["max_seq_len"]}
    (step,) = padless.Steps("groups", tokenizer, dataset, global_batch_size=len(groups), microbatch_size=1)
    sums = [0.0] * len(groups)
    for microbatch in step:
        with autocast():
            output = model(microbatch)
        output.loss.backward()
        for origin, loss in zip(padless.origins(microbatch), output.sequence_losses.tolist(), strict=True):
            sums[origin.row - 1] -= loss
    return sums, 0.0


def padded_width(group: Group) -> int:
    return len(group["prompt"]) + max(map(len, group["completions"]))


def padded_step(groups: list[Group]) -> tuple[list[float | None], float]:
    """Each group is a microbatch. One of them is run, and stands for the others by its padded tokens."""
    start, taken = TURNS.now(), draw.randrange(len(groups))
    group = groups[taken]
    completions, sampler_logprobs, mask = (
        pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(DEVICE)
        for rows in (group["completions"], group["sampler_logprobs"], [[1] * len(row) for row in group["completions"]])
    )
    prompts = torch.tensor(group["prompt"], device=DEVICE).expand(len(completions), -1)
    with autocast():  # Padding on the right needs no mask, so SDPA takes its fastest path.
        logits = net(torch.cat([prompts, completions[:, :-1]], 1), logits_to_keep=completions.shape[1]).logits
    logprobs = logits.float().log_softmax(-1).gather(2, completions[..., None])[..., 0]
    rewards = torch.tensor(group["rewards"], device=DEVICE)
    advantages = ((rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-4))[:, None]
    ratios = (logprobs - sampler_logprobs).exp()
    losses = -torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
    ((losses * mask).sum() / sum(len(row) for other in groups for row in other["completions"])).backward()
    factor = sum(map(padded_width, groups)) / padded_width(group)
    TURNS.computed *= factor
    total = (logprobs * mask).sum().item()
    return [total if index == taken else None for index in range(len(groups))], (TURNS.now() - start) * (factor - 1)


guide: dict[str, Any] = {}
exec(re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)[0], guide)
tokenizer = AutoTokenizer.from_pretrained(SETTINGS["model"])
net = AutoModelForCausalLM.from_pretrained(SETTINGS["model"], use_cache=False).float().to(DEVICE).train()
model = padless.FlatModel(net, objective=guide["policy_loss"]) if SETTINGS["is_padless"] else None
optimizer = torch.optim.AdamW(net.parameters(), SETTINGS["learning_rate"], fused=True)
TURNS.count_tokens_of(net)
draw = random.Random(0)
rows = [json.loads(line) for line in Path(SETTINGS["path"]).read_text().splitlines()]

for first in range(0, len(rows), SETTINGS["groups_in_step"]):
    groups = rows[first : first + SETTINGS["groups_in_step"]]
    TURNS.begin_step()
    sums, seconds_left_out = (padless_step if SETTINGS["is_padless"] else padded_step)(groups)
    optimizer.step()
    optimizer.zero_grad()
    by_group = {index: total for index, total in enumerate(sums) if total is not None}
    tokens = sum(len(group["prompt"] + completion) for group in groups for completion in group["completions"])
    name = "sequence_losses" if SETTINGS["is_padless"] else "sampled_losses"
    TURNS.end_step(0.0, seconds_left_out, tokens=tokens, **{name: by_group})
TURNS.begin_step()  # Saying that it is ready ends the last turn.
