"""A contender's side of a duel: it takes one step each time it is told to. Runs in TRL's environment too."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch


class SavedTensors(torch.autograd.graph.saved_tensors_hooks):
    """Counts the bytes that a forward pass keeps for the backward pass, without the weights."""

    def __init__(self, model: torch.nn.Module) -> None:
        seen, self.bytes = {each.untyped_storage().data_ptr() for each in model.parameters()}, 0

        def count(tensor: torch.Tensor) -> torch.Tensor:
            storage = tensor.untyped_storage()
            self.bytes += storage.nbytes() * (storage.data_ptr() not in seen)
            seen.add(storage.data_ptr())
            return tensor.detach()

        super().__init__(count, lambda tensor: tensor)

    def __enter__(self) -> "SavedTensors":
        super().__enter__()
        return self


class Turns:
    def __init__(self) -> None:
        self._memory_of_imports, self.computed = _peak_memory(), 0

    def count_tokens_of(self, model: Any) -> None:
        def count(module: Any, inputs: Any) -> None:
            self.computed += inputs[0].numel()

        self._model = model
        model.get_input_embeddings().register_forward_pre_hook(count)

    def begin_step(self) -> None:
        print("@ready", flush=True)
        if not sys.stdin.readline():
            raise SystemExit
        self._start, self.computed, self._activations = self.now(), 0, 0

    def begin_forward(self) -> None:
        self._saved = SavedTensors(self._model).__enter__()

    def end_forward(self) -> None:
        self._saved.__exit__()
        self._activations = max(self._activations, self._saved.bytes)

    @staticmethod
    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def end_step(self, loss: float, seconds_left_out: float = 0, **more: Any) -> None:
        seconds = self.now() - self._start + seconds_left_out
        memory = (
            torch.cuda.max_memory_allocated() if torch.cuda.is_available() else _peak_memory() - self._memory_of_imports
        )
        more.update(computed=self.computed, activations=self._activations)
        print("@" + json.dumps({"seconds": seconds, "loss": loss, "memory": memory, **more}), flush=True)


def _peak_memory() -> int:
    status = Path("/proc/self/status")  # On Linux, `ru_maxrss` starts from the parent's.
    if status.exists():
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
