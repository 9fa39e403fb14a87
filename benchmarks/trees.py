"""How the memory of a tree grows with its sequences."""

from argparse import Namespace
from collections.abc import Iterator

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import padless
from benchmarks.results import Result
from benchmarks.sets import save
from benchmarks.turns import SavedTensors


def _saved_bytes(options: Namespace, model: padless.FlatModel, count: int) -> tuple[int, int]:
    """Return the bytes saved and the tokens computed, for `count` sequences of 20 tokens behind a prefix of 4,000."""
    draw = np.random.default_rng(0)
    prefix = draw.integers(100, 9999, 4000).tolist()
    rows = [
        {"input_ids": prefix + ending, "labels": [-100] * 4010 + ending[10:]}
        for ending in draw.integers(100, 9999, (count, 20)).tolist()
    ]
    dataset = {"path": save(rows, options.scratch / "tree.jsonl"), "max_seq_len": 16384}
    ((microbatch,),) = padless.Steps("finetuning", options.tokenizer, dataset, global_batch_size=count, model=model)
    with SavedTensors(model) as saved:
        computed = model(microbatch).computed_tokens
    return saved.bytes, computed


def trees(options: Namespace) -> Iterator[Result]:
    torch.manual_seed(0)
    model = padless.FlatModel(
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model, num_hidden_layers=1))
    )
    _saved_bytes(options, model, 2)  # The start-up check runs here.
    (many, many_tokens), (few, few_tokens) = (_saved_bytes(options, model, count) for count in (510, 51))
    detail = f"The tree has {many_tokens / few_tokens:.2f}x the tokens"
    yield Result("Activations of a layer, behind one prefix", "510 sequences against 51", many / few, "x", detail)
