"""A logger that writes down what a run saw. Foundry loads this file through `code_paths`."""

import json
import os
import signal
from itertools import pairwise
from pathlib import Path

import torch
from composer.loggers import LoggerDestination
from composer.utils import dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict


class Recorder(LoggerDestination):
    def __init__(self, folder, kill_at=None):
        self.folder, self.kill_at, self.state = Path(folder), kill_at, None
        self.folder.mkdir(exist_ok=True)

    def write(self, **entry):
        with (self.folder / f"rank{dist.get_global_rank()}.jsonl").open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def log_metrics(self, metrics, step=None):
        self.write(step=step, metrics={name: float(value) for name, value in metrics.items()})

    def batch_start(self, state, logger):
        if state.timestamp.batch.value + 1 == self.kill_at:
            dist.barrier()
            os.killpg(0, signal.SIGKILL)
        batch = state.batch
        if "cu_seq_lens_q" in batch and batch["padless"].lengths:
            fed = [batch["input_ids"][0, a:b].tolist() for a, b in pairwise(batch["cu_seq_lens_q"].tolist())]
            self.write(step=state.timestamp.batch.value + 1, sequences=fed)

    def fit_end(self, state, logger):
        clock = state.timestamp
        self.write(totals={"steps": clock.batch.value, "samples": clock.sample.value, "tokens": clock.token.value})
        weights = get_model_state_dict(state.model, options=StateDictOptions(full_state_dict=True))
        if dist.get_global_rank() == 0:
            torch.save([weights[name] for name in sorted(weights)], self.folder / "weights0")


class Sgd(torch.optim.SGD):
    """Adam would hide a gradient that is wrong by a constant factor."""

    def __init__(self, params, lr):
        super().__init__(params, lr)


if __name__ != "recorder":
    from llmfoundry.registry import loggers, optimizers

    loggers.register("recorder", func=Recorder)
    optimizers.register("sgd", func=Sgd)
