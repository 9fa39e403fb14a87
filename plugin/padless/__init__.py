"""Padding-free, exactly resumable data loading for Composer. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import Any

__all__ = [
    "CausalLM",
    "GenerationEval",
    "Monitor",
    "PadlessError",
    "build_finetuning_loader",
    "build_text_loader",
]

_MODULES = {
    "CausalLM": "padless.model.composer",
    "GenerationEval": "padless.evaluation.callback",
    "Monitor": "padless.monitor",
    "PadlessError": "padless.errors",
    "build_finetuning_loader": "padless.loader",
    "build_text_loader": "padless.loader",
}


def __getattr__(name: str) -> Any:
    # Imported on use, so that the plan and the command line start without torch or Composer.
    if name not in _MODULES:
        raise AttributeError(f"module 'padless' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
