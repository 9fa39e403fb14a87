"""`padless_generation_eval` on a saved model."""

import os
from typing import Any

from composer import Trainer
from composer.utils import dist, get_device, reproducibility
from llmfoundry.utils.builders import build_composer_model
from llmfoundry.utils.config_utils import process_init_device

from padless.config.evaluation import WHERE
from padless.util.errors import PadlessError
from padless_foundry.callbacks import FoundryGenerationEval
from padless_foundry.training_yaml import TrainingYaml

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


def evaluate_checkpoint(config: TrainingYaml, checkpoint: str | None) -> dict[str, dict[str, Any]]:
    keys = (config.get("callbacks") or {}).get(WHERE)
    if keys is None:
        raise PadlessError(f"The YAML has no `callbacks.{WHERE}`, which names the sets to evaluate.")
    callback = FoundryGenerationEval({key: config.get(key) for key in ("train_loader", "max_seq_len")}, **keys)
    model_keys = config["model"]
    if checkpoint and "://" not in checkpoint and "{" not in checkpoint and not os.path.exists(checkpoint):
        raise PadlessError(f"There is no checkpoint at {checkpoint}.")
    if checkpoint and os.path.exists(os.path.join(checkpoint, "adapter_config.json")):
        model_keys.update(pretrained_lora_id_or_path=checkpoint, peft_config=None)
        checkpoint = None
    elif checkpoint and os.path.exists(os.path.join(checkpoint, "config.json")):
        model_keys.update(
            pretrained_model_name_or_path=checkpoint, pretrained=True, peft_config=None, init_device="cpu"
        )
        checkpoint = None

    dist.initialize_dist(get_device(None), timeout=config.get("dist_timeout", 600))
    reproducibility.seed_all(seed := config.get("seed", 17))
    fsdp = config.get("fsdp_config") if dist.get_world_size() > 1 else None
    context = process_init_device(model_keys, fsdp)
    name, dtype = model_keys.pop("name"), model_keys.pop("master_weights_dtype", None)
    trainer = Trainer(
        model=build_composer_model(name, model_keys, config.tokenizer, context, dtype),
        run_name=config.get("run_name"),
        seed=seed,
        precision=config.get("precision", "amp_bf16"),
        parallelism_config={"fsdp": fsdp} if fsdp else None,
        load_path=checkpoint,
        load_ignore_keys=_ONLY_FOR_TRAINING,
        load_strict_model_weights=not model_keys.get("peft_config"),  # A LoRA checkpoint holds only the adapter.
        progress_bar=False,
    )
    return callback.evaluate(trainer.state, trainer.logger)
