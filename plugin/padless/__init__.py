"""Padding-free, exactly resumable data loading. The names in `__all__` are the whole public API."""

import sys
from importlib import import_module
from typing import Any

__all__ = [
    "DPO",
    "CausalLM",
    "FlatDPO",
    "FlatModel",
    "FlatReward",
    "GenerationEval",
    "Monitor",
    "PadlessError",
    "RewardModel",
    "Steps",
    "build_finetuning_loader",
    "build_preference_loader",
    "build_text_loader",
]

_MODULES = {
    "CausalLM": "padless.composer.models",
    "DPO": "padless.composer.preference",
    "FlatDPO": "padless.preference.flat_models",
    "FlatModel": "padless.model.flat_model",
    "FlatReward": "padless.preference.flat_models",
    "GenerationEval": "padless.composer.generation_eval",
    "Monitor": "padless.composer.monitor",
    "PadlessError": "padless.util.errors",
    "RewardModel": "padless.composer.preference",
    "Steps": "padless.loader.steps",
    "build_finetuning_loader": "padless.composer.data_spec",
    "build_preference_loader": "padless.composer.data_spec",
    "build_text_loader": "padless.composer.data_spec",
}

# Release 0.1 had public names in these modules, so imports from them are answered from here.
errors = monitor = sys.modules[__name__]
sys.modules.update(
    {f"{__name__}.{name}": errors for name in ("errors", "monitor", "model.composer", "evaluation.callback")}
)


def __getattr__(name: str) -> Any:
    # Imported on use, so that each name needs only its own dependencies.
    if name not in _MODULES:
        raise AttributeError(f"module 'padless' has no attribute {name!r}")
    try:
        return getattr(import_module(_MODULES[name]), name)
    except ModuleNotFoundError as error:
        if error.name != "composer":
            raise
        raise ImportError(f"`padless.{name}` needs Composer. Install padless-core's extra `composer`.") from error
