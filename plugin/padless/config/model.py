"""The keys of `padless_causal_lm`, where Foundry is not there to read them. Defaults are those of `hf_causal_lm`."""

from typing import Any, Literal

from pydantic import Field

from padless.config.keys import Keys, as_dict
from padless.util.errors import PadlessError


class ModelKeys(Keys):
    name: str
    pretrained_model_name_or_path: str
    pretrained: bool = True
    pretrained_lora_id_or_path: str | None = None
    peft_config: dict[str, Any] | None = None
    should_save_peft_only: bool = True
    trust_remote_code: bool = True
    use_auth_token: bool = False
    use_flash_attention_2: bool = False
    attn_implementation: str | None = None
    init_device: Literal["cpu", "mixed", "meta"] = "cpu"
    master_weights_dtype: Literal["f16", "float16", "bf16", "bfloat16"] | None = None
    config_overrides: dict[str, Any] = Field(default_factory=dict)
    allow_embedding_resizing: bool = False
    use_train_metrics: bool = True
    share_prefixes: bool | Literal["always"] = True


_WAYS_OUT = {
    "load_in_8bit": "Foundry has it for evaluation only. Use `master_weights_dtype: bf16`",
    "additional_train_metrics": "it names metrics of Foundry's registry. Remove it",
    "additional_eval_metrics": "it names metrics of Foundry's registry. Remove it, or use `padless_generation_eval`",
}


def parse_model(values: Any) -> ModelKeys:
    values = as_dict(values, "model")
    if values.get("name") != "padless_causal_lm":
        raise PadlessError(
            f"`model.name: {values.get('name')}` needs LLM Foundry. Set it to `padless_causal_lm`, which takes the "
            "keys of `hf_causal_lm`."
        )
    for key, way_out in _WAYS_OUT.items():
        if values.pop(key, None):
            raise PadlessError(f"`model.{key}` needs LLM Foundry: {way_out}.")
    return ModelKeys.parse(values, "model")
