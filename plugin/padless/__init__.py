"""Padding-free, exactly resumable data loading. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING

# A public name stands twice: among these imports, which type checkers read, and in the table below.
if TYPE_CHECKING:
    from padless.batching.origins import Origin as Origin
    from padless.batching.origins import origins as origins
    from padless.batching.steps import Step as Step
    from padless.batching.steps import Steps as Steps
    from padless.integrations.composer.data_spec import build_finetuning_loader as build_finetuning_loader
    from padless.integrations.composer.data_spec import build_groups_loader as build_groups_loader
    from padless.integrations.composer.data_spec import build_preference_loader as build_preference_loader
    from padless.integrations.composer.data_spec import build_text_loader as build_text_loader
    from padless.integrations.composer.generation_eval import GenerationEval as GenerationEval
    from padless.integrations.composer.models import CausalLM as CausalLM
    from padless.integrations.composer.monitor import Monitor as Monitor
    from padless.integrations.composer.preference import DPO as DPO
    from padless.integrations.composer.preference import RewardModel as RewardModel
    from padless.integrations.transformers.patch import patch as patch
    from padless.integrations.transformers.patch import unpatch as unpatch
    from padless.model.flat_model import FlatModel as FlatModel
    from padless.model.objective import FlatOutput as FlatOutput
    from padless.model.objective import Objective as Objective
    from padless.model.scores import Scores as Scores
    from padless.objectives.flat_models import FlatDPO as FlatDPO
    from padless.objectives.flat_models import FlatReward as FlatReward
    from padless.objectives.pairs import PairOutput as PairOutput
    from padless.util.errors import PadlessError as PadlessError

_MODULES = {
    "CausalLM": "padless.integrations.composer.models",
    "DPO": "padless.integrations.composer.preference",
    "FlatDPO": "padless.objectives.flat_models",
    "FlatModel": "padless.model.flat_model",
    "FlatOutput": "padless.model.objective",
    "FlatReward": "padless.objectives.flat_models",
    "GenerationEval": "padless.integrations.composer.generation_eval",
    "Monitor": "padless.integrations.composer.monitor",
    "Objective": "padless.model.objective",
    "Origin": "padless.batching.origins",
    "PadlessError": "padless.util.errors",
    "PairOutput": "padless.objectives.pairs",
    "RewardModel": "padless.integrations.composer.preference",
    "Scores": "padless.model.scores",
    "Step": "padless.batching.steps",
    "Steps": "padless.batching.steps",
    "build_finetuning_loader": "padless.integrations.composer.data_spec",
    "build_groups_loader": "padless.integrations.composer.data_spec",
    "build_preference_loader": "padless.integrations.composer.data_spec",
    "build_text_loader": "padless.integrations.composer.data_spec",
    "origins": "padless.batching.origins",
    "patch": "padless.integrations.transformers.patch",
    "unpatch": "padless.integrations.transformers.patch",
}

# A type checker that saw `__getattr__` would accept any name, a misspelt one too.
if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        """Import a public name when it is used, so that each name needs only its own dependencies."""
        if name not in _MODULES:
            raise AttributeError(f"module 'padless' has no attribute {name!r}")
        try:
            return getattr(import_module(_MODULES[name]), name)
        except ModuleNotFoundError as error:
            if error.name != "composer":
                raise
            raise ImportError(f"`padless.{name}` needs Composer. Install padless-core's extra `composer`.") from error
