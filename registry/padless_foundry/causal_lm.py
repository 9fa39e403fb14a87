"""`padless_causal_lm`."""

import inspect
from typing import Any

from llmfoundry.models.hf import ComposerHFCausalLM
from llmfoundry.models.layers.attention import is_flash_v2_installed

from padless.integrations.composer.models import FlatRowModel
from padless.model.runner import Sharing
from padless.util.errors import PadlessError, suggest, warn_once


class PadlessCausalLM(FlatRowModel, ComposerHFCausalLM):
    other_keys: tuple[str, ...] = ()  # Those of a subclass.

    def __init__(
        self, tokenizer: Any, pretrained_model_name_or_path: str, share_prefixes: Sharing = True, **keys: Any
    ) -> None:
        known = [*inspect.signature(ComposerHFCausalLM).parameters, "share_prefixes", *self.other_keys]
        for key in keys.keys() - known:
            raise PadlessError(f"`model.{key}` is not a known key. {suggest(key, known)}")
        wants_flash = keys.get("use_flash_attention_2") or keys.get("attn_implementation") == "flash_attention_2"
        if wants_flash and not is_flash_v2_installed():
            warn_once("flash-attn is not installed, so padded batches and generation use eager attention.")
            keys.update(use_flash_attention_2=False, attn_implementation="eager")
        super().__init__(tokenizer, pretrained_model_name_or_path, **keys)
        self.take_flat_rows(share_prefixes)
