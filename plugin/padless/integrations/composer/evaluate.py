"""`padless evaluate` under Composer."""

from collections.abc import Callable

from composer import Evaluator, Trainer
from composer.models import ComposerModel
from composer.utils import dist, get_device, reproducibility
from transformers import PreTrainedTokenizerBase

from padless.cli.evaluated import (
    check_reference_is_known,
    eval_batch_size,
    eval_loaders,
    has_generation,
    label_of,
    with_reference_of_run,
)
from padless.cli.run_config import evaluation_overwrites, key_of, model_keys_for
from padless.cli.training_yaml import TrainingYaml
from padless.config.evaluation import CALLBACK_NAME
from padless.config.values import YamlMapping
from padless.evaluation.metrics import Summary
from padless.integrations.composer.configured import ConfiguredGenerationEval
from padless.integrations.composer.data_spec import build_loader
from padless.model.unpickling import without_pickled_code

# It takes the model's keys, the tokenizer and the `fsdp_config`.
ModelBuilder = Callable[[YamlMapping, PreTrainedTokenizerBase, YamlMapping | None], ComposerModel]

# These parts of a checkpoint are not loaded. The clock is, since it names the predictions file.
_ONLY_FOR_TRAINING = [
    "rng",
    "state/optimizers",
    "state/schedulers",
    "state/algorithms",
    "state/callbacks",
    "state/scaler",
    "state/dataset_state",
    "state/train_metrics",
    "state/eval_metrics",
]


def evaluate_saved_model(config: TrainingYaml, checkpoint: str | None, build_model: ModelBuilder) -> dict[str, Summary]:
    """Evaluate a checkpoint, or else the YAML's model. Return the scores of each set and of each eval loader."""
    loader_configs, label = eval_loaders(config), label_of(checkpoint)
    callback = None
    if has_generation(config):
        callback = ConfiguredGenerationEval(config, config.host, **config.callback_keys(CALLBACK_NAME))
    if loader_configs:
        check_reference_is_known(config, checkpoint)
    keys, checkpoint = model_keys_for(with_reference_of_run(config["model"], checkpoint), checkpoint)
    dist.initialize_dist(get_device(None), timeout=config.get("dist_timeout", 600))
    batch_size = eval_batch_size(config)
    loaders = {role: build_loader(loader, config.tokenizer, batch_size) for role, loader in loader_configs.items()}
    seed = config.get("seed", 17)
    reproducibility.seed_all(seed)
    fsdp = config.get("fsdp_config") if dist.get_world_size() > 1 else None
    model = build_model(dict(keys), config.tokenizer, fsdp)
    with without_pickled_code(skips_unknown=True):
        trainer = Trainer(
            model=model,
            run_name=config.get("run_name"),
            seed=seed,
            precision=config.get("precision", "amp_bf16"),
            parallelism_config={"fsdp": fsdp} if fsdp else None,
            load_path=checkpoint,
            load_ignore_keys=_ONLY_FOR_TRAINING,
            # A LoRA checkpoint holds only the adapter, unless it is a reward model's.
            load_strict_model_weights=not keys.get("peft_config") or keys.get("name") == "padless_reward",
            progress_bar=False,
        )
    results: dict[str, Summary] = {}
    metric_names = [name for name in model.get_metrics(is_train=False) if not name.startswith("InContextLearning")]
    for role, loader in loaders.items():
        evaluator = Evaluator(
            label=role, dataloader=loader, metric_names=metric_names, device_eval_microbatch_size=batch_size
        )
        trainer.eval(evaluator, config.get("eval_subset_num_batches", -1))
        results[key_of(role)] = {
            name: float(trainer.state.eval_metric_values[name]) for name in trainer.state.eval_metrics[role]
        }
    if callback:
        overwrite = evaluation_overwrites(config)
        results |= callback.evaluate(trainer.state, trainer.logger, overwrite=overwrite, label=label)
    return results
