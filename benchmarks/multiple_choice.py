"""Multiple choice behind the same shots, in lm-evaluation-harness and in Foundry, against their own models."""

import json
import random
import statistics
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from benchmarks.duel import duel, speed_up
from benchmarks.results import Result
from benchmarks.sets import few_shot_rows, public_sets, save, worked_examples

_SHOTS, _CHOICES, _QUESTIONS_IN_TURN = 5, 4, 8


def _write_turns(options: Namespace) -> dict[str, Any]:
    """Write a file of GSM8K's questions for each turn. The wrong choices are other questions' answers."""
    rows = few_shot_rows(options.data_dir, 0, len(public_sets(options.data_dir)[0].rows()))
    shots, answers = worked_examples(rows[:_SHOTS]), sorted({row["response"].strip() for row in rows})
    remaining, draw, turns = iter(rows[_SHOTS:]), random.Random(0), []
    for turn in range(1 + (options.given_steps or 4)):
        questions, lengths = [], []
        for _ in range(_QUESTIONS_IN_TURN):
            row = next(remaining)
            right = row["response"].strip()
            choices = draw.sample([answer for answer in answers if answer != right], _CHOICES - 1)
            gold = draw.randrange(_CHOICES)
            choices.insert(gold, right)
            questions.append({"query": row["prompt"], "choices": choices, "gold": gold})
            texts = [f"{shots}{row['prompt']} {choice}" for choice in choices]
            lengths += map(len, options.tokenizer(texts)["input_ids"])
        path = save(questions, options.scratch / f"questions-{turn}.jsonl")
        turns.append({"path": path, "longest": max(lengths), "tokens": sum(lengths)})
    return {"shots": shots, "turns": turns}


def _against_stock(
    options: Namespace, program: list[str], ours: dict[str, Any], stock: dict[str, Any], against: str
) -> Iterator[Result]:
    if options.data is not None:
        return
    settings = {"model": options.model, "precision": options.precision, **_write_turns(options)}
    commands = [[*program, json.dumps({**settings, **side})] for side in (ours, stock)]
    our_turns, stock_turns = duel(options, commands, [len(settings["turns"]) - 1] * 2)
    accuracy = statistics.mean(turn["accuracy"] for turn in our_turns)
    measure = f"{_SHOTS}-shot multiple choice on GSM8K"
    yield speed_up(measure, against, our_turns, stock_turns, work="Evaluation", note=f"both {accuracy:.1%} right")


def lm_eval(options: Namespace) -> Iterator[Result]:
    program = [options.core_python, "-m", "benchmarks.lm_eval_contender"]
    # `hf` sorts its requests by length, so its batches have little padding.
    ours, stock = {"name": "padless", "batch_size": 1}, {"name": "hf", "batch_size": options.batch_size}
    return _against_stock(options, program, ours, stock, "lm-eval, `hf`")


def icl(options: Namespace) -> Iterator[Result]:
    program = [sys.executable, "-m", "benchmarks.icl_contender"]
    ours = {"name": "padless_causal_lm", "batch_size": _CHOICES * _QUESTIONS_IN_TURN}
    stock = {"name": "hf_causal_lm", "batch_size": options.batch_size}
    return _against_stock(options, program, ours, stock, "Foundry, `hf_causal_lm`")
