"""The config transform. Foundry runs it on every training config, so it must leave those that do not name us alone."""

from padless.config.values import YamlMapping
from padless.util.secrets import strip_all_logs
from padless_foundry.logged_config import strip_logged_config


def transform(config: YamlMapping) -> YamlMapping:
    """Check the loaders of a config that names a part of padless, tell them of the run, and guard its export."""
    sections = [config.get(key) for key in ("model", "train_loader", "eval_loader", "eval_loaders")]
    if "padless_" in repr(sections):
        from padless.integrations.composer.preflight import check_and_complete_loaders
        from padless_foundry.host import FoundryHost, tokenizer_arguments

        strip_all_logs()
        strip_logged_config()
        tokenizer = config.get("tokenizer")
        if isinstance(tokenizer, dict) and tokenizer.get("name"):
            tokenizer["kwargs"] = tokenizer_arguments(tokenizer["name"], tokenizer.get("kwargs") or {})
        check_and_complete_loaders(config, FoundryHost())
    callbacks = config.get("callbacks") or {}
    if "hf_checkpointer" in callbacks and "padless_" in repr([sections, list(callbacks)]):
        from padless_foundry.exports import add_export_callback

        add_export_callback(callbacks)
    return config
