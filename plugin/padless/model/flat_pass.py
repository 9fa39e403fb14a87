"""One flat row through the model's own `forward`, which FSDP, LoRA and checkpointing rely on."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from padless.model.backbone import Backbone
from padless.model.device import at_least_fp32
from padless.model.inputs import FlatInputs
from padless.model.loss import chunked_loss
from padless.model.patching import patched_in_both_passes
from padless.util.errors import PadlessError
from padless.util.labels import IGNORED


@dataclass
class FlatOutput(ModelOutput):
    """`logits`, `targets`, `target_losses` and `is_right` have one entry for each label that is not -100."""

    loss: Tensor | None = None
    logits: Tensor | None = None  # None when the loss was chunked.
    targets: Tensor | None = None
    target_losses: Tensor | None = None
    is_right: Tensor | None = None
    sequence_losses: Tensor | None = None  # The sum for each sequence.
    computed_tokens: int | None = None
    router_loss: Tensor | None = None  # The part of `loss` that balances experts.


class FlatPass:
    """The compiler sees the model alone. All that depends on the lengths stands in methods that it leaves out."""

    def __init__(
        self, backbone: Backbone, inputs: FlatInputs, *, is_chunked: bool, differentiates_sequences: bool = False
    ) -> None:
        """With `differentiates_sequences`, gradients flow from `sequence_losses` too."""
        self._differentiates_sequences = differentiates_sequences
        longest = inputs.layout.tree.longest
        if backbone.longest_sequence and longest > backbone.longest_sequence:
            raise PadlessError(
                f"A sequence has {longest} tokens, and the model has positions for {backbone.longest_sequence}. "
                "Lower the loader's `max_seq_len`."
            )
        self._backbone, self._inputs, self._own_head = backbone, inputs, backbone.head_forward()
        self._is_chunked = is_chunked and inputs.targets is not None
        self._logit_rules, neutral = backbone.logit_rules()
        self._patches = [*backbone.patches(inputs), *backbone.checkpoint_patches, backbone.replace_head(self._head)]
        self._patches += neutral if self._is_chunked else []
        self._arguments = backbone.arguments(inputs)

    @torch.compiler.disable(recursive=False)
    def run(self, model: nn.Module) -> FlatOutput:
        self._begin()
        try:
            output = model(**self._arguments)
        finally:
            self._end()
        return self._result(output)

    @torch.compiler.disable
    def _begin(self) -> None:
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(patched_in_both_passes(self._patches))
        del self._patches  # They refer to this object, and a cycle would keep its tensors on the device.

    @torch.compiler.disable
    def _end(self) -> None:
        self._stack.close()

    @torch.compiler.disable
    def _head(self, hidden: Tensor) -> Tensor:
        hidden = hidden[:, self._inputs.read_at]
        if not self._is_chunked:
            return self._own_head(hidden)
        head = self._backbone.head()
        weighted, self._losses, self._is_right = chunked_loss(
            hidden[0],
            head.weight,
            getattr(head, "bias", None),
            self._inputs.targets,
            self._logit_rules,
            self._inputs.weights,
            is_summed=not self._differentiates_sequences,
        )
        # Return the loss as `logits`, so that FSDP's backward hook is attached to it.
        return weighted.reshape(1, -1, 1).clone()

    @torch.compiler.disable
    def _result(self, output: Any) -> FlatOutput:
        inputs, logits = self._inputs, output.logits
        computed = inputs.layout.real_tokens
        if logits.grad_fn is not None:
            logits.grad_fn.metadata["padless"] = inputs.handle  # A compiled backward pass looks the tree up.
        if inputs.targets is None:
            return FlatOutput(logits=logits, computed_tokens=computed)
        if self._is_chunked:
            weighted, losses, is_right, logits = logits.flatten(), self._losses, self._is_right, None
        else:
            exact = logits[0].to(at_least_fp32(logits.dtype))
            losses, is_right = nn.functional.cross_entropy(exact, inputs.targets, reduction="none"), None
            weighted, losses = losses if inputs.weights is None else losses * inputs.weights, losses.detach()
        count = (inputs.targets != IGNORED).sum()
        loss = weighted.sum() / count.clamp(min=1)
        router_loss = getattr(output, "aux_loss", None)
        if router_loss is not None:
            router_loss = self._backbone.router_loss_weight() * router_loss * (count > 0)  # Filler has no targets.
            loss = loss + router_loss
        terms = weighted if self._differentiates_sequences else losses
        # A preference loss is a small difference of long sums.
        by_sequence = terms.new_zeros(inputs.sequences, dtype=torch.float64)
        by_sequence = by_sequence.index_add(0, inputs.sequence_of_target, terms.double()).to(terms.dtype)
        return FlatOutput(loss, logits, inputs.targets[None], losses, is_right, by_sequence, computed, router_loss)
