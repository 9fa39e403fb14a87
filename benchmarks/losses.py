"""Whether `padless losses` finds planted rows in a real fine-tuning run, and what keeping the losses costs."""

import contextlib
import io
import json
import random
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch
from composer import Trainer
from composer.optim import DecoupledAdamW
from transformers import AutoModelForCausalLM

import padless
from benchmarks.results import Result
from benchmarks.sets import save
from padless.__main__ import main

_ROWS = 1000


class _TimedMonitor(padless.Monitor):
    seconds = 0.0

    def run_event(self, *arguments: Any) -> None:
        start = time.perf_counter()
        super().run_event(*arguments)
        self.seconds += time.perf_counter() - start


def losses(options: Namespace) -> Iterator[Result]:
    if options.data is not None:
        return
    # The shortest rows are the quickest to train, and their losses vary the most.
    rows = sorted(options.sets[0].rows(), key=lambda row: len(row["prompt"] + row["response"]))[:_ROWS]
    draw = random.Random(0)
    swapped = draw.sample(range(_ROWS), _ROWS // 100)
    for number, story in zip(swapped, draw.sample(options.sets[-1].rows(), len(swapped)), strict=True):
        words = story["prompt"].split()[: len(rows[number]["response"].split())]
        rows[number] = {**rows[number], "response": " " + " ".join(words)}
    dataset = {"path": save(rows, options.scratch / "swapped.jsonl"), "max_seq_len": 1024, "shuffle": True}
    torch.manual_seed(0)
    model = padless.CausalLM(AutoModelForCausalLM.from_pretrained(options.model), options.tokenizer)
    monitor = _TimedMonitor(folder := options.scratch / "swapped", keep_losses=True, overwrite=True)
    trainer = Trainer(
        model=model,
        train_dataloader=padless.build_finetuning_loader(options.tokenizer, 16, dataset),
        optimizers=DecoupledAdamW(model.parameters(), 5e-5, weight_decay=0),
        max_duration="1ep",
        precision=options.precision,
        callbacks=monitor,
        progress_bar=False,
    )
    start = time.perf_counter()
    trainer.fit()
    seconds, steps = time.perf_counter() - start, trainer.state.timestamp.batch.value
    trainer.close()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["losses", str(next(folder.glob("padless-order-*"))), "--rows", str(_ROWS // 50), "--json"])
    found = len({each["row"] - 1 for each in json.loads(output.getvalue())} & set(swapped))
    detail = f"{found} of {len(swapped)}, among {_ROWS:,} GSM8K rows"
    yield Result("Swapped answers in the top 2% of `padless losses`", "", found / len(swapped), "%", detail)
    detail = f"{monitor.seconds / steps * 1e3:.1f} ms of {seconds / steps:.1f} s"
    yield Result("Time in the monitor, with `keep_losses`", "the whole step", monitor.seconds / seconds, "%", detail)
