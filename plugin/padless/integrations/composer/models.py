"""Flat rows in Composer's model wrappers."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

import torch
from composer.core import Precision, State, get_precision_context
from composer.metrics import LanguageCrossEntropy, LanguagePerplexity
from composer.models.huggingface import maybe_get_underlying_model
from torch import Tensor, nn
from torchmetrics import Metric
from typing_extensions import Unpack

from padless.batching.fed_model import note_model
from padless.batching.flat import BOUNDS, Batch, is_flat
from padless.batching.layout import LayoutOptions
from padless.batching.metadata import METADATA
from padless.batching.rank_batches import RankBatches
from padless.integrations.composer.internals import AnyConfigModel, add_to_metric
from padless.integrations.composer.own_objective import Figures, ObjectiveLoss
from padless.integrations.composer.padded_eval import evaluate_padded, is_in_context_metric
from padless.model.backbone import Backbone
from padless.model.flops import Flops
from padless.model.hugging_face.backbone import HuggingFaceBackbone
from padless.model.hugging_face.modules import freeze_other_modalities
from padless.model.hugging_face.scoring import backbone_of
from padless.model.objective import (
    CrossEntropy,
    LiveModel,
    Objective,
    ObjectiveFunction,
    as_objective,
    check_takes_padded_batches,
    compute_loss,
)
from padless.model.padded.model_patch import ModelPatch, patch_of
from padless.model.precision import FP8_TOKEN_MULTIPLE, has_fp8_layers
from padless.model.scorer import Scorer, Sharing
from padless.util.json_value import JsonValue
from padless.util.labels import IGNORED

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

__all__ = ["CausalLM"]

# What Composer passes from one of a model's methods to the next: a mapping, logits, or generated text.
Outputs: TypeAlias = Any


class HuggingFaceModelArguments(TypedDict, total=False):
    """Composer's `HuggingFaceModel` takes these arguments after the model and the tokenizer."""

    use_logits: bool
    metrics: Sequence[Metric] | None
    eval_metrics: Sequence[Metric] | None
    shift_labels: bool | None
    allow_embedding_resizing: bool
    peft_config: "PeftConfig | None"
    should_save_peft_only: bool


def _is_accuracy(metric: Metric) -> bool:
    return type(metric).__name__ == "TokenAccuracy" and type(metric).__module__.startswith(("llmfoundry.", "padless."))


def _needs_logits(metric: Metric) -> bool:
    return type(metric) not in (LanguageCrossEntropy, LanguagePerplexity, ObjectiveLoss) and not _is_accuracy(metric)


def device_of(state: State) -> torch.device:
    """Return the device on which this rank's model computes."""
    return state.device.tensor_to_device(torch.zeros(())).device


def _precision_without_fp8(state: State) -> contextlib.AbstractContextManager[None]:
    return get_precision_context(state.precision, state.precision_config, fp8_autocast_enabled=False)


