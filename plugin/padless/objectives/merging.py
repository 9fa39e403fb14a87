"""An adapter's folder as a plain model, so that a run can start from it as from any other."""

import json
import shutil
from pathlib import Path

import torch
from filelock import FileLock
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel

from padless.model.remote_code import HubOptions, explain_remote_code
from padless.util.disk import default_cache, digest, digest_file, explain_cache_errors
from padless.util.errors import PadlessError
from padless.util.extensions import require

_ADAPTER_CONFIG = "adapter_config.json"
# Beside an adapter, transformers would take a `config.json` for a whole model's.
BASE_CONFIG = "base_config.json"
_MERGED = "merged"  # The folder of the cache.


def is_adapter(name: str) -> bool:
    """Tell whether a model's name is a local folder that holds an adapter of PEFT, and no whole model."""
    return Path(name, _ADAPTER_CONFIG).is_file() and not Path(name, "config.json").exists()


def is_merged_copy(name: str) -> bool:
    """Tell whether a model was loaded from the cache's copy of a merged adapter, on which nothing may depend."""
    return Path(name).parent == default_cache() / _MERGED


def plain_model_for(name: str, hub_options: HubOptions) -> str:
    """Return a name that transformers loads as a plain model. An adapter is merged into its base, in the cache."""
    if not is_adapter(name):
        return name
    require("peft", f"The adapter {name}", extra="lora")
    try:
        settings = json.loads(Path(name, _ADAPTER_CONFIG).read_bytes())
        base = settings["base_model_name_or_path"]
    except (ValueError, KeyError) as error:
        raise PadlessError(f"{name}/{_ADAPTER_CONFIG} is damaged: {error!r}. Export the adapter again.") from None
    if not base or Path(base).resolve() == Path(name).resolve():
        raise PadlessError(
            f"{name} does not name its base model. Set `base_model_name_or_path` in its {_ADAPTER_CONFIG}."
        )
    base = plain_model_for(base, hub_options)
    adapter_files = [(file.name, digest_file(file)) for file in sorted(Path(name).iterdir()) if file.is_file()]
    base_files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(Path(base).glob("*.*"))]
    folder = default_cache() / _MERGED / digest([adapter_files, base_files])
    with explain_cache_errors(default_cache()):
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)  # The weights may be private.
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                draft = folder.with_suffix(".unfinished")
                shutil.rmtree(draft, ignore_errors=True)
                _merge(name, base, settings.get("task_type") == "SEQ_CLS", hub_options).save_pretrained(draft)
                if Path(name, "generation_config.json").exists():  # It has the stop tokens that were trained.
                    shutil.copy(Path(name, "generation_config.json"), draft)
                draft.rename(folder)
    return str(folder)


def _merge(adapter: str, base: str, is_classifier: bool, hub_options: HubOptions) -> PreTrainedModel:
    from peft import PeftModel

    auto_class = AutoModelForSequenceClassification if is_classifier else AutoModelForCausalLM
    trained_config = Path(adapter, BASE_CONFIG)
    try:
        with torch.random.fork_rng([]), torch.device("cpu"), explain_remote_code(base, "model.trust_remote_code"):
            config = AutoConfig.from_pretrained(base, **hub_options)
            vocabulary = config.get_text_config().vocab_size
            if trained_config.exists():  # It has the run's `config_overrides`, and any resized vocabulary.
                config = type(config).from_json_file(trained_config)
            trained_vocabulary, config.get_text_config().vocab_size = config.get_text_config().vocab_size, vocabulary
            if is_classifier:
                config.num_labels = 1
            model = auto_class.from_pretrained(base, config=config, torch_dtype=torch.float32, **hub_options)
            if trained_vocabulary != vocabulary:
                model.resize_token_embeddings(trained_vocabulary, mean_resizing=False)
            return merged(PeftModel.from_pretrained(model, adapter, torch_device="cpu"))
    except (OSError, ValueError, RuntimeError) as error:
        raise PadlessError(
            f"Cannot merge the adapter {adapter} into its base model, {base}: {str(error).splitlines()[0]} If the base "
            f"has moved, correct `base_model_name_or_path` in its {_ADAPTER_CONFIG}."
        ) from error


def merged(model: PreTrainedModel) -> PreTrainedModel:
    """Merge a model of PEFT in place, and return the plain model."""
    head = model.get_output_embeddings()
    if head is None or not getattr(model.config, "tie_word_embeddings", False):
        return model.merge_and_unload()
    # An adapter on one of two tied matrices must not reach the other.
    layer = getattr(head, "base_layer", head)
    if "weight" in layer._parameters:
        layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
    plain = model.merge_and_unload()
    is_tied = torch.equal(plain.get_output_embeddings().weight, plain.get_input_embeddings().weight)
    plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = is_tied
    if is_tied:
        plain.tie_weights()
    return plain
