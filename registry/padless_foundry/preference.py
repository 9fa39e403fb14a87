"""`padless_dpo` and `padless_reward`."""

from typing import Any

from transformers import AutoModelForSequenceClassification

from padless.cli.model import with_adapter
from padless.config.model import DPOKeys, ModelKeys
from padless.integrations.composer.preference import PairModel
from padless.model.patching import patched_attributes
from padless.model.runner import Sharing
from padless_foundry.causal_lm import PadlessCausalLM


class PadlessDPO(PairModel, PadlessCausalLM):
    other_keys = tuple(DPOKeys.model_fields)

    def __init__(self, tokenizer: Any, share_prefixes: Sharing = True, **keys: Any) -> None:
        self.dpo_keys = DPOKeys.take_from(keys, "model")
        super().__init__(tokenizer, share_prefixes=share_prefixes, **keys)
        self.use_pair_metrics(in_training=keys.get("use_train_metrics", True))


class PadlessReward(PairModel, PadlessCausalLM):
    model_cls = AutoModelForSequenceClassification

    def __init__(self, tokenizer: Any, share_prefixes: Sharing = True, **keys: Any) -> None:
        # Foundry and Composer would make any adapter one for a language model.
        adapter = {key: keys.pop(key, None) for key in ("peft_config", "pretrained_lora_id_or_path")}
        self._adapter = ModelKeys.model_construct(name="padless_reward", **adapter)
        keys["config_overrides"] = {**(keys.get("config_overrides") or {}), "num_labels": 1}
        # Composer's checkpoints of an adapter alone do not bring the score head back.
        super().__init__(tokenizer, share_prefixes=share_prefixes, **{**keys, "should_save_peft_only": False})
        self.use_pair_metrics(in_training=keys.get("use_train_metrics", True))

    def transform_model(self, model: Any) -> Any:
        return with_adapter(model, self._adapter)

    @staticmethod
    def prepare_inner_model(model: Any, init_device: str | None = None) -> None:
        """Foundry finds the parts to shard as in a language model."""
        inner = model.get_base_model() if hasattr(model, "peft_type") else model
        parts = {"get_output_embeddings": lambda: inner.score, "get_decoder": lambda: inner.base_model}
        with patched_attributes(*((inner, *each) for each in parts.items())):
            PadlessCausalLM.prepare_inner_model(model, init_device)
