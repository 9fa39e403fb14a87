"""A contender's side of a duel: it takes one step each time it is told to. Runs in TRL's environment too."""

import json
import resource
import sys
import time
from pathlib import Path

import torch


class Turns:
    def __init__(self) -> None:
        self._memory_of_imports = _peak_memory()

    def begin_step(self) -> None:
        print("@ready", flush=True)
        if not sys.stdin.readline():
            raise SystemExit
        self._start = time.perf_counter()

    def end_step(self, loss: float, tokens: int | None = None) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self._start
        memory = (
            torch.cuda.max_memory_allocated() if torch.cuda.is_available() else _peak_memory() - self._memory_of_imports
        )
        print("@" + json.dumps({"seconds": seconds, "loss": loss, "tokens": tokens, "memory": memory}), flush=True)


def _peak_memory() -> int:
    status = Path("/proc/self/status")  # On Linux, `ru_maxrss` starts from the parent's.
    if status.exists():
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
