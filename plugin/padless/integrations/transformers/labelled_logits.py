"""Letting a model compute its own loss from logits at the labelled positions alone."""

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn import functional
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils import ModelOutput

from padless.integrations.transformers.rows import Inputs
from padless.model.hugging_face.modules import names_in_forward
from padless.model.padded.model_patch import ModelPatch
from padless.util.labels import IGNORED

_TEXT_INPUTS = frozenset(
    ("input_ids", "attention_mask", "position_ids", "labels", "token_type_ids", "use_cache", "seq_idx")
) | frozenset(("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
# A `forward` that has one of these names takes a loss from every logit, or slices the logits by itself.
_NAMES_OF_OTHER_LOSSES = frozenset(("z_loss_coefficient", "contiguous"))


@contextlib.contextmanager
def logits_at_labels(model: nn.Module, patch: ModelPatch, inputs: Inputs) -> Iterator[Inputs]:
    """Yield inputs from which the model, within the block, computes the same loss and no logit that it does not need.

    The decoder's output is cut down to one row, of the hidden states that predict a label, and the labels to match.
    Where that might change the loss, the inputs are yielded as they are.

    Args:
        model: The model that is called, with PEFT's wrapper if it has one.
        patch: Its patch.
        inputs: The arguments of the call.
    """
    predicts_label = _predicts_label(inputs) if _has_plain_loss(model, patch) else None
    if predicts_label is None:
        yield inputs
        return
    rows, columns = predicts_label.nonzero(as_tuple=True)
    # The loss shifts by one, so it drops the first label and the last hidden state.
    labels = functional.pad(inputs["labels"][rows, columns + 1], (1, 0), value=IGNORED)[None]
    rows, columns = functional.pad(rows, (0, 1)), functional.pad(columns, (0, 1))

    def keep_labelled(decoder: nn.Module, args: object, output: ModelOutput | tuple[Tensor, ...]) -> object:
        hidden = output[0][rows.to(output[0].device), columns.to(output[0].device)][None]
        if not isinstance(output, ModelOutput):
            return hidden, *output[1:]
        output["last_hidden_state"] = hidden
        return output

    with patch.decoder.register_forward_hook(keep_labelled):
        yield {**inputs, "labels": labels}


def _has_plain_loss(model: nn.Module, patch: ModelPatch) -> bool:
    """Tell whether the loss is transformers' next-token cross-entropy, and nothing else reads the logits."""
    inner = patch.model
    if model is not inner:
        is_peft = type(model).__module__ == "peft.peft_model"
        if not is_peft or model.active_peft_config.is_prompt_learning:  # type: ignore[union-attr]
            return False
    model_class, names = type(inner), set(names_in_forward(inner))
    return (
        model_class.forward.__module__.startswith("transformers.models.")
        and model_class.__name__.endswith(("ForCausalLM", "LMHeadModel"))
        and patch.decoder is not inner
        and "loss_function" in names
        and not names & _NAMES_OF_OTHER_LOSSES
        and inner.loss_function is ForCausalLMLoss
        and patch.layout_options().token_multiple == 1  # An FP8 head needs a multiple of 16 tokens.
    )


def _predicts_label(inputs: Inputs) -> Tensor | None:
    """Return for each position but the last whether it predicts a label, or None if these inputs are unusual."""
    token_ids, labels, mask = inputs.get("input_ids"), inputs.get("labels"), inputs.get("attention_mask")
    if not isinstance(token_ids, Tensor) or not isinstance(labels, Tensor) or not inputs.keys() <= _TEXT_INPUTS:
        return None
    if labels.ndim != 2 or labels.shape != token_ids.shape:
        return None
    predicts_label = labels[:, 1:] != IGNORED
    if mask is None:
        return predicts_label
    # The model's patch must see a label that is predicted from padding, and let that call run padded.
    if mask.shape != labels.shape or (predicts_label & (mask[:, :-1] == 0)).any():
        return None
    return predicts_label
