"""One pass over a tree, through the model's own `forward`, which FSDP, LoRA and checkpointing rely on.

torch.compile sees the model alone. All that depends on the lengths stands in functions that it leaves out, and a
function that leads to the model calls nothing but such functions.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from padless.model.adapters import zero_loss_patch
from padless.model.backbone import Backbone
from padless.model.inputs import FlatInputs
from padless.model.patching import Patch, check_is_own_pass, patched_in_both_passes
from padless.util.errors import PadlessError


class PassOutput(NamedTuple):
    """What one pass gives."""

    from_head: Tensor  # What the head returned, after anything that the model does to its logits.
    router_loss: Tensor | None  # The loss that balances experts, without its weight.
    regulariser: Tensor | None  # The loss that an adapter adds, as AdaLoRA does.
    from_model: ModelOutput


@torch.compiler.disable(recursive=False)
def run_pass(
    backbone: Backbone,
    model: Callable[..., ModelOutput],
    inputs: FlatInputs,
    head: Callable[[Tensor], Tensor],
    patches: Sequence[Patch] = (),
) -> PassOutput:
    """Run the model on a tree, with `head` in the place of its own.

    Args:
        backbone: Says how this family of models is kept within sequences.
        model: The backbone's model, in whatever wraps it, such as FSDP or LoRA.
        inputs: The tree's tokens.
        head: Takes the last hidden states, `[1, computed tokens, width]`. It runs inside the model's `forward`, where
            FSDP has gathered the weights of the model's own head.
        patches: Any other changes to the model that hold for this pass.

    Raises:
        NotImplementedError: If the model does something that cannot be done on a tree.
    """
    arguments, undo = _patch_model(backbone, inputs, head, patches)
    try:
        output = model(**arguments)
    finally:
        _restore_model(undo)
    return _read_output(backbone, output, inputs)


@torch.compiler.disable
def _patch_model(
    backbone: Backbone, inputs: FlatInputs, head: Callable[[Tensor], Tensor], other_patches: Sequence[Patch]
) -> tuple[dict[str, object], contextlib.ExitStack]:
    """Return the arguments of the model's `forward`, and what undoes the patches."""
    longest = inputs.layout.tree.longest
    if backbone.longest_sequence and longest > backbone.longest_sequence:
        raise PadlessError(
            f"A sequence has {longest} tokens, and the model has positions for {backbone.longest_sequence}. "
            "Lower the loader's `max_seq_len`."
        )
    head_patch = backbone.replace_head(partial(_call_head, head))
    patches = [*backbone.patches(inputs), *backbone.checkpoint_patches, head_patch, *other_patches]
    patches += backbone.dropout_patches()
    if backbone.has_regulariser:
        patches.append(zero_loss_patch(backbone.inner))
    arguments = backbone.arguments(inputs)
    undo = contextlib.ExitStack()
    undo.enter_context(patched_in_both_passes(patches))
    return arguments, undo


@torch.compiler.disable
def _call_head(head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    check_is_own_pass()
    return head(hidden)


@torch.compiler.disable
def _restore_model(undo: contextlib.ExitStack) -> None:
    undo.close()


@torch.compiler.disable
def _read_output(backbone: Backbone, output: ModelOutput, inputs: FlatInputs) -> PassOutput:
    if output.logits.grad_fn is not None:
        # A compiled backward pass looks the tree up, so the graph must keep it alive.
        output.logits.grad_fn.metadata["padless"] = inputs.handle
    regulariser = output.loss if backbone.has_regulariser else None
    return PassOutput(output.logits, getattr(output, "aux_loss", None), regulariser, output)
