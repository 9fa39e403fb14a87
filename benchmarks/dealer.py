"""A contender that deals a file's rows to 1,024 ranks as one step. Runs on a released padless too."""

import itertools
import sys

import numpy as np
from transformers import AutoTokenizer

from benchmarks.turns import Turns
from padless.config.dataset import FinetuningConfig
from padless.config.loader import parse_loader
from padless.feeds.opening import open_feed

model, path, count = sys.argv[1:]
config = parse_loader(FinetuningConfig, {"dataset": {"path": path, "max_seq_len": 4096}})
feed, turns = open_feed(config, AutoTokenizer.from_pretrained(model), int(count)), Turns()
feed.start()
for_rank = getattr(feed, "for_rank", None) or feed.share  # Its name in the first release.
numbers = np.arange(int(count))
step = [(0, 0)] if hasattr(feed, "timeline") else []  # The first release takes none.
owners = feed.owners(numbers, numbers, 1024, *step).tolist()
for epoch in itertools.count():
    turns.begin_step()
    for_rank(epoch, 0, 0, 1024)
    turns.end_step(loss=0, owners=owners)
