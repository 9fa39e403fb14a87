"""What trees cost: memory as they grow, and dealing them to many ranks."""

import random
import sys
from argparse import Namespace
from collections.abc import Iterator

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import padless
from benchmarks.duel import Step, duel, on_release, ratio_of_times
from benchmarks.results import Result
from benchmarks.sets import PairSet, save, worked_examples
from benchmarks.turns import SavedTensors
from padless.batching.prefixes import find_prefixes
from padless.batching.ranks import cost
from padless.util.labels import IGNORED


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


def _dealing(options: Namespace, name: str, prefix: str, data: PairSet) -> Result:
    # A number makes each row another.
    drawn = enumerate(random.Random(0).choices(data.rows(), k=16384))
    texts = [f"{row['prompt']} ({number}){row['response']}" for number, row in drawn]
    head, *tails = options.tokenizer([prefix, *texts], verbose=False)["input_ids"]
    rows = [{"input_ids": head + own, "labels": [IGNORED] * len(head) + own} for own in tails]
    forest = find_prefixes([np.array(row["input_ids"]) for row in rows])
    command = [sys.executable, "-m", "benchmarks.dealer", options.model, save(rows, options.scratch / "step.jsonl")]
    command.append(str(len(rows)))
    ours, theirs = duel(options, [command, on_release(options, command)], [3 * options.steps] * 2)

    def slowest(steps: list[Step]) -> float:
        owners = np.array(steps[0]["owners"])
        order, lengths, common = forest.grouped(owners)
        return np.bincount(owners[order], cost(lengths) - cost(common)).max()

    ratio, spread = ratio_of_times(ours, theirs)
    own, other = (np.mean([step["seconds"] for step in steps]) for steps in (ours, theirs))
    detail = f"{own:.3f} and {other:.2f} s; the slowest rank has {slowest(ours) / slowest(theirs):.2f}x the work"
    measure = f"Dealing 16,384 sequences to 1,024 ranks, {data.name} behind {name}"
    return Result(measure, f"padless {options.release}", ratio, "x", detail, spread)


def trees(options: Namespace) -> Iterator[Result]:
    torch.manual_seed(0)
    model = padless.FlatModel(
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model, num_hidden_layers=1))
    )
    _saved_bytes(options, model, 2)  # The start-up check runs here.
    (many, many_tokens), (few, few_tokens) = (_saved_bytes(options, model, count) for count in (510, 51))
    detail = f"The tree has {many_tokens / few_tokens:.2f}x the tokens"
    yield Result("Activations of a layer, behind one prefix", "510 sequences against 51", many / few, "x", detail)
    first_prompt = options.sets[0].rows()[0]["prompt"]
    yield _dealing(options, "a system prompt", " ".join(first_prompt.split()[:40]) + "\n", options.sets[-1])
    yield _dealing(options, "12 shots", worked_examples(options.sets[0].rows()[:12]), options.sets[0])
