"""The config transform. Foundry runs it on every training config, so it must leave those that do not name us alone."""

from padless.config.values import YamlMapping


def transform(config: YamlMapping) -> YamlMapping:
    """Check the loaders of a config that names a part of padless, and tell them what they must know of the run."""
    sections = [config.get(key) for key in ("model", "train_loader", "eval_loader", "eval_loaders")]
    if "padless_" in repr(sections):
        from padless.integrations.composer.preflight import check_and_complete_loaders
        from padless_foundry.host import FoundryHost

        check_and_complete_loaders(config, FoundryHost())
    return config
