"""The config transform. Foundry runs it on every training config, so it must leave those that do not name us alone."""

from collections.abc import Mapping, Sequence

from padless.config.values import YamlMapping, YamlValue
from padless.util.extensions import make_importable
from padless.util.secrets import strip_all_logs
from padless_foundry.logged_config import strip_logged_config

_PREFIX = "padless_"
_SECTIONS = ("model", "train_loader", "eval_loader", "eval_loaders")


def transform(config: YamlMapping) -> YamlMapping:
    """Check the loaders of a config that names a part of padless, tell them of the run, and guard its export."""
    names_padless = any(_names_padless(config.get(key)) for key in _SECTIONS)
    callbacks = config.get("callbacks") or {}
    has_padless_callback = any(str(name).startswith(_PREFIX) for name in callbacks)
    if names_padless or has_padless_callback:
        make_importable(config.get("code_paths") or ())
    if names_padless:
        from padless.cli.preflight import check_and_complete_loaders
        from padless_foundry.host import FoundryHost, tokenizer_arguments

        strip_all_logs()
        strip_logged_config()
        tokenizer = config.get("tokenizer")
        if isinstance(tokenizer, dict) and tokenizer.get("name"):
            tokenizer["kwargs"] = tokenizer_arguments(tokenizer["name"], tokenizer.get("kwargs") or {})
        check_and_complete_loaders(config, FoundryHost())
    if "padless_generation_eval" in callbacks:
        from padless.cli.preflight import move_eval_first_to_generation

        move_eval_first_to_generation(config)
    if "hf_checkpointer" in callbacks and (names_padless or has_padless_callback):
        from padless_foundry.exports import add_export_callback

        add_export_callback(callbacks)
    return config


def _names_padless(section: YamlValue) -> bool:
    """Tell whether a model or loader, or one of a list, is padless's. A path that holds the word does not count."""
    if isinstance(section, Mapping):
        return str(section.get("name")).startswith(_PREFIX)
    return isinstance(section, Sequence) and not isinstance(section, str) and any(map(_names_padless, section))
