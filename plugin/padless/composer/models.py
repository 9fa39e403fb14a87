"""Flat rows in Composer's model wrappers."""

from collections.abc import Mapping
from typing import Any

import torch
from composer.metrics import LanguageCrossEntropy, LanguagePerplexity
from composer.models import HuggingFaceModel
from composer.models.huggingface import maybe_get_underlying_model

from padless.batches.flat import BOUNDS, is_flat
from padless.model.backbone import Backbone, FlatOutput
from padless.model.check import Abilities, check, refusal
from padless.model.flops import Flops
from padless.model.hugging_face import HuggingFaceBackbone
from padless.model.row import lay_out
from padless.util.errors import PadlessError, notice
from padless.util.labels import IGNORED

__all__ = ["CausalLM"]


def _is_accuracy(metric: Any) -> bool:
    return type(metric).__name__ == "TokenAccuracy" and type(metric).__module__.startswith("llmfoundry.")


def _needs_logits(metric: Any) -> bool:
    return type(metric) not in (LanguageCrossEntropy, LanguagePerplexity) and not _is_accuracy(metric)


class FlatRowModel(HuggingFaceModel):
    """Takes flat rows itself, and leaves every other batch to the stock class that follows it."""

    def take_flat_rows(self, backbone_class: type[Backbone], share_prefixes: bool) -> None:
        if not isinstance(share_prefixes, bool):
            raise PadlessError(f"`share_prefixes` is true or false, not {share_prefixes!r}.")
        self._backbone = backbone_class(maybe_get_underlying_model(self.model))
        self._share_prefixes = share_prefixes
        self._abilities: Abilities | None = None
        self._flops = Flops(self._backbone.inner, self._backbone.head())
        self.model_forward_args.add(BOUNDS)

    @property
    def takes_flat_rows(self) -> bool:
        """Whether it has passed the start-up check."""
        return self._abilities is not None

    def forward(self, batch: Any) -> Any:
        if not is_flat(batch):
            return super().forward(batch)
        if self._abilities is None:  # Only now is the model on its device, sharded and in its precision.
            self._abilities = check(self._backbone, self.model, batch["input_ids"].device)
        shares = self._share_prefixes
        if shares:
            obstacle = self._backbone.why_not_share(self.training)
            if not self._abilities.shares_prefixes:
                obstacle = "the start-up check found that it changes this model's logits"
            if obstacle:
                notice(f"`share_prefixes` is off, since {obstacle}.")
                shares = False
        is_chunked = self.training and self._abilities.chunks_loss
        is_chunked = is_chunked and not any(map(_needs_logits, self.get_metrics(is_train=True).values()))
        try:
            return self._backbone.run(self.model, lay_out(batch, shares_prefixes=shares), is_chunked=is_chunked)
        except NotImplementedError as error:
            raise refusal(self._backbone, str(error)) from error

    def loss(self, outputs: Any, batch: Any) -> Any:
        return outputs["loss"] if is_flat(batch) else super().loss(outputs, batch)

    def eval_forward(self, batch: Any, outputs: Any = None) -> Any:
        if not is_flat(batch):
            return super().eval_forward(batch, outputs)
        outputs = self.forward(batch) if outputs is None else outputs
        self.labels = outputs.get("targets")
        return outputs.get("logits", outputs)

    def update_metric(self, batch: Any, outputs: Any, metric: Any) -> Any:
        if is_flat(batch) and isinstance(outputs, Mapping):
            logits = _equivalent_logits(outputs, metric)
            metric.update(
                logits.to(metric.device), torch.where(outputs["targets"] == IGNORED, IGNORED, 0).to(metric.device)
            )
            return {}
        return super().update_metric(batch, outputs, metric)

    def flops_per_batch(self, batch: Any) -> int:
        return self._flops(batch)


def _equivalent_logits(outputs: FlatOutput | Mapping[str, Any], metric: Any) -> torch.Tensor:
    """Logits for two classes, the right one first, on which the metric gives what it would on the real ones."""
    if _is_accuracy(metric):
        return torch.stack([outputs["is_right"], ~outputs["is_right"]], -1).float()[None]
    losses = outputs["target_losses"].float()
    return torch.stack([-losses, torch.log(-torch.expm1(-losses))], -1)[None]


class CausalLM(FlatRowModel):
    """Composer's `HuggingFaceModel`, with the same arguments, for a causal model that is fed flat rows."""

    def __init__(self, model: Any, tokenizer: Any = None, *, share_prefixes: bool = True, **arguments: Any) -> None:
        metrics = [LanguageCrossEntropy(), LanguagePerplexity()]
        super().__init__(
            model, tokenizer, **{"use_logits": True, "shift_labels": True, "metrics": metrics, **arguments}
        )
        self.take_flat_rows(HuggingFaceBackbone, share_prefixes)
