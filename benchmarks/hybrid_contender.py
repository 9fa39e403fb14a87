"""A plain loop of `Steps` and `FlatModel` on a random model, with the settings in the first argument."""

import json
import random
import sys
import zlib

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import padless
from benchmarks.turns import Turns

TURNS, SETTINGS = Turns(), json.loads(sys.argv[1])
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(SETTINGS["tokenizer"])
config = AutoConfig.for_model(**SETTINGS["config"], vocab_size=len(tokenizer), tie_word_embeddings=True)
net = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(DEVICE)
model = padless.FlatModel(net, share_prefixes=SETTINGS["share_prefixes"]).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=SETTINGS["learning_rate"], fused=True)
TURNS.count_tokens_of(net)
draw = random.Random(0)

for step in padless.Steps("finetuning", tokenizer, SETTINGS["dataset"], **SETTINGS["sizes"], model=model):
    TURNS.begin_step()
    microbatches = list(step)
    taken = [draw.choice(microbatches)] if SETTINGS["is_sampled"] else microbatches
    start, step_loss, losses = TURNS.now(), 0.0, {}
    for microbatch in taken:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=SETTINGS["precision"] == "amp_bf16"):
            output = model(microbatch)
        output.loss.backward()
        step_loss += output.loss.item()
        sequences = microbatch["input_ids"][0].split(microbatch["cu_seq_lens_q"].diff().tolist())
        for tokens, loss in zip(sequences, output.sequence_losses.tolist(), strict=True):
            losses[zlib.crc32(tokens.long().numpy())] = loss
    seconds_left_out = (TURNS.now() - start) * (len(microbatches) / len(taken) - 1)
    optimizer.step()
    optimizer.zero_grad()
    fed = sum(microbatch["input_ids"].numel() for microbatch in microbatches)
    if SETTINGS["is_sampled"]:
        TURNS.computed = fed
    TURNS.end_step(
        step_loss,
        seconds_left_out,
        tokens=fed,
        **{"sampled_losses" if SETTINGS["is_sampled"] else "sequence_losses": losses},
    )
