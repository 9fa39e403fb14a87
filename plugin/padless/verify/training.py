"""Timing training steps of one model on the same sequences: padded, padding-free, and with padless."""

import contextlib
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from padless.batching.flat import Batch, flat_bounds
from padless.batching.layout import LayoutOptions
from padless.batching.metadata import METADATA, BatchMetadata, with_host_copy
from padless.model.device import is_out_of_memory
from padless.model.flat_model import FlatModel
from padless.model.hugging_face.backbone import HuggingFaceBackbone
from padless.model.patching import patched_attributes
from padless.util.labels import IGNORED
from padless.verify.memory import peak_bytes
from padless.verify.table import Result, failure

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_SECONDS_PER_METHOD = 40


class LabelledSequence(NamedTuple):
    """The token ids of one sequence, and its labels, which are `IGNORED` where it is not trained."""

    tokens: np.ndarray
    labels: np.ndarray


_Step = list[LabelledSequence]
_LossFunction = Callable[[_Step], Tensor]


class _Method(NamedTuple):
    """One way to batch a step's sequences and compute their loss."""

    name: str
    loss: _LossFunction
    is_padless: bool


def _padded_batch(step: _Step) -> Batch:
    def pad(rows: list[np.ndarray], fill: int) -> Tensor:
        return nn.utils.rnn.pad_sequence([torch.from_numpy(row) for row in rows], True, fill)

    return {
        "input_ids": pad([sequence.tokens for sequence in step], 0),
        "labels": pad([sequence.labels for sequence in step], IGNORED),
        "attention_mask": pad([np.ones_like(sequence.tokens) for sequence in step], 0),
    }


def _flat_batch(step: _Step) -> Batch:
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
    model: "PreTrainedModel", attention_name: str, collate: Callable[[_Step], Batch], device: torch.device
) -> _LossFunction:
    """Return a function that computes a step's loss as transformers does, with the attention of this name."""
    patches = HuggingFaceBackbone(model).attention_named(attention_name)

    def loss(step: _Step) -> Tensor:
        batch = {name: value.to(device) if torch.is_tensor(value) else value for name, value in collate(step).items()}
        with patched_attributes(*patches):
            return model(**batch, use_cache=False).loss

    return loss


def _padless_loss(model: "PreTrainedModel", *, shares_prefixes: bool) -> _LossFunction:
    """Return a function that computes a step's loss with padless, on a batch such as its loader makes."""
    flat_model = FlatModel(model, share_prefixes=shares_prefixes)

    def loss(step: _Step) -> Tensor:
        lengths = [len(sequence.tokens) for sequence in step]
        target_counts = [int((sequence.labels != IGNORED).sum()) for sequence in step]
        metadata = BatchMetadata(lengths, target_counts, [0] * len(lengths))
        batch = with_host_copy({**_flat_batch(step), METADATA: metadata}, LayoutOptions(shares_prefixes))
        return flat_model(batch).loss

    return loss


def _methods(model: "PreTrainedModel", device: torch.device) -> list[_Method]:
    """Return the methods to time. The first is the baseline."""
    has_flash_attn = device.type == "cuda" and importlib.util.find_spec("flash_attn")
    padded_attention = model.config._attn_implementation
    flat_attention = "flash_attention_2" if has_flash_attn else "sdpa"
    padded_loss = _stock_loss(model, padded_attention, _padded_batch, device)
    padding_free_loss = _stock_loss(model, flat_attention, _flat_batch, device)
    return [
        _Method(f"padded to the longest, {padded_attention}", padded_loss, is_padless=False),
        _Method(f"transformers' padding-free, {flat_attention}", padding_free_loss, is_padless=False),
        _Method("padless, no sharing", _padless_loss(model, shares_prefixes=False), is_padless=True),
        _Method("padless, sharing prefixes", _padless_loss(model, shares_prefixes=True), is_padless=True),
    ]


