"""What `padless plan` can tell of a model from its config alone."""

import json
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path

from padless.util.json_value import JsonValue


def architecture_warnings(model: Mapping[str, JsonValue], *, is_flat: bool) -> Iterator[str]:
    """Warn of a model that will be refused. `make models` writes the lists, by trying each architecture."""
    import transformers

    name = model.get("pretrained_model_name_or_path")
    if model.get("name") in ("hf_causal_lm", "hf_t5") or not name or Path(name, "adapter_config.json").exists():
        return
    try:
        config, _ = transformers.PretrainedConfig.get_config_dict(name)
    except (OSError, ValueError):
        yield f"The config of {name} cannot be read here, so its architecture is not checked."
        return
    kind, version = config.get("model_type"), transformers.__version__
    lists = json.loads(resources.files("padless.reports").joinpath("architectures.json").read_text())
    if "auto_map" in config or kind is None:  # Its code comes with it, and only the start-up check can tell.
        return
    if kind not in transformers.CONFIG_MAPPING:
        yield (
            f"transformers {version} cannot load `{kind}`. Train it with `composer -m padless train`, from "
            "padless-core with a later transformers."
        )
    elif is_flat and (config.get("is_encoder_decoder") or kind in lists.get(version[0], {}).get("refused", ())):
        yield f"`{kind}` will be refused padding-free batches. Give the loaders `collator: padded`."
