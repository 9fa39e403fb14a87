"""`padless evaluate` where there is no Composer. Under torchrun, each rank holds the whole model."""

from functools import partial
from pathlib import Path

from padless.batching.distributed import rank_and_world_size
from padless.cli.run_config import evaluation_keys, evaluation_overwrites, training_keys
from padless.cli.saved_model import autocast_for, load_saved_model, set_up_device
from padless.cli.training_yaml import TrainingYaml
from padless.config.evaluation import CALLBACK_NAME, EvaluationKeys
from padless.evaluation.metrics import Summary
from padless.evaluation.sets import EvaluatedModel, Evaluation
from padless.util.disk import atomic_write
from padless.util.errors import PadlessError


def evaluate_without_trainer(config: TrainingYaml, checkpoint: str | None) -> dict[str, Summary]:
    """Run `padless_generation_eval` on a checkpoint, or else on the YAML's model. Return each set's scores."""
    values = evaluation_keys(config.callback_keys(CALLBACK_NAME), config.host)
    keys = EvaluationKeys.parse(values, CALLBACK_NAME)
    for address in (str(keys.output_dir), checkpoint or ""):
        if "://" in address:
            raise PadlessError(f"{address} needs Composer's object stores. Add padless-core's extra `composer`.")
    device = set_up_device()
    autocast = autocast_for(config, device)
    evaluation = Evaluation(keys, training_keys(config, config.host), config.tokenizer)
    model, step = load_saved_model(config, config["model"], checkpoint)

    folder = Path(str(keys.output_dir).replace("{run_name}", config.get("run_name") or "")).expanduser()
    with autocast:
        evaluated = EvaluatedModel(model.to(device), device, config.get("seed", 17))
        read_earlier = None if evaluation_overwrites(config) else partial(_read, folder)
        return evaluation.run(evaluated, step, partial(_save, folder), read_earlier)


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
