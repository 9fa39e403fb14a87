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
    "CausalLM": "padless.composer.models",
    "GenerationEval": "padless.composer.generation_eval",
    "Monitor": "padless.composer.monitor",
    "PadlessError": "padless.util.errors",
    "build_finetuning_loader": "padless.composer.data_spec",
    "build_text_loader": "padless.composer.data_spec",
}


def __getattr__(name: str) -> Any:
    # Imported on use, so that the plan and the command line start without torch or Composer.
    if name not in _MODULES:
        raise AttributeError(f"module 'padless' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
