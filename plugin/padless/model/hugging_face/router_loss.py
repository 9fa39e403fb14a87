"""Keeping the loss that balances experts exact on a tree, where a shared token counts once for each sequence."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from padless.model.device import to_device
from padless.model.inputs import FlatInputs
from padless.model.patching import Patch


def mask_of_fed_tokens(inputs: FlatInputs) -> Tensor:
    """Return the mask to give the whole model, which takes the tokens of its router's loss from it."""
    return inputs.is_real.new_ones(1, len(inputs.layout.computed_index))


def router_logits_patch(decoder: nn.Module, inputs: FlatInputs) -> Patch:
    """Return the patch with which the decoder runs on the tree, and gives router logits for every token that is fed."""
    return decoder, "forward", partial(_run_decoder, decoder.forward, inputs)


@torch.compiler.disable(recursive=False)
def _run_decoder(
    forward: Callable[..., ModelOutput], inputs: FlatInputs, /, *args: object, **kwargs: object
) -> ModelOutput:
    kwargs["attention_mask"] = inputs.is_real
    return _repeat_router_logits(forward(*args, **kwargs), inputs)


@torch.compiler.disable
def _repeat_router_logits(output: ModelOutput, inputs: FlatInputs) -> ModelOutput:
    if any("loss" in name for name in output):
        raise NotImplementedError("its decoder computes the router's loss itself")
    index = to_device(inputs.layout.computed_index, inputs.input_ids.device)

    def repeated(logits: object) -> Tensor | None:
        if logits is None:  # The layer has no experts.
            return None
        if not isinstance(logits, Tensor) or logits.shape[:-1].numel() != inputs.layout.tree.size:
            raise NotImplementedError("its router's logits do not have a row for each token")
        return logits.index_select(-2, index.to(logits.device))

    if output.get("router_logits") is not None:
        output["router_logits"] = tuple(map(repeated, output["router_logits"]))
    return output
