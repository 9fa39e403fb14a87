"""Making a saved tokenizer give the tokens of its `tokenizer.json`, under transformers 4 and 5 alike."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ONLY_IN_VERSION_5 = ("backend", "is_local", "local_files_only")


def make_portable(folder: str, tokenizer: "PreTrainedTokenizerBase | None") -> None:
    """Rewrite the config of the tokenizer that was saved in the folder, unless it has code of its own.

    transformers 5 builds a model's own tokenizer class anew, and loses what the file has beyond that. The general class
    takes the file as it is, in both versions.
    """
    path = Path(folder, "tokenizer_config.json")
    if tokenizer is None or not (path.exists() and Path(folder, "tokenizer.json").exists()):
        return
    config = json.loads(path.read_bytes())
    if "auto_map" in config or not type(tokenizer).__module__.startswith("transformers."):
        return
    for key in _ONLY_IN_VERSION_5:
        config.pop(key, None)
    # Version 5 has a list where 4 has a mapping, and has renamed both.
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if named_tokens := config.pop("model_specific_special_tokens", None):
        config["extra_special_tokens"] = named_tokens
    # The file has these in its steps, which the general class would otherwise set again, in another way.
    for key in ("add_bos_token", "add_eos_token"):
        config.pop(key, None)
    pre_tokenizer = json.loads(Path(folder, "tokenizer.json").read_bytes()).get("pre_tokenizer") or {}
    config["add_prefix_space"] = pre_tokenizer.get("add_prefix_space", False)
    config.update(
        tokenizer_class="PreTrainedTokenizerFast",
        model_input_names=list(tokenizer.model_input_names),
        padding_side=tokenizer.padding_side,
    )
    if isinstance(tokenizer.chat_template, dict):  # Version 4 reads several templates only from the config.
        config["chat_template"] = [{"name": name, "template": text} for name, text in tokenizer.chat_template.items()]
        Path(folder, "chat_template.jinja").unlink(missing_ok=True)
        for file in Path(folder).glob("additional_chat_templates/*.jinja"):
            file.unlink()
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", "utf-8")
