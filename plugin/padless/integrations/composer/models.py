"""Flat rows in Composer's model wrappers."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from composer.core import Precision, State, get_precision_context
from composer.metrics import LanguageCrossEntropy, LanguagePerplexity
from composer.models.huggingface import maybe_get_underlying_model

from padless.batching.flat import BOUNDS, is_flat
from padless.batching.layout import LayoutOptions
from padless.integrations.composer.internals import AnyConfigModel, add_to_metric
from padless.model.flops import Flops
from padless.model.hugging_face.backbone import HuggingFaceBackbone
from padless.model.hugging_face.modules import freeze_other_modalities
from padless.model.runner import FP8_TOKEN_MULTIPLE, FlatRunner, Sharing
from padless.util.labels import IGNORED

__all__ = ["CausalLM"]


def _is_accuracy(metric: Any) -> bool:
    return type(metric).__name__ == "TokenAccuracy" and type(metric).__module__.startswith(("llmfoundry.", "padless."))


def _needs_logits(metric: Any) -> bool:
    return type(metric) not in (LanguageCrossEntropy, LanguagePerplexity) and not _is_accuracy(metric)


def device_of(state: State) -> torch.device:
    return state.device.tensor_to_device(torch.zeros(())).device


class FlatRowModel(AnyConfigModel):
    """Takes flat rows itself, and leaves every other batch to the stock class that follows it."""

    def make_runner(self, inner: Any, share_prefixes: Sharing) -> FlatRunner:
        return FlatRunner(HuggingFaceBackbone(inner), share_prefixes)

    def take_flat_rows(self, share_prefixes: Sharing) -> None:
        freeze_other_modalities(self.model)
        self.runner = self.make_runner(maybe_get_underlying_model(self.model), share_prefixes)
        backbone = self.runner.backbone
        with contextlib.suppress(AttributeError, TypeError):  # Not every config says how large its attention is.
            self._flops = Flops(backbone.inner, backbone.head())
        self.model_forward_args.add(BOUNDS)

    @property
    def takes_flat_rows(self) -> bool:
        """Whether it has passed the start-up check."""
        return self.runner.abilities is not None

    def layout_options(self, state: State, *, checks_again: bool) -> LayoutOptions:
        """For a loader. All ranks ask together, since the answer may need the start-up check."""
        if state.precision == Precision.AMP_FP8:
            self.runner.token_multiple = FP8_TOKEN_MULTIPLE
        if checks_again or not self.takes_flat_rows:
            with get_precision_context(state.precision, state.precision_config, fp8_autocast_enabled=False):
                self.runner.run_check(self.model, device_of(state))
        return self.runner.layout_options(self.training)

    @torch.compiler.disable(recursive=False)
    def forward(self, batch: Any) -> Any:
        if not is_flat(batch):
            return super().forward(batch)
        needs_logits = not self.training or any(map(_needs_logits, self.get_metrics(is_train=True).values()))
        device = batch["input_ids"].device
        return self.runner(self.model, batch, device, is_training=self.training, needs_logits=needs_logits)

    def loss(self, outputs: Any, batch: Any) -> Any:
        return outputs["loss"] if is_flat(batch) else super().loss(outputs, batch)

    def eval_forward(self, batch: Any, outputs: Any = None) -> Any:
        if not is_flat(batch):
            return super().eval_forward(batch, outputs)
        outputs = self.forward(batch) if outputs is None else outputs
        self.labels = outputs.get("targets")
        return outputs.get("logits", outputs)

    def update_metric(self, batch: Any, outputs: Any, metric: Any) -> Any:
        if not (is_flat(batch) and isinstance(outputs, Mapping)):
            return super().update_metric(batch, outputs, metric)
        targets = (outputs["targets"] != IGNORED).sum()
        if _is_accuracy(metric):
            add_to_metric(metric, correct_tokens=outputs["is_right"].sum(), total_tokens=targets)
        else:
            add_to_metric(metric, sum_loss=outputs["target_losses"].sum(), total_items=targets)
        return {}

    @property
    def flops_per_batch(self) -> Flops:
        """Absent where the count cannot be made, and `speed_monitor` then leaves it out."""
        return self._flops


class CausalLM(FlatRowModel):
    """Composer's `HuggingFaceModel`, with the same arguments, for a causal model that is fed flat rows."""

    def __init__(self, model: Any, tokenizer: Any = None, *, share_prefixes: Sharing = True, **arguments: Any) -> None:
        metrics = [LanguageCrossEntropy(), LanguagePerplexity()]
        super().__init__(
            model, tokenizer, **{"use_logits": True, "shift_labels": True, "metrics": metrics, **arguments}
        )
        self.take_flat_rows(share_prefixes)
