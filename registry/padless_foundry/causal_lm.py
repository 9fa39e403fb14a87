"""`padless_causal_lm`."""

import inspect
from collections.abc import Iterable
from typing import Any, TypeAlias

from llmfoundry.models.hf import ComposerHFCausalLM
from llmfoundry.models.layers.attention import is_flash_v2_installed
from transformers import PreTrainedTokenizerBase

from padless.config.model import OWN_LOSS_ONLY
from padless.integrations.composer.models import FlatRowModel
from padless.model.objective import CrossEntropy
from padless.model.remote_code import HubOptions, explain_remote_code, keep_hub_options
from padless.model.scorer import Sharing
from padless.objectives.merging import plain_model_for
from padless.util.errors import PadlessError, suggest, warn_once

YamlValue: TypeAlias = Any  # The value of a key under the YAML's `model`.


class PadlessCausalLM(FlatRowModel, ComposerHFCausalLM):
    """Foundry's `hf_causal_lm` for flat rows. It takes the same keys, `share_prefixes` and `objective`."""

    other_keys: tuple[str, ...] = ()  # The keys that a subclass adds, which are suggested for a misspelt one.

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        pretrained_model_name_or_path: str,
        share_prefixes: Sharing = True,
        objective: str | None = None,
        **keys: YamlValue,
    ) -> None:
        if objective is not None and not isinstance(self.objective, CrossEntropy):
            raise PadlessError(f"`model.objective`: {OWN_LOSS_ONLY}")
        self.check_keys(keys)
        wants_flash = keys.get("use_flash_attention_2") or keys.get("attn_implementation") == "flash_attention_2"
        if wants_flash and not is_flash_v2_installed():
            warn_once("flash-attn is not installed, so padded batches and generation use eager attention.")
            keys.update(use_flash_attention_2=False, attn_implementation="eager")
        is_trusted = keys["trust_remote_code"] = keys.get("trust_remote_code") or False  # Foundry's default is true.
        hub_options = HubOptions(trust_remote_code=is_trusted, token=keys.get("use_auth_token") or None)
        with explain_remote_code(pretrained_model_name_or_path, "model.trust_remote_code"):
            super().__init__(tokenizer, plain_model_for(pretrained_model_name_or_path, hub_options), **keys)
        keep_hub_options(self.model, hub_options)
        self.set_up_scorer(share_prefixes, objective)

    @classmethod
    def check_keys(cls, keys: Iterable[str]) -> None:
        """Refuse a key under `model` that this class does not take."""
        known = [*inspect.signature(ComposerHFCausalLM).parameters, "share_prefixes", "objective", *cls.other_keys]
        for key in keys:
            if key not in known:
                raise PadlessError(f"`model.{key}` is not a known key. {suggest(key, known)}")
