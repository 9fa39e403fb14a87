"""`padless_generation_eval` on a saved model."""

from collections.abc import Callable, Mapping
from typing import Any

from composer import Trainer
from composer.utils import dist, get_device, reproducibility

from padless.composer.generation_eval import GenerationEval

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
    config: Mapping[str, Any],
    callback: GenerationEval,
    build_model: Callable[[Any], Any],
    checkpoint: str | None,
    *,
    has_every_weight: bool,
) -> dict[str, dict[str, Any]]:
    """`build_model` gets the `fsdp_config`."""
    dist.initialize_dist(get_device(None), timeout=config.get("dist_timeout", 600))
    reproducibility.seed_all(seed := config.get("seed", 17))
    fsdp = config.get("fsdp_config") if dist.get_world_size() > 1 else None
    trainer = Trainer(
        model=build_model(fsdp),
        run_name=config.get("run_name"),
        seed=seed,
        precision=config.get("precision", "amp_bf16"),
        parallelism_config={"fsdp": fsdp} if fsdp else None,
        load_path=checkpoint,
        load_ignore_keys=_ONLY_FOR_TRAINING,
        load_strict_model_weights=has_every_weight,
        progress_bar=False,
    )
    return callback.evaluate(trainer.state, trainer.logger)