class FlatRowModel(AnyConfigModel):
    """Takes flat rows itself. Padded batches go to the stock class that follows it, whose model runs them as trees.

    A subclass calls `set_up_scorer` once the stock class is initialised. It may set another `objective` before that.
    """

    objective: Objective = CrossEntropy()
    return_logits = False  # Whether every output has the logits of all targets, though no metric needs them.
    val_metrics: "dict[str, Metric] | None"
    _figures: Figures | None = None  # Only an objective of the user's own has any.

    def make_backbone(self, inner: "PreTrainedModel") -> Backbone:
        """Return the backbone for the model, which is given without PEFT's wrapper."""
        return backbone_of(inner, self.objective.needs)

    def set_up_scorer(self, share_prefixes: Sharing, objective: ObjectiveFunction | str | None = None) -> None:
        """Make this wrapper take flat rows, with the user's objective if there is one."""
        if objective is not None:
            self.objective, self._figures = as_objective(objective), Figures()
            self.val_metrics = {**(self.val_metrics or {}), ObjectiveLoss.__name__: ObjectiveLoss()}
        freeze_other_modalities(self.model)
        backbone = self.make_backbone(maybe_get_underlying_model(self.model))
        self.scorer = Scorer(backbone, share_prefixes)
        self.objective.attach(backbone)
        self._share_prefixes = share_prefixes
        self._padded_patch: ModelPatch | None = None  # It is made for the first padded batch.
        # Not every config says how large its attention is, and one that differs by layer may refuse to.
        with contextlib.suppress(AttributeError, TypeError, RuntimeError):
            self._flops = Flops(backbone.inner, backbone.head())
        self.model_forward_args.add(BOUNDS)
        note_model(self)

    @property
    def has_passed_check(self) -> bool:
        """Whether the start-up check has run, and has found that the model can take flat rows."""
        return self.scorer.abilities is not None

    def run_check(self, state: State, *, again: bool = False) -> None:
        """Run the start-up check in the trainer's precision, unless that is done. All ranks call this together."""
        if state.precision == Precision.AMP_FP8:
            self.scorer.token_multiple = FP8_TOKEN_MULTIPLE
        if again or self.scorer.needs_check(self.model):
            with _precision_without_fp8(state):
                self.scorer.run_check(self.model, device_of(state))

    def layout_options(self) -> LayoutOptions:
        """Return what this model would do with a flat row now. A loader sizes microbatches by it."""
        return self.scorer.layout_options()

    def config_values(self) -> dict[str, JsonValue]:
        """Return the model's config as a mapping. A loader balances ranks by it."""
        return self.scorer.backbone.config.to_dict()

    def prepare_objective(self, loaders: Sequence[RankBatches], state: State) -> None:
        """Let the objective go through the data, as DPO does for its reference. All ranks call this together."""
        self.run_check(state)
        device = device_of(state)
        score = partial(
            self.scorer.score,
            self.model,
            device=device,
            needs=self.objective.needs,
            temperature=self.objective.temperature,
        )
        # Weights that are loaded only to be evaluated are no run's starting weights.
        is_only_evaluated = state.train_dataloader is None and bool(state.load_path)
        is_at_start = state.timestamp.batch == 0 and not is_only_evaluated
        with _precision_without_fp8(state):
            self.objective.prepare(LiveModel(self, self.scorer, score, device, is_at_start, state.load_path), loaders)

    @torch.compiler.disable(recursive=False)
    def forward(self, batch: Batch, *, return_logits: bool = False) -> Outputs:
        if not is_flat(batch):
            self.scorer.check_ids_on_host(batch)
            patch = self._patch_for_padded_batches()
            call = self.scorer.call_unpatched if patch is None else patch.call
            return call(super().forward, batch)
        keeps_logits = self._begin_forward() or return_logits
        device = batch["input_ids"].device
        return compute_loss(self.objective, self.scorer, self.model, batch, device, keeps_logits=keeps_logits)

    @torch.compiler.disable
    def _patch_for_padded_batches(self) -> ModelPatch | None:
        """Return None for a model that computes its padding, such as MPT, or that `padless.patch` has patched."""
        backbone = self.scorer.backbone
        is_language_model = isinstance(backbone, HuggingFaceBackbone) and backbone.predicts_tokens
        if not is_language_model or backbone.inner.config.is_encoder_decoder or patch_of(backbone.inner):
            return None
        if self._padded_patch is None:
            # `collator: padded` is the way out for a model that fails the check, so such a model is not refused.
            self._padded_patch = ModelPatch(backbone.inner, self._share_prefixes, is_required=False)
        return self._padded_patch

    @property
    def spared_padded_tokens(self) -> int:
        """How many positions of all padded batches so far were not computed, since they were padding or shared."""
        if self._padded_patch is None:
            return 0
        return self._padded_patch.counts.padded - self._padded_patch.counts.computed

    @torch.compiler.disable
    def _begin_forward(self) -> bool:
        """Make this the default model of loaders, and tell whether a metric will want the logits."""
        note_model(self)
        if self.return_logits or (not self.training and torch.is_grad_enabled()):
            return True
        metrics = self.get_metrics(is_train=self.training).values()
        return any(_needs_logits(metric) and not is_in_context_metric(metric) for metric in metrics)

    def generate(self, input_ids: Tensor, **keywords: object) -> Outputs:
        return self.scorer.call_unpatched(super().generate, input_ids, **keywords)

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor | dict[str, Tensor]:
        if is_flat(batch):
            return self._figures.beside_loss(outputs, batch) if self._figures else outputs["loss"]
        check_takes_padded_batches(self.objective, batch)
        return super().loss(outputs, batch)

    def eval_forward(self, batch: Batch, outputs: Outputs = None) -> Outputs:
        if not is_flat(batch):
            if outputs is None and self._hides_labels_from_model(batch):
                outputs = self._evaluate_padded(batch)
            return super().eval_forward(batch, outputs)
        if outputs is None:
            outputs = self.forward(batch)
        self.labels = outputs.get("targets")
        logits = outputs.get("logits")
        return logits if isinstance(logits, Tensor) and not self._figures else outputs

    def _hides_labels_from_model(self, batch: Batch) -> bool:
        """Tell whether the stock `eval_forward` would call a patched model without this padded batch's labels."""
        if batch.get("mode") == "generate" or not (self.use_logits or batch.get("mode") == "icl_task"):
            return False
        is_patched = self._patch_for_padded_batches() or patch_of(self.scorer.backbone.inner)
        return bool(is_patched) and isinstance(batch.get("labels"), Tensor)

    def _evaluate_padded(self, batch: Batch) -> Outputs:
        head = self.scorer.backbone.head()
        takes_any_tokens = head is not None and not has_fp8_layers(head) and self.config.use_return_dict
        return evaluate_padded(self.forward, batch, head if takes_any_tokens else None, shifts_labels=self.shift_labels)

    def update_metric(self, batch: Batch, outputs: Outputs, metric: Metric) -> Mapping[str, object]:
        if isinstance(metric, ObjectiveLoss):
            if is_flat(batch):
                metric.update(outputs["loss"], batch[METADATA])
            return {}
        has_only_losses = is_flat(batch) and isinstance(outputs, Mapping)  # Otherwise `outputs` are the logits.
        if not has_only_losses:
            return super().update_metric(batch, outputs, metric)
        if _needs_logits(metric):  # It is not among the model's own metrics, so nothing told the pass of it.
            with torch.no_grad():
                logits = self.forward(batch, return_logits=True)["logits"]
            return super().update_metric(batch, logits, metric)
        targets = (outputs["targets"] != IGNORED).sum()
        if _is_accuracy(metric):
            add_to_metric(metric, correct_tokens=outputs["is_right"].sum(), total_tokens=targets)
        else:
            add_to_metric(metric, sum_loss=outputs["target_losses"].sum(), total_items=targets)
        return {}

    @property
    def flops_per_batch(self) -> Flops:
        """The function that counts a batch's arithmetic. Where there is none, `speed_monitor` leaves that out."""
        return self._flops


