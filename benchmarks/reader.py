"""Opens a text corpus, resumes at a step (-1 is the last) and reads on. Runs on a released padless too."""

import json
import sys
import time

from transformers import AutoTokenizer

from padless import build_text_loader

model, dataset, step = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
tokenizer = AutoTokenizer.from_pretrained(model)
loader = build_text_loader(tokenizer, 8, dataset).dataloader
loader.dataset.load_state_dict({**loader.dataset.state_dict(), "step": step % len(loader)})
state, resumes = loader.dataset.state_dict(), []
for _ in range(5):
    start = time.perf_counter()
    loader = build_text_loader(tokenizer, 8, dataset).dataloader
    loader.dataset.load_state_dict(state)
    batches = iter(loader)
    next(batches)
    resumes.append(time.perf_counter() - start)
start = time.perf_counter()
sum(1 for _ in batches)
seconds = {"resume": resumes, "read": [time.perf_counter() - start]}
print(json.dumps({**seconds, "steps_per_epoch": len(loader)}))
