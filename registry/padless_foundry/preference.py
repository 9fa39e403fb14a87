"""`padless_dpo` and `padless_reward`."""

from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase

from padless.cli.model import with_adapter
from padless.config.model import DPOKeys, ModelKeys
from padless.integrations.composer.preference import PairModel
from padless.model.patching import patched_attributes
from padless.model.scorer import Sharing
from padless.objectives.pairs import PreferenceObjective, RewardObjective
from padless_foundry.causal_lm import PadlessCausalLM, YamlValue


class PadlessDPO(PairModel, PadlessCausalLM):
    """`padless_causal_lm` for pairs, with DPO's loss or a relative. It also takes the keys of that loss."""

    other_keys = tuple(DPOKeys.model_fields)

    def __init__(self, tokenizer: PreTrainedTokenizerBase, share_prefixes: Sharing = True, **keys: YamlValue) -> None:
        self.objective = PreferenceObjective(DPOKeys.take_from(keys, "model"))
        super().__init__(tokenizer, share_prefixes=share_prefixes, **keys)
        self.set_up_pairs(has_train_metrics=keys.get("use_train_metrics", True))


class PadlessReward(PairModel, PadlessCausalLM):
    """A reward model, which is a causal model with one score. It takes the keys of `padless_causal_lm`."""

    model_cls = AutoModelForSequenceClassification

    def __init__(self, tokenizer: PreTrainedTokenizerBase, share_prefixes: Sharing = True, **keys: YamlValue) -> None:
        self.objective = RewardObjective()
        # Foundry and Composer would make any adapter one for a language model.
        adapter = {key: keys.pop(key, None) for key in ("peft_config", "pretrained_lora_id_or_path")}
        self._adapter = ModelKeys.model_construct(name="padless_reward", **adapter)
        keys["config_overrides"] = {**(keys.get("config_overrides") or {}), "num_labels": 1}
        keys["should_save_peft_only"] = False  # Composer's checkpoints of an adapter do not bring the score head back.
        super().__init__(tokenizer, share_prefixes=share_prefixes, **keys)
        self.set_up_pairs(has_train_metrics=keys.get("use_train_metrics", True))

    def transform_model(self, model: PreTrainedModel) -> PreTrainedModel:
        return with_adapter(model, self._adapter)

    @staticmethod
    def prepare_inner_model(model: PreTrainedModel, init_device: str | None = None) -> None:
        """Let Foundry find the parts to shard, which it looks for as in a language model."""
        inner = model.get_base_model() if hasattr(model, "peft_type") else model
        with patched_attributes(
            (inner, "get_output_embeddings", lambda: inner.score), (inner, "get_decoder", lambda: inner.base_model)
        ):
            PadlessCausalLM.prepare_inner_model(model, init_device)
