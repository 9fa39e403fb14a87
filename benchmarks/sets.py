"""The data that benchmarks run on."""

import json
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from padless.config.dataset import FinetuningConfig
from padless.data.sources.locate import locate
from padless.util.templates import Template


@dataclass(frozen=True)
class PairSet:
    name: str
    path: Path
    prompt_template: str
    response_template: str

    def rows(self) -> list[dict[str, str]]:
        """Prompts and responses that every contender can read, in one fixed shuffle."""
        prompt, response = Template(self.prompt_template, "--prompt"), Template(self.response_template, "--response")
        inputs = locate(FinetuningConfig.parse({"path": self.path, "max_seq_len": 3}, "data").location)
        rows = []
        for _, fields in (row for each in inputs for block in each.blocks() for row in block.rows()):
            if isinstance(fields, Exception):
                raise fields
            rows.append({"prompt": prompt.fill(fields), "response": response.fill(fields)})
        random.Random(0).shuffle(rows)
        return rows


def public_sets(folder: Path) -> list[PairSet]:
    return [
        PairSet("GSM8K", folder / "gsm8k_train.jsonl", "Question: {question}\nAnswer:", " {answer}"),
        PairSet(
            "FairytaleQA",
            folder / "fairytaleqa_train.jsonl",
            "{context}\n\nQuestion: {question}\nAnswer:",
            " {answer}",
        ),
    ]


def worked_examples(rows: list[dict[str, str]]) -> str:
    """The prefix of a few-shot prompt, less GSM8K's calculator notes."""
    return re.sub("<<.*?>>", "", "".join(f"{row['prompt']}{row['response']}\n\n" for row in rows))


def few_shot_rows(folder: Path, shots: int, count: int) -> list[dict[str, str]]:
    """GSM8K's questions behind the same worked examples. The response is the final answer."""
    rows = public_sets(folder)[0].rows()
    prefix = worked_examples(rows[:shots])
    return [
        {"prompt": prefix + row["prompt"], "response": row["response"].rpartition("####")[2]}
        for row in rows[shots : shots + count]
    ]


def save(rows: list[dict[str, Any]], path: Path) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
