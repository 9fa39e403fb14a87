"""Training steps of one model on the same sequences, in each way that it can be fed."""

import contextlib
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any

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
from padless.verify.table import Line, failure

Example = tuple[np.ndarray, np.ndarray]  # Tokens and labels.
Way = Callable[[list[Example]], Tensor]

_SECONDS_FOR_EACH_WAY = 40


def _padded(examples: list[Example]) -> Batch:
    def rows(values: Any, fill: int) -> Tensor:
        return nn.utils.rnn.pad_sequence([torch.from_numpy(each) for each in values], True, fill)

    tokens, labels = zip(*examples, strict=True)
    mask = rows(map(np.ones_like, tokens), 0)
    return {"input_ids": rows(tokens, 0), "labels": rows(labels, IGNORED), "attention_mask": mask}


def _flat(examples: list[Example]) -> Batch:
    tokens, labels = zip(*examples, strict=True)
    parts = {"input_ids": tokens, "labels": labels, "position_ids": [np.arange(len(each)) for each in tokens]}
    tensors = {name: torch.from_numpy(np.concatenate(own))[None] for name, own in parts.items()}
    return {**tensors, **flat_bounds([len(each) for each in tokens])}


def _ways(model: Any, device: torch.device) -> dict[str, Way]:
    def stock(attention: str, collate: Callable[[list[Example]], Batch]) -> Way:
        patches = HuggingFaceBackbone(model).attention_named(attention)

        def loss(examples: list[Example]) -> Tensor:
            batch = {
                name: each.to(device) if torch.is_tensor(each) else each for name, each in collate(examples).items()
            }
            with patched_attributes(*patches):
                return model(**batch, use_cache=False).loss

        return loss

    def ours(shares: bool) -> Way:
        flat_model = FlatModel(model, share_prefixes=shares)

        def loss(examples: list[Example]) -> Tensor:
            lengths = [len(tokens) for tokens, _ in examples]
            metadata = BatchMetadata(
                lengths, [int((labels != IGNORED).sum()) for _, labels in examples], [0] * len(lengths)
            )
            return flat_model(with_host_copy({**_flat(examples), METADATA: metadata}, LayoutOptions(shares))).loss

        return loss

    has_flash_attn = device.type == "cuda" and importlib.util.find_spec("flash_attn")
    own_attention, flat_attention = model.config._attn_implementation, "flash_attention_2" if has_flash_attn else "sdpa"
    return {
        f"padded to the longest, {own_attention}": stock(own_attention, _padded),
        f"transformers' padding-free, {flat_attention}": stock(flat_attention, _flat),
        "padless, no sharing": ours(False),
        "padless, sharing prefixes": ours(True),
    }


class _Trainer:
    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device = model, device
        self.is_half = device.type == "cuda"
        self._dtype = torch.bfloat16 if self.is_half and torch.cuda.get_device_capability() >= (8, 0) else torch.float16
        # The weights stay put, so that every way can be held to the same gradient.
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=self.is_half)

    def step(self, way: Way, examples: list[Example]) -> None:
        self._optimizer.zero_grad()
        with torch.autocast("cuda", self._dtype) if self.is_half else contextlib.nullcontext():
            loss = way(examples)
        (loss * 1024).backward()  # As a loss scaler would, for fp16.
        self._optimizer.step()

    def gradient(self, way: Way, examples: list[Example]) -> Tensor:
        """A sample of each weight's, to spare memory."""
        self.step(way, examples)
        gradients = (each.grad.flatten() for each in self._model.parameters() if each.grad is not None)
        return torch.cat([each[:: 1 + len(each) // 100_003].float() for each in gradients])

    def tokens_a_second(self, way: Way, steps: list[list[Example]]) -> float:
        tokens, start = 0, self._now()
        for examples in steps:
            self.step(way, examples)
            tokens += sum(len(each) for each, _ in examples)
            if time.perf_counter() - start > _SECONDS_FOR_EACH_WAY:
                break
        return tokens / (self._now() - start)

    def peak_bytes(self, way: Way, examples: list[Example]) -> int:
        self._optimizer.zero_grad()
        return peak_bytes(lambda: self.step(way, examples), self._device)

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()


def time_training(model: Any, steps: list[list[Example]], device: torch.device) -> Iterator[Line]:
    """Gradients and speeds are held against those of the first way. Only padless's own can fail the run."""
    trainer = _Trainer(model, device)
    largest = max(steps, key=lambda examples: max(len(tokens) for tokens, _ in examples))
    expected = baseline = None
    for number, (name, way) in enumerate(_ways(model, device).items()):
        is_ours = name.startswith("padless")
        try:
            gradient = trainer.gradient(way, steps[0])  # This also warms up.
            expected = gradient if number == 0 else expected
            error = None if number == 0 or expected is None else ((gradient - expected).norm() / expected.norm()).item()
            if error is not None and not error <= (0.1 if trainer.is_half else 1e-3):
                remark = "" if is_ours else "its examples attend to each other here"
                yield Line(name, "MISMATCH" if is_ours else "does not run", error, remark=remark)
                continue
            memory, speed = trainer.peak_bytes(way, largest), trainer.tokens_a_second(way, steps)
        except Exception as fault:
            if is_out_of_memory(fault):
                yield Line(name, "out of memory", remark="lower --batch-size")
            else:
                yield failure(name, fault, "FAILED" if is_ours else "does not run")
            continue
        baseline = speed if number == 0 else baseline
        verdict = "ok" if number == 0 or error is not None else "not compared"
        yield Line(name, verdict, error, speed, baseline and speed / baseline, memory)
