"""Loading the transformers model that a YAML names."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    GenerationConfig,
    PretrainedConfig,
)

from padless.config.model import ModelKeys
from padless.util.errors import PadlessError, suggest, warn_once
from padless.util.extensions import is_installed, require


def load_model(keys: ModelKeys, *, has_weights: bool = True) -> Any:
    """Without `has_weights`, they are on the meta device, for FSDP to fill."""
    name, is_reward = keys.pretrained_model_name_or_path, keys.name == "padless_reward"
    kind = AutoModelForSequenceClassification if is_reward else AutoModelForCausalLM
    _lora_config(keys)  # A wrong key fails before the model loads.
    hub = {"trust_remote_code": keys.trust_remote_code, **({"token": True} if keys.use_auth_token else {})}
    dtype = {None: torch.float32, "f16": torch.float16, "float16": torch.float16}.get(
        keys.master_weights_dtype, torch.bfloat16
    )
    options = {"torch_dtype": dtype, "attn_implementation": _attention(keys)}
    try:
        config = AutoConfig.from_pretrained(name, **hub)
        config.get_text_config().use_cache = False
        _override(
            config, {**keys.config_overrides, **({"num_labels": 1} if is_reward else {})}, "model.config_overrides"
        )
        if keys.pretrained and has_weights:
            model = kind.from_pretrained(name, config=config, **options, **hub)
        else:
            with contextlib.nullcontext() if has_weights else _weights_on_meta():
                model = kind.from_config(config, **options, trust_remote_code=keys.trust_remote_code)
            with contextlib.suppress(OSError):
                model.generation_config = GenerationConfig.from_pretrained(name)
    except PadlessError:
        raise
    except (OSError, ValueError) as error:
        raise PadlessError(f"Cannot load the model {name}: {str(error).splitlines()[0]}") from error
    return with_adapter(model, keys)


def with_adapter(model: Any, keys: ModelKeys) -> Any:
    adapter, dtype = _lora_config(keys), model.dtype
    if keys.pretrained_lora_id_or_path:
        from peft import PeftModel

        return PeftModel.from_pretrained(model, keys.pretrained_lora_id_or_path, is_trainable=True).to(dtype)
    if adapter:
        from peft import get_peft_model

        return get_peft_model(model, adapter).to(dtype)
    return model


def _attention(keys: ModelKeys) -> str | None:
    name = "flash_attention_2" if keys.use_flash_attention_2 else keys.attn_implementation or "eager"
    if name == "flash_attention_2" and not is_installed("flash_attn"):
        warn_once("flash-attn is not installed, so padded batches and generation use eager attention.")
        return "eager"
    return name


def _lora_config(keys: ModelKeys) -> Any:
    if keys.peft_config or keys.pretrained_lora_id_or_path:
        require("peft", "LoRA", extra="lora")
    if not keys.peft_config:
        return None
    from peft import LoraConfig

    if keys.pretrained_lora_id_or_path:
        raise PadlessError("`model.pretrained_lora_id_or_path` brings its own settings. Remove `model.peft_config`.")
    usual = {"peft_type": "LORA", "task_type": "CAUSAL_LM"}
    own = {**usual, "task_type": "SEQ_CLS"} if keys.name == "padless_reward" else usual
    for key, value in own.items():
        if str(keys.peft_config.get(key, value)).upper() not in (value, usual[key]):
            raise PadlessError(f"`model.peft_config.{key}` must be {value}.")
    for key in keys.peft_config.keys() - LoraConfig.__dataclass_fields__.keys():
        raise PadlessError(
            f"`model.peft_config.{key}` is not a known key. {suggest(key, LoraConfig.__dataclass_fields__)}"
        )
    return LoraConfig(**{**keys.peft_config, **own})


def _override(config: Any, overrides: Mapping[str, Any], where: str) -> None:
    for key, value in overrides.items():
        # transformers 5 keeps all of RoPE's settings in one mapping.
        if key in ("rope_theta", "rope_scaling") and getattr(config, "rope_parameters", None) and value is not None:
            _override_rope(config.rope_parameters, {key: value} if key == "rope_theta" else value, f"{where}.{key}")
        elif not hasattr(config, key):
            raise PadlessError(f"`{where}.{key}` is not in the model's config. {suggest(key, config.to_dict())}")
        elif isinstance(own := getattr(config, key), PretrainedConfig) and isinstance(value, Mapping):
            _override(own, value, f"{where}.{key}")
        else:
            setattr(config, key, {**own, **value} if isinstance(own, Mapping) and isinstance(value, Mapping) else value)
    kinds = getattr(config, "layer_types", None)
    if kinds and "num_hidden_layers" in overrides and len(kinds) != config.num_hidden_layers:
        config.layer_types = [kinds[layer % len(kinds)] for layer in range(config.num_hidden_layers)]


def _override_rope(settings: dict[str, Any], values: Mapping[str, Any], where: str) -> None:
    if "rope_theta" not in settings:
        raise PadlessError(
            f"This model has RoPE settings for each kind of layer. Replace `{where}` with `rope_parameters`."
        )
    settings.update({"rope_type" if key == "type" else key: value for key, value in values.items()})


@contextlib.contextmanager
def _weights_on_meta() -> Iterator[None]:
    """Buffers stay real, since a checkpoint does not hold those such as RoPE's frequencies."""

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        return None if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        yield
