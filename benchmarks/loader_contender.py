"""A contender that reads one epoch of a loader at each turn. It uses public names only, so it runs on any release."""

import sys

from transformers import AutoTokenizer

from benchmarks.turns import Turns
from padless import build_finetuning_loader

model, path, max_seq_len, batch_size = sys.argv[1:]
dataset = {"path": path, "max_seq_len": int(max_seq_len), "shuffle": True}
loader = build_finetuning_loader(AutoTokenizer.from_pretrained(model), int(batch_size), dataset).dataloader
turns = Turns()
while True:
    turns.begin_step()
    tokens = sum(batch["input_ids"].numel() for batch in loader)
    # There is no loss, so the token count is what both sides must agree on.
    turns.end_step(loss=tokens, tokens=tokens)
