"""The config transform. Foundry runs it on every training config, so it must leave those that do not name us alone."""

from typing import Any


def transform(config: dict[str, Any]) -> dict[str, Any]:
    if "padless_" in repr([config.get(key) for key in ("model", "train_loader", "eval_loader", "eval_loaders")]):
        from padless.integrations.composer.preflight import check_and_complete_loaders
        from padless_foundry.host import FoundryHost

        check_and_complete_loaders(config, FoundryHost())
    return config
