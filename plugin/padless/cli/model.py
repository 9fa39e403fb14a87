"""Loading the transformers model that a YAML names."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    GenerationConfig,
    PretrainedConfig,
)

from padless.cli.meta_weights import weights_on_meta
from padless.config.model import ModelKeys
from padless.config.values import YamlMapping, YamlValue
from padless.model.remote_code import HubOptions, explain_remote_code, keep_hub_options
from padless.objectives.merging import plain_model_for
from padless.util.errors import PadlessError, suggest, warn_once
from padless.util.extensions import is_installed, require

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import PreTrainedModel

_DTYPES = {
    None: torch.float32,
    "f16": torch.float16,
    "float16": torch.float16,
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
}


def load_model(keys: ModelKeys, *, has_weights: bool = True) -> PreTrainedModel:
    """Load the model, within its adapter if it has one.

    Without `has_weights`, the weights are on the meta device, for FSDP to fill.
    """
    lora_config_of(keys)  # A wrong key fails before the model loads.
    try:
        with explain_remote_code(keys.pretrained_model_name_or_path, "model.trust_remote_code"):
            model = _load_base_model(keys, has_weights=has_weights)
    except PadlessError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise PadlessError(f"Cannot load the model {keys.pretrained_model_name_or_path}: {cause}") from error
    keep_hub_options(model, _hub_options(keys))
    return with_adapter(model, keys)


def _hub_options(keys: ModelKeys) -> HubOptions:
    return HubOptions(trust_remote_code=keys.trust_remote_code, token=keys.use_auth_token or None)


def with_adapter(model: PreTrainedModel, keys: ModelKeys) -> PreTrainedModel:
    """Wrap the model in the saved or new LoRA adapter that the keys ask for, if any."""
    lora_config, dtype = lora_config_of(keys), model.dtype
    if keys.pretrained_lora_id_or_path:
        from peft import PeftConfig, PeftModel

        is_for_scores = PeftConfig.from_pretrained(keys.pretrained_lora_id_or_path).task_type == "SEQ_CLS"
        if is_for_scores != (keys.name == "padless_reward"):
            raise PadlessError(
                f"The adapter {keys.pretrained_lora_id_or_path} was trained for another head than that of "
                f"`{keys.name}`. To start from its weights, name it as `pretrained_model_name_or_path`."
            )
        return _cast_weights(
            PeftModel.from_pretrained(model, keys.pretrained_lora_id_or_path, is_trainable=True), dtype
        )
    if lora_config:
        from peft import get_peft_model

        return _cast_weights(get_peft_model(model, lora_config), dtype)
    return model


def _cast_weights(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """Give all weights one dtype, as FSDP needs. `model.to` would round the buffers too, such as RoPE's frequencies."""
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype)
    return model


def _load_base_model(keys: ModelKeys, *, has_weights: bool) -> PreTrainedModel:
    name = plain_model_for(keys.pretrained_model_name_or_path, _hub_options(keys))
    options = {"torch_dtype": _DTYPES[keys.master_weights_dtype], "attn_implementation": _attention(keys)}
    hub_options = _hub_options(keys)
    auto_class, overrides = AutoModelForCausalLM, keys.config_overrides
    if keys.name == "padless_reward":
        auto_class, overrides = AutoModelForSequenceClassification, {**overrides, "num_labels": 1}

    config = AutoConfig.from_pretrained(name, **hub_options)
    config.get_text_config().use_cache = False
    override_config(config, overrides, "model.config_overrides")
    if keys.pretrained and has_weights:
        return auto_class.from_pretrained(name, config=config, **options, **hub_options)
    with contextlib.nullcontext() if has_weights else weights_on_meta():
        model = auto_class.from_config(config, **options, trust_remote_code=keys.trust_remote_code)
    with contextlib.suppress(OSError):  # Not every model has a generation config.
        model.generation_config = GenerationConfig.from_pretrained(name)
    return model


def _attention(keys: ModelKeys) -> str:
    """Name transformers' attention implementation, which padded batches and generation use."""
    name = keys.attn_implementation or "eager"
    if keys.use_flash_attention_2:
        name = "flash_attention_2"
    if name == "flash_attention_2" and not is_installed("flash_attn"):
        warn_once("flash-attn is not installed, so padded batches and generation use eager attention.")
        return "eager"
    return name


def lora_config_of(keys: ModelKeys) -> LoraConfig | None:
    """Check `peft_config`, and return it as PEFT takes it."""
    if keys.peft_config or keys.pretrained_lora_id_or_path:
        require("peft", "LoRA", extra="lora")
    if not keys.peft_config:
        return None
    from peft import LoraConfig

    if keys.pretrained_lora_id_or_path:
        raise PadlessError("`model.pretrained_lora_id_or_path` brings its own settings. Remove `model.peft_config`.")
    # A reward model also accepts a causal model's values, and replaces them.
    causal = {"peft_type": "LORA", "task_type": "CAUSAL_LM"}
    required = {**causal, "task_type": "SEQ_CLS"} if keys.name == "padless_reward" else causal
    for key, value in required.items():
        given = str(keys.peft_config.get(key, value)).upper()
        if given not in (value, causal[key]):
            raise PadlessError(f"`model.peft_config.{key}` must be {value}.")
    known = LoraConfig.__dataclass_fields__
    for key in keys.peft_config:
        if key not in known:
            raise PadlessError(f"`model.peft_config.{key}` is not a known key. {suggest(key, known)}")
    return LoraConfig(**{**keys.peft_config, **required})


def override_config(config: PretrainedConfig, overrides: Mapping[str, YamlValue], where: str) -> None:
    """Apply `config_overrides` to a model's config, in place."""
    for key, value in overrides.items():
        _override_key(config, key, value, f"{where}.{key}")
    # A config that lists the type of each layer needs one for every layer.
    layer_types = getattr(config, "layer_types", None)
    if layer_types and "num_hidden_layers" in overrides and len(layer_types) != config.num_hidden_layers:
        config.layer_types = [layer_types[layer % len(layer_types)] for layer in range(config.num_hidden_layers)]


def _override_key(config: PretrainedConfig, key: str, value: YamlValue, where: str) -> None:
    # transformers 5 keeps all of RoPE's settings in one mapping.
    sets_rope = key in ("rope_theta", "rope_scaling") and value is not None
    if sets_rope and getattr(config, "rope_parameters", None):
        _override_rope(config.rope_parameters, {key: value} if key == "rope_theta" else value, where)
        return
    if not hasattr(config, key):
        raise PadlessError(f"`{where}` is not in the model's config. {suggest(key, config.to_dict())}")
    current = getattr(config, key)
    if isinstance(value, Mapping) and isinstance(current, PretrainedConfig):
        override_config(current, value, where)
    elif isinstance(value, Mapping) and isinstance(current, Mapping):
        setattr(config, key, {**current, **value})
    else:
        setattr(config, key, value)


def _override_rope(settings: YamlMapping, values: Mapping[str, YamlValue], where: str) -> None:
    if "rope_theta" not in settings:
        raise PadlessError(
            f"This model has RoPE settings for each kind of layer. Replace `{where}` with `rope_parameters`."
        )
    for key, value in values.items():
        settings["rope_type" if key == "type" else key] = value
