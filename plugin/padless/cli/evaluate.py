"""`padless evaluate` where there is no Composer. Under torchrun, each rank holds the whole model."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from padless.batching.distributed import gather_objects, rank_and_world_size
from padless.batching.flat import Batch, is_flat
from padless.batching.metadata import METADATA
from padless.batching.steps import Steps
from padless.cli.evaluated import (
    check_reference_is_known,
    eval_batch_size,
    eval_loaders,
    has_generation,
    label_of,
    with_reference_of_run,
)
from padless.cli.run_config import evaluation_keys, evaluation_overwrites, key_of, loaders_of, training_keys
from padless.cli.saved_model import autocast_for, load_saved_model, set_up_device
from padless.cli.training_yaml import TrainingYaml
from padless.config.evaluation import CALLBACK_NAME, EvaluationKeys
from padless.config.model import DPOKeys
from padless.config.values import YamlMapping
from padless.evaluation.metrics import Summary
from padless.evaluation.sets import EvaluatedModel, Evaluation
from padless.model.flat_model import FlatModel
from padless.model.objective import CrossEntropy, Objective, as_objective
from padless.objectives.pairs import PairObjective, PreferenceObjective, RewardObjective, pair_metrics
from padless.util.disk import atomic_write
from padless.util.errors import PadlessError


def evaluate_without_trainer(config: TrainingYaml, checkpoint: str | None) -> dict[str, Summary]:
    """Evaluate a checkpoint, or else the YAML's model. Return the scores of each set and of each eval loader."""
    loader_configs, evaluation, folder = eval_loaders(config), None, Path()
    device = set_up_device()
    autocast = autocast_for(config, device)
    if has_generation(config):
        keys = EvaluationKeys.parse(evaluation_keys(config.callback_keys(CALLBACK_NAME), config.host), CALLBACK_NAME)
        if "://" in str(keys.output_dir):
            raise PadlessError(
                f"{keys.output_dir} needs Composer's object stores. Add padless-core's extra `composer`."
            )
        folder = Path(str(keys.output_dir).replace("{run_name}", config.get("run_name") or "")).expanduser()
        evaluation = Evaluation(keys, training_keys(config, config.host), config.tokenizer)
    model_keys = with_reference_of_run(config["model"], checkpoint)
    if loader_configs:
        check_reference_is_known(config, checkpoint)
    model, step = load_saved_model(
        config, model_keys, checkpoint, _objective_of(model_keys) if loader_configs else None
    )
    model.to(device).eval()
    results = {}
    with autocast, torch.no_grad():
        for role, loader in loader_configs.items():
            kind = loaders_of(config)[role]["name"].removeprefix("padless_")
            batch_size = eval_batch_size(config) * rank_and_world_size()[1]
            steps = Steps(
                kind, config.tokenizer, global_batch_size=batch_size, model=model, **loader.keys.given_values()
            )
            results[key_of(role)] = _evaluate_loader(model, steps, config.get("eval_subset_num_batches", -1))
        if evaluation:
            evaluated = EvaluatedModel(model, device, config.get("seed", 17))
            read_earlier = None if evaluation_overwrites(config) else partial(_read, folder)
            label = label_of(checkpoint) or f"step{step}"
            results |= evaluation.run(evaluated, label, partial(_save, folder), read_earlier)
    return results


def _objective_of(keys: YamlMapping) -> Objective:
    if keys.get("name") == "padless_dpo":
        return PreferenceObjective(DPOKeys.take_from(dict(keys), "model"))
    return RewardObjective() if keys.get("name") == "padless_reward" else as_objective(keys.get("objective"))


def _evaluate_loader(model: FlatModel, steps: Steps, most_steps: int) -> Summary:
    """Return the means over all ranks, under the names that Composer logs."""
    model.prepare_objective(steps)
    sums, counts = defaultdict[str, float](float), Counter[str]()
    for step in itertools.islice(steps, most_steps if most_steps > 0 else None):
        for microbatch in step:
            for name, total, count in _sums(model, microbatch):
                sums[name] += float(total)
                counts[name] += count
    by_rank = gather_objects((sums, counts))
    means = {name: sum(own[name] for own, _ in by_rank) / max(sum(own[name] for _, own in by_rank), 1) for name in sums}
    if "LanguageCrossEntropy" in means:
        means["LanguagePerplexity"] = math.exp(min(means["LanguageCrossEntropy"], 700))
    return means


def _sums(model: FlatModel, microbatch: Batch) -> Iterator[tuple[str, Tensor, int]]:
    """Yield each metric's name, its sum over the microbatch, and the number of terms in that."""
    output, metadata = model(microbatch), microbatch[METADATA]
    if isinstance(model.objective, PairObjective):
        for name, values in pair_metrics(output).items():
            yield name, values.sum(), len(values)
        return
    loss_sum = output["loss"] * metadata.step_loss_terms / metadata.loss_scale
    if not isinstance(model.objective, CrossEntropy):
        yield "ObjectiveLoss", loss_sum, metadata.loss_terms
    yield (
        "LanguageCrossEntropy",
        output["target_losses"].sum() if is_flat(microbatch) else loss_sum,
        sum(metadata.targets),
    )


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
