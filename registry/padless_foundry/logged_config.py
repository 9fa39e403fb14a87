"""Keeps secrets out of the config that Foundry prints and logs."""

import sys
from collections.abc import Callable

from padless.util.secrets import config_without_secrets

# Foundry copies the config for its log after the transforms have run, so no transform can strip that copy alone.
_COMMANDS = ("llmfoundry.command_utils.train", "llmfoundry.command_utils.eval")
_LOGGING_FUNCTIONS = ("log_config", "log_dataset_uri")


class _Stripping:
    """This calls a function with its dicts stripped of secrets."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function

    def __call__(self, *arguments: object) -> object:
        stripped = [config_without_secrets(value) if isinstance(value, dict) else value for value in arguments]
        return self._function(*stripped)


def strip_logged_config() -> None:
    """Wrap the functions with which Foundry's commands log their config."""
    for command in _COMMANDS:
        module = sys.modules.get(command)
        for name in _LOGGING_FUNCTIONS:
            function = getattr(module, name, None)
            if function and not isinstance(function, _Stripping):
                setattr(module, name, _Stripping(function))
