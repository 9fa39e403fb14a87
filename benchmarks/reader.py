"""Opens a text corpus, resumes near its end and reads on. Runs on a released padless too."""

import itertools
import json
import sys
import time

from transformers import AutoTokenizer

from padless import build_text_loader

model, dataset, steps = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
tokenizer = AutoTokenizer.from_pretrained(model)
loader = build_text_loader(tokenizer, 8, dataset).dataloader
loader.dataset.load_state_dict({**loader.dataset.state_dict(), "step": len(loader) - steps - 1})
state, seconds = loader.dataset.state_dict(), {"resume": [], "read": []}
for _ in range(5):
    start = time.perf_counter()
    loader = build_text_loader(tokenizer, 8, dataset).dataloader
    loader.dataset.load_state_dict(state)
    batches = iter(loader)
    next(batches)
    resumed = time.perf_counter()
    sum(1 for _ in itertools.islice(batches, steps))
    seconds["resume"].append(resumed - start)
    seconds["read"].append(time.perf_counter() - resumed)
print(json.dumps({**seconds, "steps_per_epoch": len(loader)}))
