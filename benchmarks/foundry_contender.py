"""Foundry's own `train`, on the config in the first argument."""

import json
import sys

from composer.core import Callback, State
from composer.loggers import Logger
from llmfoundry.command_utils.train import train
from llmfoundry.registry import callbacks
from omegaconf import OmegaConf

from benchmarks.turns import Turns

TURNS = Turns()


class TakeTurns(Callback):
    def before_dataloader(self, state: State, logger: Logger) -> None:
        self._tokens = state.timestamp.token.value
        TURNS.begin_step()

    def batch_end(self, state: State, logger: Logger) -> None:
        TURNS.end_step(float(state.total_loss_dict["loss/train/total"]), state.timestamp.token.value - self._tokens)


callbacks.register("take_turns", func=TakeTurns)
train(OmegaConf.create({**json.loads(sys.argv[1]), "callbacks": {"take_turns": {}}}))
