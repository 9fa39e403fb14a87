"""Trainers with `padless.patch` against the same trainers without it."""

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from benchmarks.duel import duel, speed_up
from benchmarks.pairs import LONGEST, PAIRS, tokenised_pairs
from benchmarks.results import Result
from benchmarks.sets import public_sets, save, worked_examples

SHOTS = 4
_PLAIN_ROWS, _PLAIN_LENGTH = 4, 256


def _against_stock(
    options: Namespace, measure: str, trainer: str, rows: list[dict[str, Any]], step_tokens: list[int]
) -> Result:
    """Train on `rows`, which hold the warm-up and the timed steps. `step_tokens` has the real tokens of each step."""
    settings = {"model": options.model, "precision": options.precision, "folder": str(options.scratch)}
    settings.update(trainer=trainer, path=save(rows, options.scratch / "patched.jsonl"))
    settings["rows_in_step"] = len(rows) // len(step_tokens)
    commands = [
        [options.core_python, "-m", "benchmarks.patch_contender", json.dumps({**settings, "is_patched": is_patched})]
        for is_patched in (True, False)
    ]
    patched, stock = duel(options, commands, [len(step_tokens) - 1] * 2)
    for step, tokens in zip(patched, step_tokens[1:], strict=True):
        step["tokens"] = tokens
    return speed_up(f"patched, {measure}", f"stock `{trainer}`", patched, stock)


def groups_of_solutions(options: Namespace) -> Iterator[dict[str, Any]]:
    """Yield the prompts that have both right and wrong solutions, since the others have no gradient."""
    shots = worked_examples(public_sets(options.data_dir)[0].rows()[:SHOTS])
    for line in (options.data_dir / "gsm8k_model_solutions.jsonl").read_text().splitlines():
        row = json.loads(line)
        solutions = [value for value in row.values() if isinstance(value, dict)]
        rewards = [float(solution["is_correct"]) for solution in solutions]
        if len(set(rewards)) == 1:
            continue
        prompt = f"{shots}Question: {row['question']}\nAnswer:"
        texts = [f" {solution['solution']}{options.tokenizer.eos_token}" for solution in solutions]
        yield {
            "prompt": prompt,
            "prompt_ids": options.tokenizer(prompt)["input_ids"],
            "completion_ids": options.tokenizer(texts, add_special_tokens=False)["input_ids"],
            "rewards": rewards,
        }


def grpo(options: Namespace) -> Iterator[Result]:
    if options.data is not None:
        return
    groups = groups_of_solutions(options)
    rows = [next(groups) for _ in range(1 + (options.given_steps or 4))]
    step_tokens = [sum(len(row["prompt_ids"] + ids) for ids in row["completion_ids"]) for row in rows]
    yield _against_stock(options, f"GRPO on 4 GSM8K solutions behind {SHOTS} shots", "GRPOTrainer", rows, step_tokens)


def dpo(options: Namespace) -> Iterator[Result]:
    if options.data is not None:
        return
    rows = tokenised_pairs(options, 1 + (options.given_steps or 4))
    rows = rows[: len(rows) - len(rows) % PAIRS]
    pair_tokens = [2 * len(row["prompt"]) + len(row["chosen"]) + len(row["rejected"]) for row in rows]
    step_tokens = [sum(pair_tokens[first : first + PAIRS]) for first in range(0, len(rows), PAIRS)]
    yield _against_stock(options, f"DPO on pairs of up to {LONGEST} tokens", "DPOTrainer", rows, step_tokens)


def plain(options: Namespace) -> Iterator[Result]:
    steps, tokens_in_step = 1 + (options.given_steps or 8), _PLAIN_ROWS * _PLAIN_LENGTH
    tokens: list[int] = []
    for row in options.sets[0].rows():
        tokens += options.tokenizer(row["prompt"] + row["response"], verbose=False)["input_ids"]
        if len(tokens) >= steps * tokens_in_step:
            break
    steps = min(steps, len(tokens) // tokens_in_step)
    pieces = [tokens[first : first + _PLAIN_LENGTH] for first in range(0, steps * tokens_in_step, _PLAIN_LENGTH)]
    rows = [{"input_ids": piece, "attention_mask": [1] * len(piece), "labels": piece} for piece in pieces]
    measure = f"rows of {_PLAIN_LENGTH} tokens with nothing to share"
    yield _against_stock(options, measure, "Trainer", rows, [tokens_in_step] * steps)
