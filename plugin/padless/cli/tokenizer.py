"""Loading a tokenizer so that it gives the tokens of its files, under any transformers."""

from collections.abc import Mapping

import tokenizers
import transformers
from transformers.utils import cached_file

from padless.config.values import YamlValue
from padless.model.remote_code import explain_remote_code

TRUST_KEY = "tokenizer.kwargs.trust_remote_code"
_HUB_OPTIONS = ("revision", "subfolder", "token", "cache_dir", "local_files_only")


def with_explicit_trust(arguments: Mapping[str, YamlValue]) -> dict[str, YamlValue]:
    """Return a tokenizer's arguments with `trust_remote_code`, without which transformers asks at the terminal."""
    return {**arguments, "trust_remote_code": arguments.get("trust_remote_code") or False}


def load_tokenizer(name: str, arguments: Mapping[str, YamlValue]) -> transformers.PreTrainedTokenizerBase:
    """Load a tokenizer of transformers, with a YAML's `tokenizer.kwargs` as `arguments`."""
    with explain_remote_code(name, TRUST_KEY):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **with_explicit_trust(arguments))
    tokenizer.model_max_length = arguments.get("model_max_length", int(1e30))  # As in Foundry.
    if not transformers.__version__.startswith("4.") and hasattr(tokenizer, "backend_tokenizer"):
        _restore_pipeline(tokenizer.backend_tokenizer, name, arguments)
    return tokenizer


def _restore_pipeline(backend: tokenizers.Tokenizer, name: str, arguments: Mapping[str, YamlValue]) -> None:
    """transformers 5 rebuilds the pipeline from the tokenizer's class, and loses what the file has beyond that."""
    hub_options = {key: arguments[key] for key in _HUB_OPTIONS if key in arguments}
    path = cached_file(name, "tokenizer.json", **hub_options, _raise_exceptions_for_missing_entries=False)
    if path is None:
        return
    saved = tokenizers.Tokenizer.from_file(path)
    if "add_prefix_space" in arguments and hasattr(saved.pre_tokenizer, "add_prefix_space"):
        saved.pre_tokenizer.add_prefix_space = arguments["add_prefix_space"]
    for part in ("normalizer", "pre_tokenizer", "model", "decoder"):
        setattr(backend, part, getattr(saved, part))
