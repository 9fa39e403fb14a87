"""Deals a file's rows to 1,024 ranks as one step. Runs on a released padless too."""

import json
import sys
import time

import numpy as np
from transformers import AutoTokenizer

from padless.config.dataset import FinetuningConfig
from padless.config.loader import parse_loader
from padless.feeds.opening import open_feed

model, path, count = sys.argv[1:]
config = parse_loader(FinetuningConfig, {"dataset": {"path": path, "max_seq_len": 4096}})
feed, seconds = open_feed(config, AutoTokenizer.from_pretrained(model), int(count)), []
feed.start()
for_rank = getattr(feed, "for_rank", None) or feed.share  # Its name in the first release.
for epoch in range(6):
    start = time.perf_counter()
    for_rank(epoch, 0, 0, 1024)
    seconds.append(time.perf_counter() - start)
numbers = np.arange(int(count))
step = [(0, 0)] if hasattr(feed, "timeline") else []  # The first release takes none.
print(json.dumps({"seconds": seconds[1:], "owners": feed.owners(numbers, numbers, 1024, *step).tolist()}))
