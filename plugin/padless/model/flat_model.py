"""A transformers model for the microbatches of `padless.Steps`."""

import inspect
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from padless.batching.fed_model import note_model
from padless.batching.flat import Batch, is_flat
from padless.batching.layout import LayoutOptions
from padless.batching.metadata import METADATA, BatchMetadata
from padless.model.device import to_device
from padless.model.fsdp_mean import average_sharded_gradients
from padless.model.hugging_face.scoring import backbone_of
from padless.model.objective import (
    FlatOutput,
    LiveModel,
    ObjectiveFunction,
    as_objective,
    check_takes_padded_batches,
    compute_loss,
)
from padless.model.scorer import Scorer, Sharing
from padless.model.scores import Scores
from padless.util.errors import PadlessError
from padless.util.json_value import JsonValue

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from padless.batching.steps import Steps

__all__ = ["FlatModel"]


class FlatModel(nn.Module):
    """A transformers model that takes the microbatches of `padless.Steps`, and returns their loss.

    DDP and FSDP2 may wrap it in turn. The model stays what it was, as `self.model`: save it from there.

    Args:
        model: A causal language model with its head, with or without PEFT. For an objective that needs the "score",
            a model for sequence classification with `num_labels=1`.
        objective: A function that takes a microbatch's `Scores`, and returns its part of the step's loss, or its name
            as `module:function`. By default the loss is the mean cross-entropy of the step's targets.
        share_prefixes: Whether what sequences have in common is computed once. True does so only where each sequence
            gets the result that it would get alone. "always" does so under dropout too, with one draw for a prefix.

    Example:
        >>> model = padless.FlatModel(AutoModelForCausalLM.from_pretrained(name)).train()
        >>> for step in steps:
        ...     for microbatch in step:
        ...         model(microbatch).loss.backward()
        ...     optimizer.step()
        ...     optimizer.zero_grad()
    """

    def __init__(
        self, model: nn.Module, *, objective: ObjectiveFunction | str | None = None, share_prefixes: Sharing = True
    ) -> None:
        super().__init__()
        self.model: PreTrainedModel = model
        self.objective = as_objective(objective)
        inner = _without_peft(model)
        if self.objective.needs != "score":
            _check_is_language_model(inner)
        self.scorer = Scorer(backbone_of(inner, self.objective.needs), share_prefixes)
        self.objective.attach(self.scorer.backbone)
        self.training = model.training  # `from_pretrained` gives a model in eval mode.
        note_model(self)

    def layout_options(self) -> LayoutOptions:
        """Return what this model would do with a flat row now. `Steps` sizes microbatches by it."""
        return self.scorer.layout_options()

    def config_values(self) -> dict[str, JsonValue]:
        """Return the model's config as a mapping. `Steps` balances ranks by it."""
        return self.scorer.backbone.config.to_dict()

    def prepare_objective(self, *steps: "Steps") -> None:
        """Let the objective go through the data before training, as DPO does for its reference.

        All ranks call this together: after sharding and loading any state, and under the autocast of training.

        Args:
            steps: The `Steps` of training, and any of evaluation.
        """
        live = LiveModel(self, self.scorer, partial(self, scores_only=True), self._device(), is_at_start=True)
        self.objective.prepare(live, [loader.batches for loader in steps])
        reshard = getattr(self, "reshard", None)
        if reshard:  # FSDP2 keeps the root's weights gathered until a backward pass.
            reshard()

    @torch.compiler.disable(recursive=False)
    def forward(
        self, microbatch: Batch, *, return_logits: bool = False, scores_only: bool = False
    ) -> FlatOutput | Scores:
        """Compute a microbatch's loss, on the model's device.

        Args:
            microbatch: One of a step's microbatches, or a flat or padded batch made by hand.
            return_logits: Whether the output is to have the logits of all targets, which may take much memory.
            scores_only: Whether to return a flat batch's `Scores`, and leave the objective out. This is for use
                without gradients. It is a way through `forward`, since FSDP2 gathers the weights there.

        Returns:
            A `FlatOutput`, or the model's own output for a padded batch. The loss is scaled so that the gradients of
            a step's microbatches add up to those of the step's loss.
        """
        device = self._begin_forward()
        if scores_only:
            return self.scorer.score(
                self.model, microbatch, device, self.objective.needs, temperature=self.objective.temperature
            )
        if not is_flat(microbatch):
            output = self.scorer.call_unpatched(self.model, **self._padded_arguments(microbatch, device))
            return self._scale_stock_loss(output, microbatch)
        return compute_loss(self.objective, self.scorer, self.model, microbatch, device, keeps_logits=return_logits)

    def generate(self, *arguments: object, **keywords: object) -> "Tensor | ModelOutput":
        """Call the model's own `generate`, with the weights gathered if FSDP2 has sharded this wrapper."""
        if hasattr(self, "unshard") and "_generate" not in vars(self):
            torch.distributed.fsdp.register_fsdp_forward_method(self, "_generate")
        return self._generate(*arguments, **keywords)

    def _generate(self, *arguments: object, **keywords: object) -> "Tensor | ModelOutput":
        return self.scorer.call_unpatched(self.model.generate, *arguments, **keywords)

    @torch.compiler.disable
    def _begin_forward(self) -> torch.device:
        note_model(self)
        device = self._device()
        average_sharded_gradients(self, device)
        return device

    def _device(self) -> torch.device:
        embedding = self.scorer.backbone.inner.get_input_embeddings()
        weight = next(embedding.parameters())
        # Offloaded by FSDP2, a weight lies on the host and is computed with on its mesh.
        return torch.device(weight.device_mesh.device_type) if hasattr(weight, "device_mesh") else weight.device

    @torch.compiler.disable
    def _padded_arguments(self, batch: Batch, device: torch.device) -> dict[str, object]:
        check_takes_padded_batches(self.objective, batch)
        self.scorer.check_ids_on_host(batch)
        known = inspect.signature(self.scorer.backbone.inner.forward).parameters
        arguments: dict[str, object] = {"use_cache": False}
        for name, value in batch.items():
            if name in known:
                arguments[name] = to_device(value, device) if isinstance(value, Tensor) else value
        return arguments

    @torch.compiler.disable
    def _scale_stock_loss(self, output: ModelOutput, microbatch: Batch) -> ModelOutput:
        metadata: BatchMetadata | None = microbatch.get(METADATA)
        if metadata is None or output.get("loss") is None:
            return output
        loss = output["loss"]
        if not any(metadata.targets):
            loss = loss.nan_to_num()  # A stock model's mean over no targets is NaN.
        output["loss"] = loss * (metadata.loss_share * metadata.loss_scale)
        return output


def _without_peft(model: "PreTrainedModel") -> "PreTrainedModel":
    return model.get_base_model() if hasattr(model, "peft_type") else model


def _check_is_language_model(model: "PreTrainedModel") -> None:
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise PadlessError(
            f"`FlatModel` takes a language model of transformers, with its head, not {type(model).__name__}. "
            "Load it with `AutoModelForCausalLM`, and put DDP around the `FlatModel`."
        )
