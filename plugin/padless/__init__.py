"""Padding-free, exactly resumable data loading. The names in `__all__` are the whole public API."""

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
    "CausalLM": "padless.integrations.composer.models",
    "DPO": "padless.integrations.composer.preference",
    "FlatDPO": "padless.objectives.flat_models",
    "FlatModel": "padless.model.flat_model",
    "FlatReward": "padless.objectives.flat_models",
    "GenerationEval": "padless.integrations.composer.generation_eval",
    "Monitor": "padless.integrations.composer.monitor",
    "PadlessError": "padless.util.errors",
    "RewardModel": "padless.integrations.composer.preference",
    "Steps": "padless.batching.steps",
    "build_finetuning_loader": "padless.integrations.composer.data_spec",
    "build_preference_loader": "padless.integrations.composer.data_spec",
    "build_text_loader": "padless.integrations.composer.data_spec",
}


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
