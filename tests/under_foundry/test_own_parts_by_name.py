"""Parts that a YAML names as `module:function`, from a file of `code_paths` that is not in the working folder."""

import re
import sys
from pathlib import Path

import pytest

from helpers import ROOT, ask, command, pairs, read_rows, run_config, save_yaml, write_rows
from runs import train, train_plain

PARTS = """
from transformers import DataCollatorWithFlattening


def collator(tokenizer):
    return DataCollatorWithFlattening()


def rows(batch):
    return 1000 * len(batch["padless"].lengths)
"""


@pytest.fixture(autouse=True)
def own_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_parts", None)


@pytest.mark.parametrize("run", [train, train_plain])
def test_a_collator_a_token_counter_and_the_docs_metric(tiny, run):
    (metric,) = re.findall(r"```python\n(def is_short.*?)```", (ROOT / "docs/composer.md").read_text(), re.DOTALL)
    Path("code").mkdir()
    Path("code/my_parts.py").write_text(f"{PARTS}\n\n{metric}")
    dataset = {"path": write_rows("a.jsonl", pairs(4))}
    generation = {"dataset": dataset, "metrics": ["my_parts:is_short"], "max_new_tokens": 2}
    config = run_config(
        tiny, dataset, code_paths=["code/my_parts.py"], callbacks={"padless_generation_eval": generation}
    )
    config["train_loader"].update(collator="my_parts:collator", token_counter="my_parts:rows")
    record = run(config)
    assert record.totals["tokens"] == ask("plan", save_yaml(config))["run"]["tokens"] == 4000
    assert record.values("metrics/generation/eval/my_parts:is_short") == [1]
    assert [line["scores"] for line in read_rows("predictions/eval-step1.jsonl")] == [{"my_parts:is_short": 1}] * 4


def test_a_predictions_file_cannot_name_code_to_run():
    Path("my_parts.py").write_text("open('ran', 'w').close()\ndef one(prediction, references): return 1")
    path = write_rows("a.jsonl", [{"prediction": "a", "references": ["a"], "scores": {"my_parts:one": 0}}])
    assert "name it with --metrics" in command("score", path)[2]
    assert not Path("ran").exists()
    assert ask("score", path, "--metrics", "my_parts:one")["my_parts:one"] == 1
