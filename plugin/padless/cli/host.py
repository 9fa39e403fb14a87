"""What the `padless` command needs of the framework that it runs in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from padless.cli.registry import HostRegistry

if TYPE_CHECKING:
    from padless.cli.training_yaml import TrainingYaml
    from padless.evaluation.metrics import Summary


class Host(HostRegistry, ABC):
    """A host, such as Composer or Foundry, looks up a YAML's names and runs its model.

    Its methods import what they need when they are called, so that `padless --help` stays quick.
    """

    @abstractmethod
    def train(self, config: TrainingYaml) -> None:
        """Run the training that the YAML describes."""

    def evaluate(self, config: TrainingYaml, checkpoint: str | None) -> dict[str, Summary]:
        """Evaluate a checkpoint, or else the YAML's model. Return the scores of each set and of each eval loader."""
        from padless.cli.evaluate import evaluate_without_trainer

        return evaluate_without_trainer(config, checkpoint)
