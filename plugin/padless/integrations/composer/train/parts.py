"""Optimizers, schedulers, algorithms, callbacks and loggers, under Foundry's names."""

import copy
import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping
from typing import cast

from composer import algorithms, callbacks, loggers, optim
from composer.profiler import JSONTraceHandler, Profiler, cyclic_schedule
from torch import nn
from torch.optim import Optimizer

from padless.config.values import YamlMapping, YamlValue
from padless.integrations.composer.train.garbage import ScheduledGarbageCollector
from padless.integrations.composer.train.hf_checkpointer import HuggingFaceCheckpointer
from padless.integrations.composer.train.lion import DecoupledLionW
from padless.util.errors import PadlessError, suggest

_PARTS: dict[str, dict[str, Callable[..., object]]] = {
    "optimizer": {"decoupled_adamw": optim.DecoupledAdamW, "decoupled_lionw": DecoupledLionW},
    "scheduler": {
        "constant_with_warmup": optim.ConstantWithWarmupScheduler,
        "cosine_with_warmup": optim.CosineAnnealingWithWarmupScheduler,
        "linear_decay_with_warmup": optim.LinearWithWarmupScheduler,
    },
    "algorithms": {
        "gradient_clipping": algorithms.GradientClipping,
        "low_precision_layernorm": algorithms.LowPrecisionLayerNorm,
        "alibi": algorithms.Alibi,
        "gated_linear_units": algorithms.GatedLinearUnits,
    },
    "callbacks": {
        "hf_checkpointer": HuggingFaceCheckpointer,
        "scheduled_gc": ScheduledGarbageCollector,
        "early_stopper": callbacks.EarlyStopper,
        "generate_callback": callbacks.Generate,
        "load_checkpoint": callbacks.LoadCheckpoint,
        "lr_monitor": callbacks.LRMonitor,
        "memory_monitor": callbacks.MemoryMonitor,
        "memory_snapshot": callbacks.MemorySnapshot,
        "nan_monitor": callbacks.NaNMonitor,
        "oom_observer": callbacks.OOMObserver,
        "optimizer_monitor": callbacks.OptimizerMonitor,
        "runtime_estimator": callbacks.RuntimeEstimator,
        "speed_monitor": callbacks.SpeedMonitor,
        "system_metrics_monitor": callbacks.SystemMetricsMonitor,
    },
    "loggers": {
        "inmemory": loggers.InMemoryLogger,
        "in_memory_logger": loggers.InMemoryLogger,
        "mlflow": loggers.MLFlowLogger,
        "mosaicml": loggers.MosaicMLLogger,
        "tensorboard": loggers.TensorboardLogger,
        "wandb": loggers.WandBLogger,
    },
}
_ONLY_IN_FOUNDRY = {
    "adalr_lion",
    "clip_lion",
    "no_op",
    "inv_sqrt_with_warmup",
    "fdiff_metrics",
    "global_lr_scaling",
    "env_logging",
    "layer_freezing",
    "mono_checkpoint_saver",
    "eval_output_logging",
    "mbmoe_tok_per_expert",
    "run_timeout",
    "loss_perp_v_len",
    "kill_loss_spike",
    "async_eval",
    "curriculum_learning",
    "dataset_swap",
}


def find_part(group: str, name: YamlValue, keys: Mapping[str, YamlValue], *leading: object) -> Callable[..., object]:
    """Look up a class in a group such as `callbacks`, by Foundry's name for it or as `module:Class`.

    It must take these keys, after some `leading` arguments.
    """
    known = _PARTS[group]
    where = f"{group}.name: {name}" if group in ("optimizer", "scheduler") else f"{group}.{name}"
    if name in _ONLY_IN_FOUNDRY:
        raise PadlessError(f"`{where}` needs LLM Foundry. Remove it, or choose from: {', '.join(known)}.")
    if name not in known and ":" not in str(name):
        raise PadlessError(f"`{where}` is not known. {suggest(name, known)} Your own is named as `module:Class`.")
    try:
        part = known.get(name) or pkgutil.resolve_name(name)
        inspect.signature(part).bind(*leading, **keys)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise PadlessError(f"In `{where}`: {error}. Correct or remove it.") from None
    return part


def build_part(group: str, name: YamlValue, keys: Mapping[str, YamlValue] | None) -> object:
    """Look up a class as `find_part` does, and build it from these keys."""
    part = find_part(group, name, keys or {})
    try:
        return part(**(keys or {}))
    except (ImportError, ValueError) as error:
        raise PadlessError(f"In `{group}`, {name}: {error}") from error


class OptimizerPlan:
    """A plan checks the `optimizer` keys before the model loads, and builds the optimizer afterwards.

    `disable_grad` and `param_groups` pick weights by regular expression.
    """

    def __init__(self, keys: Mapping[str, YamlValue]) -> None:
        self._options = copy.deepcopy(dict(keys))
        frozen = self._options.pop("disable_grad", None) or []
        self._frozen_patterns = [frozen] if isinstance(frozen, str) else frozen
        self._groups: list[YamlMapping] = self._options.pop("param_groups", None) or []
        if not all("param_str_match" in group for group in self._groups):
            raise PadlessError("Each of `optimizer.param_groups` needs a `param_str_match`.")
        name = self._options.pop("name", None)
        self._optimizer_class = cast(Callable[..., Optimizer], find_part("optimizer", name, self._options, []))

    def build(self, model: nn.Module) -> Optimizer:
        """Freeze the weights that `disable_grad` names, and put each weight in the first group that matches it."""
        ungrouped = dict(model.named_parameters())
        for name, weight in ungrouped.items():
            if any(re.search(pattern, name) for pattern in self._frozen_patterns):
                weight.requires_grad_(False)
        groups = []
        for group in self._groups:
            options = dict(group)
            pattern = options.pop("param_str_match")
            names = [name for name in ungrouped if re.search(pattern, name)]
            groups.append({"params": [ungrouped.pop(name) for name in names], **options})
        return self._optimizer_class([{"params": list(ungrouped.values())}, *groups], **self._options)


def build_profiler(keys: Mapping[str, YamlValue]) -> Profiler:
    """Build Composer's profiler from the keys under `profiler`."""
    options = dict(keys)
    try:
        schedule = cyclic_schedule(**options.pop("schedule"))
        trace_keys = options.pop("json_trace_handler", None)
        trace_handlers = [JSONTraceHandler(**trace_keys)] if trace_keys else []
        return Profiler(schedule, trace_handlers, **options)
    except (KeyError, TypeError, ValueError) as error:
        raise PadlessError(f"`profiler` needs a `schedule`, and otherwise takes Composer's keys: {error}") from None
