"""The keys of the models, where Foundry is not there to read them. Most defaults are those of `hf_causal_lm`."""

from typing import Literal

from pydantic import Field, model_validator

from padless.config.keys import Keys, as_dict
from padless.config.values import YamlMapping
from padless.util.errors import PadlessError

PAIR_MODELS = ("padless_dpo", "padless_reward")
OWN_LOSS_ONLY = "a model for pairs has its own loss. For another `objective`, set the `name` to `padless_causal_lm`."


class ModelKeys(Keys):
    """These keys stand under `model`, for all of padless's transformers models."""

    name: str
    pretrained_model_name_or_path: str
    pretrained: bool = True
    pretrained_lora_id_or_path: str | None = None
    peft_config: YamlMapping | None = None
    should_save_peft_only: bool = True
    trust_remote_code: bool = False
    use_auth_token: bool = False
    use_flash_attention_2: bool = False
    attn_implementation: str | None = None
    init_device: Literal["cpu", "mixed", "meta"] = "cpu"
    master_weights_dtype: Literal["f16", "float16", "bf16", "bfloat16"] | None = None
    config_overrides: YamlMapping = Field(default_factory=dict)
    allow_embedding_resizing: bool = False
    use_train_metrics: bool = True
    share_prefixes: bool | Literal["always"] = True
    objective: str | None = None

    @model_validator(mode="after")
    def _has_one_loss(self) -> "ModelKeys":
        if self.objective is not None and self.name in PAIR_MODELS:
            raise ValueError(OWN_LOSS_ONLY)
        return self


class DPOKeys(Keys):
    """`padless_dpo` takes these keys beside those of `ModelKeys`."""

    loss_type: str = "dpo"
    beta: float = Field(0.1, gt=0)
    label_smoothing: float = Field(0, ge=0, lt=0.5)
    sft_alpha: float = Field(0, ge=0)
    simpo_gamma: float = Field(0.5, ge=0)
    reference_model_name_or_path: str | None = None

    @classmethod
    def take_from(cls, values: YamlMapping, where: str) -> "DPOKeys":
        """Remove this class's keys from `values`, and check them."""
        return cls.parse({key: values.pop(key) for key in cls.model_fields if key in values}, where)

    @model_validator(mode="after")
    def _all_have_an_effect(self) -> "DPOKeys":
        if self.loss_type == "ipo" and self.label_smoothing:
            raise ValueError("`loss_type: ipo` has no `label_smoothing`. Remove it.")
        if self.loss_type in ("simpo", "orpo") and self.reference_model_name_or_path:
            raise ValueError(f"`loss_type: {self.loss_type}` has no reference. Remove `reference_model_name_or_path`.")
        return self


_WAYS_OUT = {
    "load_in_8bit": "Foundry has it for evaluation only. Use `master_weights_dtype: bf16`",
    "additional_train_metrics": "it names metrics of Foundry's registry. Remove it",
    "additional_eval_metrics": "it names metrics of Foundry's registry. Remove it, or use `padless_generation_eval`",
}


def parse_model(model: object) -> ModelKeys:
    """Check the keys under `model`. Those of `DPOKeys` are checked too, and left out of the result."""
    values = as_dict(model, "model")
    if values.get("name") not in ("padless_causal_lm", *PAIR_MODELS):
        raise PadlessError(
            f"`model.name: {values.get('name')}` needs LLM Foundry. Set it to `padless_causal_lm`, which takes the "
            "keys of `hf_causal_lm`."
        )
    for key, way_out in _WAYS_OUT.items():
        if values.pop(key, None):
            raise PadlessError(f"`model.{key}` needs LLM Foundry: {way_out}.")
    if values["name"] == "padless_dpo":
        DPOKeys.take_from(values, "model")
    return ModelKeys.parse(values, "model")
