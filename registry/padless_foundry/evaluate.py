"""`padless_generation_eval` on a saved model."""

import os
from typing import Any

from llmfoundry.utils.builders import build_composer_model
from llmfoundry.utils.config_utils import process_init_device

from padless.composer.evaluate import evaluate_saved_model
from padless.config.evaluation import WHERE
from padless.util.errors import PadlessError
from padless_foundry.callbacks import FoundryGenerationEval
from padless_foundry.training_yaml import TrainingYaml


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

    def build_model(fsdp: Any) -> Any:
        context = process_init_device(model_keys, fsdp)
        name, dtype = model_keys.pop("name"), model_keys.pop("master_weights_dtype", None)
        return build_composer_model(name, model_keys, config.tokenizer, context, dtype)

    # A LoRA checkpoint holds only the adapter.
    return evaluate_saved_model(
        config, callback, build_model, checkpoint, has_every_weight=not model_keys.get("peft_config")
    )
