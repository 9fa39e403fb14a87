"""What `padless plan` can tell of a model from its config alone."""

import json
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from padless.cli.model import override_config
from padless.cli.run_config import is_local_name
from padless.config.keys import as_dict
from padless.config.model import PAIR_MODELS
from padless.config.values import YamlMapping, YamlValue
from padless.util.errors import PadlessError


def read_model_config(model: Mapping[str, YamlValue], *, is_flat: bool) -> YamlMapping | None:
    """Return the config of a YAML's model, or None if it cannot be read here. Refuse one that the run would."""
    import transformers
    from huggingface_hub.errors import RepositoryNotFoundError

    name = model.get("pretrained_model_name_or_path")
    if not name and model.get("name") in ("hf_causal_lm", "padless_causal_lm", *PAIR_MODELS):
        raise PadlessError("`model.pretrained_model_name_or_path` is required.")
    if not name:
        return dict(model)  # MPT's keys are its config.
    if Path(name, "adapter_config.json").is_file():
        name = json.loads(Path(name, "adapter_config.json").read_bytes()).get("base_model_name_or_path") or name
    try:
        config, _ = transformers.PretrainedConfig.get_config_dict(name)
    except (OSError, ValueError) as error:
        is_unknown = type(error.__cause__) is RepositoryNotFoundError and not model.get("use_auth_token")
        if is_local_name(name) or is_unknown:
            raise PadlessError(f"Cannot load the model {name}: {str(error).splitlines()[0]}") from None
        return None
    if not config:
        raise PadlessError(f"Cannot load the model {name}: it has no config.json.")
    kind, overrides = config.get("model_type"), as_dict(model.get("config_overrides") or {}, "model.config_overrides")
    if "auto_map" in config or kind is None:  # Its code comes with it, and only the start-up check can tell.
        return {**config, **overrides}
    _check_architecture(kind, config, is_flat=is_flat)
    with_defaults = transformers.CONFIG_MAPPING[kind].from_dict(config)
    override_config(with_defaults, overrides, "model.config_overrides")
    return with_defaults.to_dict()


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
