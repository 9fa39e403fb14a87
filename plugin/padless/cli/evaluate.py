"""`padless evaluate` where there is no Composer. Under torchrun, each rank holds the whole model."""

import contextlib
import os
import pickle
from functools import partial
from pathlib import Path

import torch
from torch import distributed

from padless.batching.distributed import rank_and_world_size
from padless.cli.model import load_model
from padless.cli.run_config import evaluation_keys, evaluation_overwrites, model_keys_for, training_keys
from padless.cli.training_yaml import TrainingYaml
from padless.config.evaluation import CALLBACK_NAME, EvaluationKeys
from padless.config.model import parse_model
from padless.evaluation.metrics import Summary
from padless.evaluation.sets import EvaluatedModel, Evaluation
from padless.model.flat_model import FlatModel
from padless.model.unpickling import load_checkpoint
from padless.util.disk import atomic_write
from padless.util.errors import PadlessError

_AUTOCAST_DTYPES = {"fp32": None, "amp_fp16": torch.float16, "amp_bf16": torch.bfloat16}


def evaluate_without_trainer(config: TrainingYaml, checkpoint: str | None) -> dict[str, Summary]:
    """Run `padless_generation_eval` on a checkpoint, or else on the YAML's model. Return each set's scores."""
    values = evaluation_keys(config.callback_keys(CALLBACK_NAME), config.host)
    keys = EvaluationKeys.parse(values, CALLBACK_NAME)
    for address in (str(keys.output_dir), checkpoint or ""):
        if "://" in address:
            raise PadlessError(f"{address} needs Composer's object stores. Add padless-core's extra `composer`.")
    precision = config.get("precision", "amp_bf16")
    if precision not in _AUTOCAST_DTYPES:
        raise PadlessError(f"`precision: {precision}` needs Composer. Choose from: {', '.join(_AUTOCAST_DTYPES)}.")
    evaluation = Evaluation(keys, training_keys(config, config.host), config.tokenizer)

    device = _set_up_device()
    model_keys, checkpoint = model_keys_for(config["model"], checkpoint)
    seed = config.get("seed", 17)
    torch.manual_seed(seed)
    model = FlatModel(load_model(parse_model(model_keys)))
    step = _load_composer_checkpoint(model, Path(checkpoint)) if checkpoint else 0

    folder = Path(str(keys.output_dir).replace("{run_name}", config.get("run_name") or "")).expanduser()
    dtype = _AUTOCAST_DTYPES[precision]
    uses_autocast = dtype is not None and device.type == "cuda"
    with torch.autocast("cuda", dtype) if uses_autocast else contextlib.nullcontext():
        evaluated = EvaluatedModel(model.to(device), device, seed)
        read_earlier = None if evaluation_overwrites(config) else partial(_read, folder)
        return evaluation.run(evaluated, step, partial(_save, folder), read_earlier)


def _set_up_device() -> torch.device:
    """Choose this rank's device, and join the process group if there are other ranks."""
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def _read(folder: Path, name: str) -> bytes | None:
    path = folder / name
    return path.read_bytes() if path.exists() else None


def _save(folder: Path, name: str, content: bytes) -> str:
    """Write a file on rank 0, and return its path on every rank."""
    rank, _ = rank_and_world_size()
    if rank == 0:
        with atomic_write(folder / name) as output:
            output.write(content)
    return str(folder / name)


def _load_composer_checkpoint(model: FlatModel, path: Path) -> int:
    """Load a checkpoint's weights, and return its step. Composer's wrapper names the weights as `FlatModel` does."""
    if path.is_dir():
        raise PadlessError(f"{path} is a sharded checkpoint, which needs padless-core's extra `composer`.")
    try:
        state = load_checkpoint(path)["state"]
        missing, unexpected = model.load_state_dict(state["model"], strict=False)
    except (OSError, RuntimeError, KeyError, TypeError, EOFError, pickle.UnpicklingError) as error:
        raise PadlessError(f"Cannot load {path} as a checkpoint of Composer: {error}") from None
    if hasattr(model.model, "peft_type"):  # A LoRA checkpoint holds only the adapter.
        missing = [name for name in missing if "lora_" in name]
    if mismatched := unexpected + missing:
        raise PadlessError(f"{path} is not a checkpoint of the YAML's model: only one of them has `{mismatched[0]}`.")
    return int(state.get("timestamp", {}).get("Timestamp", {}).get("batch", 0))
