"""The callbacks, as Foundry builds them."""

from padless.config.values import YamlMapping, YamlValue
from padless.integrations.composer.configured import ConfiguredGenerationEval, ConfiguredMonitor
from padless_foundry.host import FoundryHost


class FoundryMonitor(ConfiguredMonitor):
    """Foundry builds this for `padless_monitor`."""


class FoundryGenerationEval(ConfiguredGenerationEval):
    """Foundry builds this for `padless_generation_eval`, whose sets may name its registered preprocessing."""

    def __init__(self, train_config: YamlMapping, **keys: YamlValue) -> None:
        super().__init__(train_config, FoundryHost(), **keys)
