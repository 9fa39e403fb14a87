"""Pairs of a right and a wrong solution, from `example_model_solutions.jsonl` of GSM8K, whose path is the argument."""

import json
import sys
from pathlib import Path

KEPT_ASIDE = 100

pairs = []
for row in map(json.loads, Path(sys.argv[1]).read_text().splitlines()):
    solutions = {each["is_correct"]: each["solution"] for each in row.values() if isinstance(each, dict)}
    if len(solutions) == 2:
        pairs.append({"question": row["question"], "right": solutions[True], "wrong": solutions[False]})
folder = Path("runs/data")
folder.mkdir(parents=True, exist_ok=True)
for name, own in (("val", pairs[:KEPT_ASIDE]), ("train", pairs[KEPT_ASIDE:])):
    (folder / f"pairs_{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in own))
