"""Evaluating a padded batch on a tree, with the scores of the stock model."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric
from transformers.utils import ModelOutput

from padless.batching.flat import Batch
from padless.integrations.composer.internals import evaluated_metrics
from padless.util.errors import warn_once
from padless.util.labels import IGNORED


def is_in_context_metric(metric: Metric) -> bool:
    """Foundry gives every model these for evaluation. They are only ever updated with padded batches."""
    return any(parent.__name__ == "InContextLearningMetric" for parent in type(metric).__mro__)


def _are_foundrys(metrics: Iterable[Metric]) -> bool:
    return all(type(metric).__module__.startswith("llmfoundry.") for metric in metrics)


def evaluate_padded(
    forward: Callable[[Batch], ModelOutput], batch: Batch, head: nn.Module | None, *, shifts_labels: bool
) -> ModelOutput:
    """Run the model on a batch whose labels only the metrics will see, so that a tree cannot know what is read.

    Args:
        forward: Calls the patched model.
        batch: A padded batch, with its labels. It is left as it is.
        head: The model's head, if it may be given any number of tokens.
        shifts_labels: Whether a label is predicted from the position before it.
    """
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    metrics = evaluated_metrics()  # None outside a trainer's evaluation.
    is_in_context = batch.get("mode") == "icl_task" and "continuation_indices" in batch
    reads_continuations = is_in_context and all(map(is_in_context_metric, metrics or ()))
    # An in-context batch has its padding as labels too, but its metrics read only the continuations.
    labels = _continuations_as_labels(batch) if reads_continuations else batch["labels"]
    is_read = labels != IGNORED
    if shifts_labels or is_in_context:
        is_read = torch.cat([is_read[:, 1:], torch.zeros_like(is_read[:, :1])], 1)

    if _reads_padding(is_read, batch.get("attention_mask")):
        if reads_continuations:
            warn_once(
                "An in-context task has the pad token within a continuation or just before it, where Foundry masks it. "
                "Such batches share nothing. Set the task's `pad_tok_id` to a token that its texts do not have."
            )
        # With these labels the patch runs the call padded, after the start-up check that other ranks may be in.
        return forward({**inputs, "labels": labels})
    if reads_continuations and metrics and _are_foundrys(metrics) and head is not None:
        return _with_logits_only_at(is_read, head, forward, inputs)
    return forward(inputs)


def _continuations_as_labels(batch: Batch) -> Tensor:
    labels = torch.full_like(batch["labels"], IGNORED)
    for row, indices in enumerate(batch["continuation_indices"]):
        labels[row, indices] = batch["labels"][row, indices]
    return labels


def _reads_padding(is_read: Tensor, mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.shape == is_read.shape and bool((is_read & (mask == 0)).any())


def _with_logits_only_at(
    is_read: Tensor, head: nn.Module, forward: Callable[[Batch], ModelOutput], inputs: Batch
) -> ModelOutput:
    """Return logits that are zero but where they are read. To write them all would take longer than the tree does."""
    has_selected = False

    def select(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        nonlocal has_selected
        if len(arguments) != 1 or arguments[0].shape[:-1] != is_read.shape:
            return None
        has_selected = True
        return (arguments[0][is_read.to(arguments[0].device)][None],)

    with head.register_forward_pre_hook(select):
        output = forward(inputs)
    if has_selected:
        selected = output["logits"][0]
        output["logits"] = _zeros((*is_read.shape, selected.shape[-1]), like=selected)
        output["logits"][is_read.to(selected.device)] = selected
    return output


def _zeros(shape: tuple[int, ...], *, like: Tensor) -> Tensor:
    """On the host, numpy's zeros take neither time nor memory until they are written to, and torch's take both."""
    if not like.is_cpu:
        return like.new_zeros(shape)
    zero_bytes = np.zeros((*shape[:-1], shape[-1] * like.element_size()), np.uint8)
    return torch.from_numpy(zero_bytes).view(like.dtype)
