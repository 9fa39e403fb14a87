"""Timing training steps of one model on the same sequences, by each method."""

import contextlib
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from padless.model.device import is_out_of_memory
from padless.model.precision import rounding_step
from padless.verify.memory import peak_bytes
from padless.verify.methods import Method, Step
from padless.verify.table import Result, failure

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_SECONDS_OF_WARM_UP = 30


class _Trainer:
    """Takes training steps and measures them. On a GPU they run in mixed precision."""

    def __init__(self, model: "PreTrainedModel", device: torch.device) -> None:
        self._model = model
        self._device = device
        self._is_cuda = device.type == "cuda"
        has_bf16 = self._is_cuda and torch.cuda.get_device_capability() >= (8, 0)
        self._autocast_dtype = torch.bfloat16 if has_bf16 else torch.float16
        # The relative error of a gradient that rounding explains. TF32 may be on without autocast.
        self.tolerance = 0.1 if self._is_cuda else max(1e-3, 20 * rounding_step(model, device, torch.float32))
        # The weights stay put, so that every method can be held to the same gradient.
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=self._is_cuda)

    def train(self, method: Method, step: Step) -> None:
        self._optimizer.zero_grad()
        with torch.autocast("cuda", self._autocast_dtype) if self._is_cuda else contextlib.nullcontext():
            loss = method.loss(step)
        (loss * 1024).backward()  # The loss is scaled as a loss scaler would, for fp16.
        self._optimizer.step()

    def gradient(self, method: Method, step: Step) -> Tensor:
        """Take a step, and return its gradient. To spare memory, only a sample of each large weight's is kept."""
        self.train(method, step)
        samples = []
        for weight in self._model.parameters():
            if weight.grad is not None:
                stride = 1 + weight.grad.numel() // 100_003
                samples.append(weight.grad.flatten()[::stride].float())
        return torch.cat(samples)

    def warm_up(self, method: Method, steps: list[Step], *, may_shorten: bool) -> list[Step]:
        """Take each step once, since kernels are tuned for each shape. Return those that there was time for."""
        start = self._synchronized_time()
        for count, step in enumerate(steps, 1):
            self.train(method, step)
            if may_shorten and self._synchronized_time() - start > _SECONDS_OF_WARM_UP:
                return steps[:count]
        return steps

    def measure(self, method: Method, steps: list[Step]) -> tuple[float, int]:
        """Return the real tokens a second, and how many tokens were computed."""
        computed: list[int] = []
        embeddings = self._model.get_input_embeddings()
        with embeddings.register_forward_pre_hook(lambda _, inputs: computed.append(inputs[0].numel())):
            start = self._synchronized_time()
            for step in steps:
                self.train(method, step)
            seconds = self._synchronized_time() - start
        return sum(len(sequence.tokens) for step in steps for sequence in step) / seconds, sum(computed)

    def peak_bytes(self, method: Method, step: Step) -> int:
        self._optimizer.zero_grad()
        return peak_bytes(lambda: self.train(method, step), self._device)

    def _synchronized_time(self) -> float:
        if self._is_cuda:
            torch.cuda.synchronize(self._device)
        return time.perf_counter()


def time_training(
    model: "PreTrainedModel", methods: Sequence[Method], steps: list[Step], device: torch.device
) -> list[Result]:
    """Return each method's speed and memory, and how far its gradient is from that of padded batches.

    All methods take the same steps, each once before it is timed. Speed-ups are over the fastest padded method, and
    only padless's own methods can fail the run.
    """
    trainer = _Trainer(model, device)
    padded_gradient: Tensor | None = None
    results, padded_speeds = [], []
    for method in methods:
        try:
            gradient = trainer.gradient(method, steps[0])
            error = None
            if padded_gradient is not None:
                error = ((gradient - padded_gradient).norm() / padded_gradient.norm()).item()
                if not error <= trainer.tolerance:  # NaN is a mismatch too.
                    results.append(_mismatch(method, error))
                    continue
            elif method.side == "padded":
                padded_gradient = gradient
            steps = trainer.warm_up(method, steps, may_shorten=not any(result.tokens_per_second for result in results))
            memory = trainer.peak_bytes(method, max(steps, key=_longest_length))
            speed, computed = trainer.measure(method, steps)
        except Exception as exception:
            results.append(_crash(method, exception))
            continue
        padded_speeds += [speed] if method.side == "padded" else []
        token_ratio = sum(len(step) * _longest_length(step) for step in steps) / computed
        verdict = "ok" if padded_gradient is not None else "not compared"
        results.append(Result(method.name, verdict, error, speed, token_ratio=token_ratio, peak_bytes=memory))
    return [
        result._replace(speed_up=result.tokens_per_second / max(padded_speeds))
        if result.tokens_per_second and padded_speeds
        else result
        for result in results
    ]


def largest_steps_that_fit(
    model: "PreTrainedModel", padded: Method, steps: list[Step], device: torch.device
) -> list[Step]:
    """Take a quarter of each step's sequences away until the widest padded step fits the device's memory."""
    trainer = _Trainer(model, device)
    while len(steps[0]) > 1:
        try:
            for _ in range(2):  # The optimizer's state is there from the second on.
                trainer.train(padded, max(steps, key=_longest_length))
            break
        except RuntimeError as exception:
            if not is_out_of_memory(exception):
                break  # Timing meets it again, and reports it.
        steps = [step[: len(step) * 3 // 4] for step in steps]
    return steps


def _longest_length(step: Step) -> int:
    return max(len(sequence.tokens) for sequence in step)


def _mismatch(method: Method, error: float) -> Result:
    if method.side == "padless":
        return Result(method.name, "MISMATCH", error)
    return Result(method.name, "does not run", error, remark="its examples attend to each other here")


def _crash(method: Method, exception: Exception) -> Result:
    if is_out_of_memory(exception):
        return Result(method.name, "out of memory", remark="lower --batch-size")
    return failure(method.name, exception, "FAILED" if method.side == "padless" else "does not run")
