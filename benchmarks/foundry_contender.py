"""Foundry's own `train`, on the config in the first argument."""

import json
import random
import sys
import time
import zlib
from collections.abc import Iterator
from typing import Any

from composer.core import Callback, DataSpec, State
from composer.loggers import Logger
from llmfoundry.command_utils.train import train
from llmfoundry.registry import callbacks
from omegaconf import OmegaConf

from benchmarks.turns import Turns

TURNS, CONFIG = Turns(), json.loads(sys.argv[1])
IS_SAMPLED = CONFIG.pop("sampled", False)


def _sequence_losses(batch: Any, outputs: Any) -> Iterator[tuple[int, float]]:
    """Each sequence's mean loss, by a checksum of its tokens."""
    if "sequence_losses" in outputs:
        sequences = batch["input_ids"][0].split(batch["cu_seq_lens_q"].diff().tolist())
        for tokens, loss, count in zip(sequences, outputs["sequence_losses"], batch["padless"].targets, strict=True):
            yield zlib.crc32(tokens.long().cpu().numpy()), float(loss) / max(count, 1)
    elif "attention_mask" in batch and len(batch["input_ids"]) == 1:
        yield zlib.crc32(batch["input_ids"][batch["attention_mask"].bool()].cpu().numpy()), float(outputs["loss"])


class TakeTurns(Callback):
    microbatches = 1  # That the one which is taken stands for.

    def fit_start(self, state: State, logger: Logger) -> None:
        TURNS.count_tokens_of(state.model.model)
        start = TURNS.now()
        if hasattr(state.model, "set_up_pairs"):
            state.model.prepare_objective([state.train_dataloader.dataset], state)
        self._reference_seconds = TURNS.now() - start

    def before_dataloader(self, state: State, logger: Logger) -> None:
        self._tokens, self._losses, self._seconds = state.timestamp.token.value, {}, 0.0
        TURNS.begin_step()

    def before_forward(self, state: State, logger: Logger) -> None:
        self._start = time.perf_counter()
        TURNS.begin_forward()

    def after_forward(self, state: State, logger: Logger) -> None:
        TURNS.end_forward()
        self._losses.update(_sequence_losses(state.batch, state.outputs))

    def after_backward(self, state: State, logger: Logger) -> None:
        self._seconds += TURNS.now() - self._start

    def batch_end(self, state: State, logger: Logger) -> None:
        TURNS.computed *= self.microbatches
        TURNS.end_step(
            float(state.total_loss_dict["loss/train/total"]),
            seconds_left_out=self._seconds * (self.microbatches - 1),
            reference_seconds=self._reference_seconds,
            tokens=state.timestamp.token.value - self._tokens,
            **{"sampled_losses" if IS_SAMPLED else "sequence_losses": self._losses},
        )


def _take_one_microbatch_of_each_step() -> None:
    initialise, draw = DataSpec.__init__, random.Random(0)

    def with_sampling(spec: DataSpec, *arguments: Any, **keys: Any) -> None:
        initialise(spec, *arguments, **keys)
        split = spec.split_batch

        def sample(batch: Any, size: int) -> list[Any]:
            parts = split(batch, size)
            TakeTurns.microbatches = len(parts)
            return [draw.choice(parts)]

        spec.split_batch = sample

    DataSpec.__init__ = with_sampling


if IS_SAMPLED:
    _take_one_microbatch_of_each_step()
callbacks.register("take_turns", func=TakeTurns)
train(OmegaConf.create({**CONFIG, "callbacks": {"take_turns": {}}}))
