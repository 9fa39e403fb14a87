"""What `padless plan` can tell of a model from its config alone."""

import contextlib
import json
import os
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from padless.config.values import YamlMapping, YamlValue
from padless.util.errors import PadlessError


def read_model_config(model: Mapping[str, YamlValue], *, is_flat: bool) -> YamlMapping | None:
    """Return the config of a YAML's model, or None if it cannot be read here. Refuse one that the run would."""
    import transformers
    from huggingface_hub.errors import RepositoryNotFoundError

    name = model.get("pretrained_model_name_or_path")
    if not name:
        return dict(model)  # MPT's keys are its config.
    if Path(name, "adapter_config.json").is_file():
        name = json.loads(Path(name, "adapter_config.json").read_bytes()).get("base_model_name_or_path") or name
    try:
        config, _ = transformers.PretrainedConfig.get_config_dict(name)
    except (OSError, ValueError) as error:
        is_path = name.startswith((".", "/")) or name.count("/") > 1 or os.path.isdir(name.partition("/")[0])
        is_unknown = type(error.__cause__) is RepositoryNotFoundError and not model.get("use_auth_token")
        if is_path or is_unknown:
            raise PadlessError(f"Cannot load the model {name}: {str(error).splitlines()[0]}") from None
        return None
    kind = config.get("model_type")
    if "auto_map" not in config and kind is not None:  # Otherwise only the start-up check can tell.
        _check_architecture(kind, config, is_flat=is_flat)
        with contextlib.suppress(Exception):  # A config's class fills in defaults, and has errors of its own.
            config = transformers.CONFIG_MAPPING[kind].from_dict(config).to_dict()
    return _overridden(config, model.get("config_overrides") or {})


def _check_architecture(kind: str, config: YamlMapping, *, is_flat: bool) -> None:
    """`make models` writes the lists, by trying each architecture."""
    import transformers

    version = transformers.__version__
    lists = json.loads(resources.files("padless.reports").joinpath("architectures.json").read_text())
    if kind not in transformers.CONFIG_MAPPING:
        raise PadlessError(
            f"transformers {version} cannot load `{kind}`. Plan and train it with padless-core and a later "
            "transformers, as docs/train.md shows."
        )
    if is_flat and (config.get("is_encoder_decoder") or kind in lists.get(version[0], {}).get("refused", ())):
        raise PadlessError(f"`{kind}` will be refused padding-free batches. Give the loaders `collator: padded`.")


def _overridden(config: YamlMapping, overrides: Mapping[str, YamlValue]) -> YamlMapping:
    merged = {**config, **overrides}
    for key, value in overrides.items():
        if isinstance(value, Mapping) and isinstance(config.get(key), dict):
            merged[key] = _overridden(config[key], value)
    return merged
