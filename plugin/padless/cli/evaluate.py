"""`padless evaluate` where there is no Composer. Under torchrun, each rank holds the whole model."""

import contextlib
import os
import pickle
import types
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from padless.batching.distributed import rank_and_world_size
from padless.cli.model import load_model
from padless.cli.run_config import evaluation_keys, model_keys_for, training_keys
from padless.cli.training_yaml import TrainingYaml
from padless.config.evaluation import WHERE, EvaluationKeys
from padless.config.model import parse_model
from padless.evaluation.sets import Evaluation, Subject
from padless.model.flat_model import FlatModel
from padless.util.disk import atomic_write
from padless.util.errors import PadlessError

_AUTOCAST = {"fp32": None, "amp_fp16": torch.float16, "amp_bf16": torch.bfloat16}


def evaluate_without_trainer(config: TrainingYaml, checkpoint: str | None) -> dict[str, dict[str, Any]]:
    keys = EvaluationKeys.parse(evaluation_keys(config.callback_keys(WHERE), config.host), WHERE)
    for address in (str(keys.output_dir), checkpoint or ""):
        if "://" in address:
            raise PadlessError(f"{address} needs Composer's object stores. Add padless-core's extra `composer`.")
    if (precision := config.get("precision", "amp_bf16")) not in _AUTOCAST:
        raise PadlessError(f"`precision: {precision}` needs Composer. Choose from: {', '.join(_AUTOCAST)}.")
    evaluation = Evaluation(keys, training_keys(config, config.host), config.tokenizer)
    device = (
        torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if torch.cuda.is_available() else torch.device("cpu")
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model_keys, checkpoint = model_keys_for(config["model"], checkpoint)
    torch.manual_seed(seed := config.get("seed", 17))
    model = FlatModel(load_model(parse_model(model_keys)))
    step = _load_composer_checkpoint(model, Path(checkpoint)) if checkpoint else 0
    folder = Path(str(keys.output_dir).replace("{run_name}", config.get("run_name") or "")).expanduser()

    def save(name: str, content: bytes) -> str:
        if rank_and_world_size()[0] == 0:
            with atomic_write(folder / name) as output:
                output.write(content)
        return str(folder / name)

    dtype = _AUTOCAST[precision]
    with torch.autocast("cuda", dtype) if dtype and device.type == "cuda" else contextlib.nullcontext():
        return evaluation.run(Subject(model.to(device), device, seed), step, save)


class _Absent:
    """Stands for an object of Composer's in a checkpoint, of which only the weights and the step are read."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Absent if module.startswith(("composer", "llmfoundry")) else super().find_class(module, name)


def _load_composer_checkpoint(model: FlatModel, path: Path) -> int:
    """Returns its step. Composer's wrapper names the weights as `FlatModel` does."""
    if path.is_dir():
        raise PadlessError(f"{path} is a sharded checkpoint, which needs padless-core's extra `composer`.")
    reader = types.SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=pickle.load)
    try:
        state = torch.load(path, "cpu", reader, weights_only=False)["state"]
        missing, unexpected = model.load_state_dict(state["model"], strict=False)
    except (OSError, RuntimeError, KeyError, EOFError, pickle.UnpicklingError) as error:
        raise PadlessError(f"Cannot load {path} as a checkpoint of Composer: {error}") from None
    # A LoRA checkpoint holds only the adapter.
    if wrong := [*unexpected, *(name for name in missing if "lora_" in name or not hasattr(model.model, "peft_type"))]:
        raise PadlessError(f"{path} is not a checkpoint of the YAML's model: only one of them has `{wrong[0]}`.")
    return int(state.get("timestamp", {}).get("Timestamp", {}).get("batch", 0))
