"""What trees cost: memory as they grow, and dealing them to many ranks."""

import json
import random
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import padless
from benchmarks.duel import on_release
from benchmarks.results import Result, median_ratio
from benchmarks.sets import save
from benchmarks.turns import SavedTensors
from padless.plan.dealing import cost
from padless.plan.prefixes import find_prefixes


def _saved_bytes(options: Namespace, model: padless.FlatModel, count: int) -> tuple[int, int]:
    """For so many sequences of 20 tokens behind one prefix of 4,000; and the tokens computed."""
    draw = np.random.default_rng(0)
    prefix = draw.integers(100, 9999, 4000).tolist()
    rows = [
        {"input_ids": prefix + own, "labels": [-100] * 4010 + own[10:]}
        for own in draw.integers(100, 9999, (count, 20)).tolist()
    ]
    dataset = {"path": save(rows, options.scratch / "tree.jsonl"), "max_seq_len": 16384}
    ((microbatch,),) = padless.Steps("finetuning", options.tokenizer, dataset, global_batch_size=count, model=model)
    with SavedTensors(model) as saved:
        computed = model(microbatch).computed_tokens
    return saved.bytes, computed


def _dealing(options: Namespace) -> Result:
    rows = random.Random(0).choices(options.sets[-1].rows(), k=16384)
    # The same system prompt before each, and a number that makes each row another.
    system = " ".join(options.sets[0].rows()[0]["prompt"].split()[:40])
    rows = [{**row, "prompt": f"{system}\n{row['prompt']} ({number})"} for number, row in enumerate(rows)]
    path = save(rows, options.scratch / "step.jsonl")
    command = [sys.executable, "-m", "benchmarks.dealer", options.model, path, str(len(rows))]
    ours, theirs = (json.loads(subprocess.check_output(each)) for each in (command, on_release(options, command)))
    texts = [row["prompt"] + row["response"] for row in rows]
    forest = find_prefixes([np.array(each) for each in options.tokenizer(texts, verbose=False)["input_ids"]])

    def slowest(owners: np.ndarray) -> float:
        order, lengths, common = forest.grouped(owners)
        return np.bincount(owners[order], cost(lengths) - cost(common)).max()

    ratio, spread = median_ratio(theirs["seconds"], ours["seconds"])
    detail = f"{np.median(ours['seconds']):.3f} and {np.median(theirs['seconds']):.2f} s; the slowest rank has "
    detail += f"{slowest(np.array(ours['owners'])) / slowest(np.array(theirs['owners'])):.2f}x the work"
    return Result("Dealing 16,384 sequences to 1,024 ranks", f"padless {options.release}", ratio, "x", detail, spread)


def trees(options: Namespace) -> Iterator[Result]:
    torch.manual_seed(0)
    model = padless.FlatModel(
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model, num_hidden_layers=1))
    )
    _saved_bytes(options, model, 2)  # The start-up check runs here.
    (many, many_tokens), (few, few_tokens) = (_saved_bytes(options, model, count) for count in (510, 51))
    detail = f"The tree has {many_tokens / few_tokens:.2f}x the tokens"
    yield Result("Activations of a layer, behind one prefix", "510 sequences against 51", many / few, "x", detail)
    yield _dealing(options)
