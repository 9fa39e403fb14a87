"""What Composer adds to the `padless` command. Only the commands that need Composer import it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from padless.cli.host import Host
from padless.util.extensions import is_installed, require

if TYPE_CHECKING:
    from composer.models import ComposerModel
    from transformers import PreTrainedTokenizerBase

    from padless.cli.training_yaml import TrainingYaml
    from padless.config.values import YamlMapping
    from padless.evaluation.metrics import Summary


class ComposerHost(Host):
    """This host trains and evaluates with Composer, where that is installed."""

    def train(self, config: TrainingYaml) -> None:
        require("composer", "`padless train`")
        from padless.integrations.composer.train.run import train

        train(config).close()

    def check(self, config: YamlMapping) -> None:
        if is_installed("composer"):
            from padless.integrations.composer.train.check import check_keys

            check_keys(config, self)

    def evaluate(self, config: TrainingYaml, checkpoint: str | None) -> dict[str, Summary]:
        if not is_installed("composer"):
            return super().evaluate(config, checkpoint)
        from padless.integrations.composer.evaluate import evaluate_saved_model

        return evaluate_saved_model(config, checkpoint, self.build_composer_model)

    def build_composer_model(
        self, keys: YamlMapping, tokenizer: PreTrainedTokenizerBase, fsdp: YamlMapping | None
    ) -> ComposerModel:
        """Build the model that a YAML's `model` keys describe, for the `fsdp_config` in `fsdp`."""
        from padless.integrations.composer.train.model import build_model

        return build_model(keys, tokenizer, fsdp)