class CausalLM(FlatRowModel):
    """Composer's `HuggingFaceModel`, for a causal language model that is fed flat rows.

    It runs padded batches as trees too, so its logits at their padding mean nothing.

    Args:
        model: A causal language model of transformers, with or without PEFT.
        tokenizer: Its tokenizer, which is saved with checkpoints.
        objective: A loss of your own, as for `FlatModel`. Its figures are logged as `loss/train/NAME`, and evaluation
            reports it as `ObjectiveLoss`.
        share_prefixes: Whether what sequences have in common is computed once. True does so only where each sequence
            gets the result that it would get alone. "always" does so under dropout too, with one draw for a prefix.
        **arguments: The other arguments of `HuggingFaceModel`. Here `use_logits` and `shift_labels` are true by
            default, and the `metrics` are cross-entropy and perplexity.

    Example:
        >>> model = padless.CausalLM(AutoModelForCausalLM.from_pretrained(name), tokenizer)
        >>> Trainer(model=model, train_dataloader=loader, max_duration="1ep").fit()
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        *,
        objective: ObjectiveFunction | str | None = None,
        share_prefixes: Sharing = True,
        **arguments: Unpack[HuggingFaceModelArguments],
    ) -> None:
        defaults = {"use_logits": True, "shift_labels": True, "metrics": [LanguageCrossEntropy(), LanguagePerplexity()]}
        super().__init__(model, tokenizer, **{**defaults, **arguments})
        self.set_up_scorer(share_prefixes, objective)
