"""A transformers model for the microbatches of `padless.Steps`."""

import inspect
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from padless.batching.flat import is_flat
from padless.batching.layout import LayoutOptions
from padless.batching.metadata import METADATA
from padless.model.device import to_device
from padless.model.hugging_face.backbone import HuggingFaceBackbone
from padless.model.runner import FlatRunner, Sharing, wrong_kind_of_batch
from padless.util.errors import PadlessError

__all__ = ["FlatModel"]


class FlatModel(nn.Module):
    """Wraps a causal language model, with or without LoRA. DDP and FSDP2 may wrap it in turn.

    The model stays what it was, as `self.model`: save it from there.
    """

    def __init__(self, model: nn.Module, *, share_prefixes: Sharing = True) -> None:
        super().__init__()
        self.model = model
        self.runner = self._make_runner(
            model.get_base_model() if hasattr(model, "peft_type") else model, share_prefixes
        )
        self.training = model.training  # `from_pretrained` gives a model in eval mode.
        self.runner.model = weakref.ref(self)
        self.runner.make_latest()

    def layout_options(self) -> LayoutOptions:
        return self.runner.layout_options(self.model.training)

    def _make_runner(self, inner: nn.Module, share_prefixes: Sharing) -> FlatRunner:
        return FlatRunner(self._language_backbone(inner), share_prefixes)

    @staticmethod
    def _language_backbone(inner: nn.Module) -> HuggingFaceBackbone:
        if not hasattr(inner, "get_output_embeddings") or inner.get_output_embeddings() is None:
            raise PadlessError(
                f"`FlatModel` takes a language model of transformers, with its head, not {type(inner).__name__}. "
                "Load it with `AutoModelForCausalLM`, and put DDP around the `FlatModel`."
            )
        return HuggingFaceBackbone(inner)

    @torch.compiler.disable(recursive=False)
    def forward(self, microbatch: Mapping[str, Any]) -> Any:
        """The loss is scaled so that the gradients of a step's microbatches add up to those of its mean."""
        device = self._device()
        if is_flat(microbatch):
            # Gradients, not the mode, tell training here, since a loop need not call `train()`.
            needs_logits = not torch.is_grad_enabled()
            output = self.runner(
                self.model, microbatch, device, is_training=self.model.training, needs_logits=needs_logits
            )
        elif self.runner.takes_pairs:
            raise wrong_kind_of_batch(has_pairs=False)
        else:
            output = self.model(**self._padded_arguments(microbatch, device))
        return self._scaled(output, microbatch)

    def generate(self, *arguments: Any, **keywords: Any) -> Any:
        """The model's own, with the weights gathered if FSDP2 has sharded this wrapper."""
        if hasattr(self, "unshard") and "_generate" not in vars(self):
            torch.distributed.fsdp.register_fsdp_forward_method(self, "_generate")
        return self._generate(*arguments, **keywords)

    def _generate(self, *arguments: Any, **keywords: Any) -> Any:
        return self.model.generate(*arguments, **keywords)

    @torch.compiler.disable
    def _device(self) -> torch.device:
        embedding = self.runner.backbone.inner.get_input_embeddings()
        weight = next(embedding.parameters())
        # Offloaded by FSDP2, a weight lies on the host and is computed with on its mesh.
        return torch.device(weight.device_mesh.device_type) if hasattr(weight, "device_mesh") else weight.device

    @torch.compiler.disable
    def _padded_arguments(self, batch: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
        known = inspect.signature(self.runner.backbone.inner.forward).parameters
        given = {name: value for name, value in batch.items() if name in known}
        given.setdefault("use_cache", False)
        return {name: to_device(value, device) if isinstance(value, Tensor) else value for name, value in given.items()}

    @torch.compiler.disable
    def _scaled(self, output: Any, microbatch: Mapping[str, Any]) -> Any:
        metadata = microbatch.get(METADATA)
        if metadata is not None and output.get("loss") is not None:
            # A stock model's mean over no targets is NaN.
            output["loss"] = (output["loss"] if any(metadata.targets) else output["loss"].nan_to_num()) * (
                metadata.loss_share * metadata.loss_scale
            )
        return output
