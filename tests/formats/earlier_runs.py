"""Runs that later rules for tokens treat otherwise. With a release on the path, this prints that release's pin."""

import json
import os
import tempfile
from pathlib import Path

import padless
from helpers import closing_streams, make_number_tokenizer, pairs, sequences, write_mds, write_rows

ROWS = [{**row, "id": number} for number, row in enumerate(pairs(30))]
PAIRS = [{"prompt": row["prompt"], "chosen": row["response"], "rejected": "7", "margin": 0} for row in pairs(30)]
PAIRS[25]["margin"] = 2  # The earlier rules did not read it.


def steps_of(tokenizer, case, **keys):
    """Write a case's data if need be, and open it."""
    kind, rows, way = CASES[case]
    if "local" in way:
        if not Path("mds").exists():
            write_mds("mds", rows, {name: type(value).__name__ for name, value in rows[0].items()})
    else:
        way = {"path": "a.jsonl" if Path("a.jsonl").exists() else write_rows("a.jsonl", rows), **way}
    dataset = {"max_seq_len": 48, **way, **keys.pop("dataset", {})}
    return padless.Steps(kind, tokenizer, dataset, global_batch_size=4, **keys)


CASES = {
    "holdout": ("finetuning", ROWS, {"holdout": 0.3}),
    "lazy holdout": ("finetuning", ROWS, {"holdout": 0.3, "lazy": True}),
    "packed stream with holdout": ("finetuning", ROWS, {"holdout": 0.3, "local": "mds", "packing": True}),
    "corrected": ("preference", PAIRS, {}),
    "corrected, lazy": ("preference", PAIRS, {"lazy": True}),
    "corrected, streamed": ("preference", PAIRS, {"local": "mds"}),
    "corrected, packed stream": ("preference", PAIRS, {"local": "mds", "packing": True}),
}


def rows_in(steps):
    return [tokens[0] for step in steps for microbatch in step for tokens in sequences(microbatch)]


def pin_of(case):
    """Return the state after one step, the rest of that epoch, and the rows that evaluation gets."""
    os.chdir(tempfile.mkdtemp())
    os.environ["PADLESS_CACHE"] = "cache"
    tokenizer = make_number_tokenizer()
    with closing_streams():
        steps = steps_of(tokenizer, case)
        list(next(iter(steps)))
        pin = {"state": steps.state_dict(), "rest": rows_in(steps)}
    return pin if "stream" in case else {**pin, "aside": rows_in(steps_of(tokenizer, case, evaluation=True))}


if __name__ == "__main__":
    print(json.dumps({case: pin_of(case) for case in CASES}))
