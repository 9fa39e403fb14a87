"""`padless_generation_eval` on a saved model."""

from collections.abc import Callable
from typing import Any

from composer import Trainer
from composer.utils import dist, get_device, reproducibility

from padless.cli.run_config import model_keys_for
from padless.cli.training_yaml import TrainingYaml
from padless.config.evaluation import WHERE
from padless.integrations.composer.configured import ConfiguredGenerationEval

# The clock is kept, since it names the predictions file.
_ONLY_FOR_TRAINING = [
    "rng",
    *(
        f"state/{key}"
        for key in (
            "optimizers",
            "schedulers",
            "algorithms",
            "callbacks",
            "scaler",
            "dataset_state",
            "train_metrics",
            "eval_metrics",
        )
    ),
]


def evaluate_saved_model(
    config: TrainingYaml, checkpoint: str | None, build_model: Callable[[dict[str, Any], Any, Any], Any]
) -> dict[str, dict[str, Any]]:
    """`build_model` gets the model's keys, the tokenizer and the `fsdp_config`."""
    callback = ConfiguredGenerationEval(config, config.host, **config.callback_keys(WHERE))
    keys, checkpoint = model_keys_for(config["model"], checkpoint)
    dist.initialize_dist(get_device(None), timeout=config.get("dist_timeout", 600))
    reproducibility.seed_all(seed := config.get("seed", 17))
    fsdp = config.get("fsdp_config") if dist.get_world_size() > 1 else None
    trainer = Trainer(
        model=build_model(dict(keys), config.tokenizer, fsdp),
        run_name=config.get("run_name"),
        seed=seed,
        precision=config.get("precision", "amp_bf16"),
        parallelism_config={"fsdp": fsdp} if fsdp else None,
        load_path=checkpoint,
        load_ignore_keys=_ONLY_FOR_TRAINING,
        load_strict_model_weights=not keys.get("peft_config"),  # A LoRA checkpoint holds only the adapter.
        progress_bar=False,
    )
    return callback.evaluate(trainer.state, trainer.logger)
