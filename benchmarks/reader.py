"""Times how long a loader of a text corpus takes to resume at the last step of an epoch."""

import json
import sys
import time

from transformers import AutoTokenizer

from padless import build_text_loader

model, dataset = sys.argv[1], json.loads(sys.argv[2])
tokenizer = AutoTokenizer.from_pretrained(model)
loader = build_text_loader(tokenizer, 8, dataset).dataloader
loader.dataset.load_state_dict({**loader.dataset.state_dict(), "step": len(loader) - 1})
state, resumes = loader.dataset.state_dict(), []
for _ in range(5):
    start = time.perf_counter()
    loader = build_text_loader(tokenizer, 8, dataset).dataloader
    loader.dataset.load_state_dict(state)
    next(iter(loader))
    resumes.append(time.perf_counter() - start)
print(json.dumps({"seconds": resumes, "steps_per_epoch": len(loader)}))
