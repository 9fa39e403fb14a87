"""The ways to compute a step's loss that are compared: padded, padding-free, and with padless."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from padless.batching.flat import Batch, flat_bounds
from padless.batching.layout import LayoutOptions
from padless.batching.metadata import METADATA, BatchMetadata, with_host_copy
from padless.model.flat_model import FlatModel
from padless.model.hugging_face.backbone import HuggingFaceBackbone
from padless.model.padded.model_patch import ModelPatch
from padless.model.patching import patched_attributes
from padless.util.labels import IGNORED

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class LabelledSequence(NamedTuple):
    """The token ids of one sequence, and its labels, which are `IGNORED` where it is not trained."""

    tokens: np.ndarray
    labels: np.ndarray


Step = list[LabelledSequence]
_LossFunction = Callable[[Step], Tensor]


class Method(NamedTuple):
    """One way to batch a step's sequences and compute their loss."""

    name: str
    loss: _LossFunction
    side: Literal["padded", "padding-free", "padless"]


def _padded_batch(step: Step) -> Batch:
    def pad(rows: list[np.ndarray], fill: int) -> Tensor:
        return nn.utils.rnn.pad_sequence([torch.from_numpy(row) for row in rows], True, fill)

    return {
        "input_ids": pad([sequence.tokens for sequence in step], 0),
        "labels": pad([sequence.labels for sequence in step], IGNORED),
        "attention_mask": pad([np.ones_like(sequence.tokens) for sequence in step], 0),
    }


def _flat_batch(step: Step) -> Batch:
    def join(rows: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(rows))[None]

    lengths = [len(sequence.tokens) for sequence in step]
    return {
        "input_ids": join([sequence.tokens for sequence in step]),
        "labels": join([sequence.labels for sequence in step]),
        "position_ids": join([np.arange(length) for length in lengths]),
        **flat_bounds(lengths),
    }


def _stock_loss(
    model: "PreTrainedModel", attention_name: str, collate: Callable[[Step], Batch], device: torch.device
) -> _LossFunction:
    """Return a function that computes a step's loss as transformers does, with the attention of this name."""
    patches = HuggingFaceBackbone(model).attention_named(attention_name)

    def loss(step: Step) -> Tensor:
        batch = {name: value.to(device) if torch.is_tensor(value) else value for name, value in collate(step).items()}
        with patched_attributes(*patches):
            return model(**batch, use_cache=False).loss

    return loss


def _padless_loss(model: "PreTrainedModel", *, shares_prefixes: bool) -> _LossFunction:
    """Return a function that computes a step's loss with padless, on a batch such as its loader makes."""
    flat_model = FlatModel(model, share_prefixes=shares_prefixes)

    def loss(step: Step) -> Tensor:
        lengths = [len(sequence.tokens) for sequence in step]
        target_counts = [int((sequence.labels != IGNORED).sum()) for sequence in step]
        metadata = BatchMetadata(lengths, target_counts, [0] * len(lengths))
        batch = with_host_copy({**_flat_batch(step), METADATA: metadata}, LayoutOptions(shares_prefixes))
        return flat_model(batch).loss

    return loss


def _without_cudnn(loss: _LossFunction) -> _LossFunction:
    """cuDNN's attention plans anew for each shape, and padded batches have many."""

    def wrapped(step: Step) -> Tensor:
        with sdpa_kernel(_WITHOUT_CUDNN):
            return loss(step)

    return wrapped


def methods_for(model: "PreTrainedModel", device: torch.device) -> list[Method]:
    """Return the methods to time. The padded ones come first, one for each attention that the device offers."""
    has_flash_attn = device.type == "cuda" and importlib.util.find_spec("flash_attn")
    attention = model.config._attn_implementation
    padded_loss = _stock_loss(model, attention, _padded_batch, device)
    padded = {attention: padded_loss}
    if device.type == "cuda" and attention == "sdpa":
        padded["sdpa without cuDNN"] = _without_cudnn(padded_loss)
    if has_flash_attn:
        padded["flash_attention_2"] = _stock_loss(model, "flash_attention_2", _padded_batch, device)
    flat_attention = "flash_attention_2" if has_flash_attn else "sdpa"
    padding_free_loss = _stock_loss(model, flat_attention, _flat_batch, device)
    return [
        *(Method(f"padded to the longest, {name}", loss, "padded") for name, loss in padded.items()),
        Method(f"transformers' padding-free, {flat_attention}", padding_free_loss, "padding-free"),
        Method("padless, no sharing", _padless_loss(model, shares_prefixes=False), "padless"),
        Method("padless, sharing prefixes", _padless_loss(model, shares_prefixes=True), "padless"),
        Method("padless.patch, on the padded batches", partial(ModelPatch(model).call, padded_loss), "padless"),
    ]
