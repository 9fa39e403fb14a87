"""The models without Foundry, ready for FSDP."""

from typing import Any

import torch
from composer.metrics import LanguageCrossEntropy, LanguagePerplexity
from composer.utils import dist
from torch import Tensor, nn
from torchmetrics import Metric

from padless.batching.distributed import all_finish_together
from padless.cli.model import load_model
from padless.config.model import DPOKeys, ModelKeys, parse_model
from padless.integrations.composer.models import CausalLM, FlatRowModel
from padless.integrations.composer.preference import DPO, RewardModel
from padless.util.errors import PadlessError, warn_once
from padless.util.labels import IGNORED


class TokenAccuracy(Metric):
    """Its name and state are those of Foundry's, so that logs and checkpoints carry over."""

    def __init__(self) -> None:
        super().__init__()
        for name in ("correct_tokens", "total_tokens"):
            self.add_state(name, torch.tensor(0), "sum")

    def update(self, logits: Tensor, targets: Tensor) -> None:
        self.correct_tokens += (logits.argmax(-1) == targets).sum()
        self.total_tokens += (targets != IGNORED).sum()

    def compute(self) -> Tensor:
        return self.correct_tokens / self.total_tokens


def build_model(values: dict[str, Any], tokenizer: Any, fsdp: dict[str, Any] | None) -> FlatRowModel:
    """All ranks call this together. It completes `fsdp` with what the model's keys need."""
    keys = parse_model(values)
    has_weights = _has_weights(keys, fsdp)
    with all_finish_together():
        model = load_model(keys, has_weights=has_weights)
    if fsdp is not None:
        _prepare_for_fsdp(model, keys, fsdp)

    def metrics() -> list[Metric]:
        return [LanguageCrossEntropy(), LanguagePerplexity(), TokenAccuracy()]

    return {"padless_causal_lm": CausalLM, "padless_dpo": DPO, "padless_reward": RewardModel}[keys.name](
        model,
        tokenizer,
        share_prefixes=keys.share_prefixes,
        metrics=metrics() if keys.use_train_metrics else [],
        eval_metrics=metrics(),
        allow_embedding_resizing=keys.allow_embedding_resizing,
        should_save_peft_only=keys.should_save_peft_only,
        **{key: values[key] for key in DPOKeys.model_fields if key in values},
    )


def _has_weights(keys: ModelKeys, fsdp: dict[str, Any] | None) -> bool:
    if keys.init_device != "cpu" and fsdp is None:
        warn_once(f"Without FSDP on several ranks, `init_device: {keys.init_device}` loads the model as `cpu` does.")
        return True
    if keys.init_device == "meta" and keys.pretrained:
        raise PadlessError("`model.init_device: meta` cannot load weights. Use `mixed`, or set `pretrained: false`.")
    return keys.init_device == "cpu" or (keys.init_device == "mixed" and dist.get_global_rank() == 0)


def _prepare_for_fsdp(model: Any, keys: ModelKeys, fsdp: dict[str, Any]) -> None:
    """Composer reads these attributes. Each layer is a unit, and the embeddings and the head stay with the root."""
    names = {name for each in model.modules() for name in getattr(each, "_no_split_modules", None) or ()}
    if not any(type(each).__name__ in names for each in model.modules()):
        longest = max((each for each in model.modules() if isinstance(each, nn.ModuleList)), key=len)
        names = {type(each).__name__ for each in longest}
    layers = {each for each in model.modules() if type(each).__name__ in names}
    model.fsdp_wrap_fn = model.activation_checkpointing_fn = lambda module: module in layers
    if not fsdp.get("use_orig_params", True):  # A flat parameter is then all trained, or all frozen.
        for name, module in model.named_modules():
            if "lora_" in name and isinstance(module, nn.Linear):
                module._fsdp_wrap = True
    # With `mixed`, rank 0's weights replace whatever the others have.
    model.param_init_fn = model._init_weights if keys.init_device == "meta" else lambda module: None
    if keys.init_device == "mixed":
        fsdp["sync_module_states"] = True
        fsdp.setdefault("load_monolith_rank0_only", fsdp.get("state_dict_type", "full") == "full")
    if keys.master_weights_dtype:
        given = fsdp["mixed_precision"] if isinstance(fsdp.get("mixed_precision"), dict) else {}
        fsdp["mixed_precision"] = {**given, "param_dtype": None, "keep_low_precision_grads": True}
