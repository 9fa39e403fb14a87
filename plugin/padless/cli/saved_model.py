"""A YAML's model with a checkpoint's weights, for the commands that run it without a trainer."""

import contextlib
import os
import pickle
from pathlib import Path

import torch
from torch import distributed

from padless.cli.model import load_model
from padless.cli.run_config import model_keys_for
from padless.cli.training_yaml import TrainingYaml
from padless.config.model import parse_model
from padless.config.values import YamlMapping
from padless.model.flat_model import FlatModel
from padless.model.objective import Objective
from padless.model.unpickling import load_checkpoint
from padless.util.errors import PadlessError

_AUTOCAST_DTYPES = {"fp32": None, "amp_fp16": torch.float16, "amp_bf16": torch.bfloat16}


def set_up_device() -> torch.device:
    """Choose this rank's device, and join the process group if there are other ranks."""
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def autocast_for(config: TrainingYaml, device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Return the context of the YAML's `precision`. A CPU computes in the weights' own type."""
    precision = config.get("precision", "amp_bf16")
    if precision not in _AUTOCAST_DTYPES:
        raise PadlessError(f"`precision: {precision}` needs Composer. Choose from: {', '.join(_AUTOCAST_DTYPES)}.")
    dtype = _AUTOCAST_DTYPES[precision]
    return torch.autocast("cuda", dtype) if dtype is not None and device.type == "cuda" else contextlib.nullcontext()


def load_saved_model(
    config: TrainingYaml, keys: YamlMapping, checkpoint: str | None, objective: Objective | None = None
) -> tuple[FlatModel, int]:
    """Return the model of these keys with any checkpoint's weights, and that checkpoint's step."""
    if "://" in (checkpoint or ""):
        raise PadlessError(f"{checkpoint} needs Composer's object stores. Download it, and give its path.")
    keys, checkpoint = model_keys_for(keys, checkpoint)
    torch.manual_seed(config.get("seed", 17))
    parsed = parse_model(keys)
    model = FlatModel(load_model(parsed), objective=objective, share_prefixes=parsed.share_prefixes)
    return model, _load_composer_checkpoint(model, Path(checkpoint)) if checkpoint else 0


def _load_composer_checkpoint(model: FlatModel, path: Path) -> int:
    """Load a checkpoint's weights, and return its step. Composer's wrapper names the weights as `FlatModel` does."""
    if path.is_dir():
        raise PadlessError(
            f"{path} is a sharded checkpoint. Export it, or use `padless evaluate` with the extra `composer`."
        )
    try:
        state = load_checkpoint(path)["state"]
        missing, unexpected = model.load_state_dict(state["model"], strict=False)
    except (OSError, RuntimeError, KeyError, TypeError, EOFError, pickle.UnpicklingError) as error:
        raise PadlessError(f"Cannot load {path} as a checkpoint of Composer: {error}") from None
    if hasattr(model.model, "peft_type"):  # A LoRA checkpoint holds only the adapter, and any score head.
        missing = [name for name in missing if "lora_" in name or ".score." in name]
    if mismatched := unexpected + missing:
        raise PadlessError(f"{path} is not a checkpoint of the YAML's model: only one of them has `{mismatched[0]}`.")
    return int(state.get("timestamp", {}).get("Timestamp", {}).get("batch", 0))