class _Trainer:
    """Takes training steps and measures them. On a GPU they run in mixed precision."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._is_cuda = device.type == "cuda"
        has_bf16 = self._is_cuda and torch.cuda.get_device_capability() >= (8, 0)
        self._autocast_dtype = torch.bfloat16 if has_bf16 else torch.float16
        self.tolerance = 0.1 if self._is_cuda else 1e-3  # The relative error of a gradient that rounding explains.
        # The weights stay put, so that every method can be held to the same gradient.
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=self._is_cuda)

    def train(self, method: _Method, step: _Step) -> None:
        self._optimizer.zero_grad()
        with torch.autocast("cuda", self._autocast_dtype) if self._is_cuda else contextlib.nullcontext():
            loss = method.loss(step)
        (loss * 1024).backward()  # The loss is scaled as a loss scaler would, for fp16.
        self._optimizer.step()

    def gradient(self, method: _Method, step: _Step) -> Tensor:
        """Take a step, and return its gradient. To spare memory, only a sample of each large weight's is kept."""
        self.train(method, step)
        samples = []
        for weight in self._model.parameters():
            if weight.grad is not None:
                stride = 1 + weight.grad.numel() // 100_003
                samples.append(weight.grad.flatten()[::stride].float())
        return torch.cat(samples)

    def tokens_per_second(self, method: _Method, steps: list[_Step]) -> float:
        token_count = 0
        start = self._synchronized_time()
        for step in steps:
            self.train(method, step)
            token_count += sum(len(sequence.tokens) for sequence in step)
            if time.perf_counter() - start > _SECONDS_PER_METHOD:
                break
        return token_count / (self._synchronized_time() - start)

    def peak_bytes(self, method: _Method, step: _Step) -> int:
        self._optimizer.zero_grad()
        return peak_bytes(lambda: self.train(method, step), self._device)

    def _synchronized_time(self) -> float:
        if self._is_cuda:
            torch.cuda.synchronize(self._device)
        return time.perf_counter()


def time_training(model: "PreTrainedModel", steps: list[_Step], device: torch.device) -> Iterator[Result]:
    """Yield each method's speed and memory, and how far its gradient is from that of padded batches.

    Only padless's own methods can fail the run.
    """
    trainer = _Trainer(model, device)
    longest_step = max(steps, key=_longest_length)
    methods = _methods(model, device)
    baseline_gradient: Tensor | None = None
    baseline_speed: float | None = None
    for method in methods:
        is_baseline = method is methods[0]
        error = None
        try:
            gradient = trainer.gradient(method, steps[0])  # This also warms up.
            if is_baseline:
                baseline_gradient = gradient
            elif baseline_gradient is not None:
                error = ((gradient - baseline_gradient).norm() / baseline_gradient.norm()).item()
                if not error <= trainer.tolerance:  # NaN is a mismatch too.
                    yield _mismatch(method, error)
                    continue
            memory = trainer.peak_bytes(method, longest_step)
            speed = trainer.tokens_per_second(method, steps)
        except Exception as exception:
            yield _crash(method, exception)
            continue
        if is_baseline:
            baseline_speed = speed
        verdict = "ok" if is_baseline or error is not None else "not compared"
        speed_up = speed / baseline_speed if baseline_speed else None
        yield Result(method.name, verdict, error, speed, speed_up, memory)


def _longest_length(step: _Step) -> int:
    return max(len(sequence.tokens) for sequence in step)


def _mismatch(method: _Method, error: float) -> Result:
    if method.is_padless:
        return Result(method.name, "MISMATCH", error)
    return Result(method.name, "does not run", error, remark="its examples attend to each other here")


def _crash(method: _Method, exception: Exception) -> Result:
    if is_out_of_memory(exception):
        return Result(method.name, "out of memory", remark="lower --batch-size")
    return failure(method.name, exception, "FAILED" if method.is_padless else "does not run")
