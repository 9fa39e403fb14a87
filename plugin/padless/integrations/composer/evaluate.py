"""`padless_generation_eval` on a saved model."""

from collections.abc import Callable

from composer import Trainer
from composer.models import ComposerModel
from composer.utils import dist, get_device, reproducibility
from transformers import PreTrainedTokenizerBase

from padless.cli.run_config import evaluation_overwrites, model_keys_for
from padless.cli.training_yaml import TrainingYaml
from padless.config.evaluation import CALLBACK_NAME
from padless.config.values import YamlMapping
from padless.evaluation.metrics import Summary
from padless.integrations.composer.configured import ConfiguredGenerationEval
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
    """Run `padless_generation_eval` on a checkpoint, or else on the YAML's model. Return each set's scores."""
    callback = ConfiguredGenerationEval(config, config.host, **config.callback_keys(CALLBACK_NAME))
    keys, checkpoint = model_keys_for(config["model"], checkpoint)
    dist.initialize_dist(get_device(None), timeout=config.get("dist_timeout", 600))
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
            load_strict_model_weights=not keys.get("peft_config"),  # A LoRA checkpoint holds only the adapter.
            progress_bar=False,
        )
    return callback.evaluate(trainer.state, trainer.logger, overwrite=evaluation_overwrites(config))
