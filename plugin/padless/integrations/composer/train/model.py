"""The models without Foundry, ready for FSDP."""

import torch
from composer.metrics import LanguageCrossEntropy, LanguagePerplexity
from composer.utils import dist
from torch import Tensor, nn
from torchmetrics import Metric
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from padless.batching.distributed import all_finish_together
from padless.cli.meta_weights import ModuleInitialiser
from padless.cli.model import load_model
from padless.config.model import DPOKeys, ModelKeys, parse_model
from padless.config.values import YamlMapping
from padless.integrations.composer.models import CausalLM, FlatRowModel
from padless.integrations.composer.preference import DPO, RewardModel
from padless.util.errors import PadlessError, warn_once
from padless.util.labels import IGNORED

_WRAPPERS = {"padless_causal_lm": CausalLM, "padless_dpo": DPO, "padless_reward": RewardModel}


class TokenAccuracy(Metric):
    """This is the share of targets that the model predicts.

    Its name and state are those of Foundry's metric, so that logs and checkpoints carry over.
    """

    correct_tokens: Tensor
    total_tokens: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("correct_tokens", "total_tokens"):
            self.add_state(name, torch.tensor(0), "sum")

    def update(self, logits: Tensor, targets: Tensor) -> None:
        self.correct_tokens += (logits.argmax(-1) == targets).sum()
        self.total_tokens += (targets != IGNORED).sum()

    def compute(self) -> Tensor:
        return self.correct_tokens / self.total_tokens


def build_model(values: YamlMapping, tokenizer: PreTrainedTokenizerBase, fsdp: YamlMapping | None) -> FlatRowModel:
    """Build Composer's model from the keys under `model`. All ranks call this together.

    It completes `fsdp`, the `fsdp_config`, with what the model's keys need.
    """
    keys = parse_model(values)
    has_weights = _has_weights(keys, fsdp)
    with all_finish_together():
        model = load_model(keys, has_weights=has_weights)
    if fsdp is not None:
        _prepare_for_fsdp(model, keys, fsdp)

    def metrics() -> list[Metric]:
        return [LanguageCrossEntropy(), LanguagePerplexity(), TokenAccuracy()]

    loss_arguments = {key: values[key] for key in (*DPOKeys.model_fields, "objective") if values.get(key) is not None}
    return _WRAPPERS[keys.name](
        model,
        tokenizer,
        share_prefixes=keys.share_prefixes,
        metrics=metrics() if keys.use_train_metrics else [],
        eval_metrics=metrics(),
        allow_embedding_resizing=keys.allow_embedding_resizing,
        should_save_peft_only=keys.should_save_peft_only,
        **loss_arguments,
    )


def _has_weights(keys: ModelKeys, fsdp: YamlMapping | None) -> bool:
    """Say whether this rank loads or initialises the weights itself. Otherwise FSDP fills them."""
    if keys.init_device != "cpu" and fsdp is None:
        warn_once(f"Without FSDP on several ranks, `init_device: {keys.init_device}` loads the model as `cpu` does.")
        return True
    if keys.init_device == "meta" and keys.pretrained:
        raise PadlessError("`model.init_device: meta` cannot load weights. Use `mixed`, or set `pretrained: false`.")
    starts_otherwise = (keys.peft_config or {}).get("init_lora_weights", True) is not True
    if keys.init_device == "meta" and (keys.pretrained_lora_id_or_path or starts_otherwise):
        raise PadlessError("`model.init_device: meta` can start LoRA only in its default way. Use `mixed`.")
    if keys.init_device == "mixed":
        return dist.get_global_rank() == 0
    return keys.init_device == "cpu"


def _layers_of(model: nn.Module) -> set[nn.Module]:
    """Return the layers that transformers keeps whole, or else those of the model's longest list of modules."""
    modules = list(model.modules())
    class_names: set[str] = set()
    for module in modules:
        class_names.update(getattr(module, "_no_split_modules", None) or ())
    if not any(type(module).__name__ in class_names for module in modules):
        module_lists = [module for module in modules if isinstance(module, nn.ModuleList)]
        class_names = {type(layer).__name__ for layer in max(module_lists, key=len)}
    return {module for module in modules if type(module).__name__ in class_names}


def _prepare_for_fsdp(model: PreTrainedModel, keys: ModelKeys, fsdp: YamlMapping) -> None:
    """Set the attributes that Composer reads. Each layer is a unit, and embeddings and head stay with the root."""
    layers = _layers_of(model)
    model.fsdp_wrap_fn = model.activation_checkpointing_fn = lambda module: module in layers
    if not fsdp.get("use_orig_params", True):  # A flat parameter is then all trained, or all frozen.
        for name, module in model.named_modules():
            is_adapter = "lora_" in name and isinstance(module, nn.Linear)
            if is_adapter:
                module._fsdp_wrap = True
    # With `mixed`, rank 0's weights replace whatever the others have.
    model.param_init_fn = ModuleInitialiser(model, draws_weights=keys.init_device == "meta")
    if keys.init_device == "mixed":
        fsdp["sync_module_states"] = True
        fsdp.setdefault("load_monolith_rank0_only", fsdp.get("state_dict_type", "full") == "full")
    if keys.master_weights_dtype:
        given = fsdp["mixed_precision"] if isinstance(fsdp.get("mixed_precision"), dict) else {}
        fsdp["mixed_precision"] = {**given, "param_dtype": None, "keep_low_precision_grads": True}
