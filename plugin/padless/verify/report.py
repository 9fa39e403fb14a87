"""The results as JSON, with the device and the versions, for a bug report."""

import importlib.metadata
import json
import math
import platform
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from padless.verify.table import Result

_PACKAGES = ("padless", "padless-core", "flash-attn", "triton", "flash-linear-attention", "mamba-ssm", "causal-conv1d")


def describe_machine(device: torch.device) -> dict[str, str | None]:
    """Return the device, and the version of all that decides which kernels run. None is a package that is absent."""
    is_cuda = device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name() if is_cuda else f"CPU, {torch.get_num_threads()} threads",
        "capability": "{}.{}".format(*torch.cuda.get_device_capability()) if is_cuda else None,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "transformers": transformers.__version__,
        **{package: _version(package) for package in _PACKAGES},
    }


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def write_report(path: Path, machine: dict[str, str | None], work: Sequence[str], results: Sequence[Result]) -> None:
    """Write the report. JSON has no NaN, so such a figure is written as text."""

    def plain(value: object) -> object:
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    rows = [{name: plain(value) for name, value in result._asdict().items()} for result in results]
    path.write_text(json.dumps({"machine": machine, "work": work, "results": rows}, indent=1) + "\n", "utf-8")
