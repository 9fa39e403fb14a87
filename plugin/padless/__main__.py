"""`python -m padless`, and the `padless` command of padless-core."""

import sys
from collections.abc import Sequence
from typing import Any

from padless.cli import main as command_line
from padless.cli.host import Host
from padless.util.extensions import is_installed, require


class ComposerHost(Host):
    """Uses Composer where it is installed, and imports it only for the commands that need it."""

    def train(self, config: Any) -> None:
        require("composer", "`padless train`")
        from padless.integrations.composer.train.run import train

        train(config).close()

    def evaluate(self, config: Any, checkpoint: str | None) -> dict[str, dict[str, Any]]:
        if not is_installed("composer"):
            return super().evaluate(config, checkpoint)
        from padless.integrations.composer.evaluate import evaluate_saved_model

        return evaluate_saved_model(config, checkpoint, self.build_composer_model)

    def build_composer_model(self, keys: dict[str, Any], tokenizer: Any, fsdp: dict[str, Any] | None) -> Any:
        from padless.integrations.composer.train.model import build_model

        return build_model(keys, tokenizer, fsdp)


def main(arguments: Sequence[str] | None = None) -> int:
    return command_line.main(arguments, ComposerHost())


if __name__ == "__main__":
    sys.exit(main())
