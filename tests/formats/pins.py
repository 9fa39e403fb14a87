"""Reading and comparing pins. `write_pins.py` runs this under earlier commits, so it uses only public names."""

import json
import shutil
import zlib
from itertools import pairwise
from pathlib import Path

from transformers import AutoTokenizer

import padless

FORMATS = Path(__file__).parent


def read_pin(name):
    return json.loads((FORMATS / name).read_text())


def parsed(state):
    """Returns the state with its JSON text parsed, and without what only names the run or the release's rules."""
    fingerprint = json.loads(state["fingerprint"])
    for name in ("rules for chats", "rules for tokens", "holdout_by", "ignore_fields", "special_tokens"):
        fingerprint.pop(name, None)
    fingerprint["history"].pop("origin")
    if fingerprint["way of reading"] == "streamed":  # Only later releases list a run's streams.
        fingerprint["history"] = {
            key: value for key, value in fingerprint["history"].items() if key in ("stages", "skipped")
        }
    for mixture in fingerprint["history"].get("blends", ()):
        mixture.pop("version", None)
    fingerprint.get("reference", {}).pop("probes", None)
    return {**state, "order_version": None, "fingerprint": fingerprint}


def copy_inputs():
    """Pins name their data and their model by relative paths, so these are copied to the working folder."""
    shutil.copytree(FORMATS / "inputs", ".", dirs_exist_ok=True)


def pinned_tokenizer():
    return AutoTokenizer.from_pretrained("model")


def files_in(folder):
    """Returns the inode and the time of each file, by relative path. They change if the file is written again."""
    files = [path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".lock"]
    return {path.relative_to(folder).as_posix(): (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def describe(batches):
    """Returns a word for each sequence: its first token, its length, and a checksum of its tokens and labels."""
    words = []
    for batch in batches:
        if not batch["padless"].lengths:
            continue
        for start, end in pairwise(batch["cu_seq_lens_q"].tolist()):
            tokens, labels = (batch[key][0, start:end].tolist() for key in ("input_ids", "labels"))
            checksum = zlib.crc32(json.dumps([tokens, labels]).encode()) % 4096
            words.append(f"{tokens[0]}/{len(tokens)}/{checksum:03x}")
    return " ".join(words)


def first_epoch(kind, dataset):
    """Describes each step of a Composer loader."""
    spec = getattr(padless, f"build_{kind}_loader")(pinned_tokenizer(), 4, dataset, seed=17)
    return [describe([batch]) for batch in spec.dataloader]


class Job:
    """A job is the `Steps` of every rank of one launch. It describes a step as the ranks' sequences, between bars."""

    def __init__(self, kind, settings, ranks, state=None):
        tokenizer = pinned_tokenizer()
        self.ranks = [
            padless.Steps(kind, tokenizer, **settings, rank=rank, world_size=ranks, seed=17) for rank in range(ranks)
        ]
        if state:
            for steps in self.ranks:
                steps.load_state_dict(state)

    def rest_of_epoch(self):
        for parts in zip(*self.ranks, strict=True):
            yield " | ".join(map(describe, parts))

    def take(self, count):
        taken = []
        while True:
            for step in self.rest_of_epoch():
                taken.append(step)
                if len(taken) == count:
                    return taken

    def to_end_of_next_epoch(self):
        return [list(self.rest_of_epoch()), list(self.rest_of_epoch())]

    def state(self):
        first, *others = (steps.state_dict() for steps in self.ranks)
        assert all(other == first for other in others)
        return first
