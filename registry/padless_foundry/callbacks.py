"""The callbacks, as Foundry builds them."""

from typing import Any

from padless.integrations.composer.configured import ConfiguredGenerationEval, ConfiguredMonitor
from padless_foundry.host import FoundryHost


class FoundryMonitor(ConfiguredMonitor):
    pass


class FoundryGenerationEval(ConfiguredGenerationEval):
    def __init__(self, train_config: dict[str, Any], **keys: Any) -> None:
        super().__init__(train_config, FoundryHost(), **keys)
