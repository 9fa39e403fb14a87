"""Making Foundry's own `hf_checkpointer` save what was trained, and spare what another run has saved."""

import copy
from typing import TYPE_CHECKING

from llmfoundry import registry
from llmfoundry.callbacks import HuggingFaceCheckpointer

from padless.config.values import YamlMapping
from padless.integrations.composer.exports import Export
from padless.integrations.composer.internals import unwrapped_model
from padless.objectives.merging import merged

if TYPE_CHECKING:
    from composer.core import Event, State
    from composer.loggers import Logger
    from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

_NAME = "padless_export"


def add_export_callback(callbacks: YamlMapping) -> None:
    """Add `FoundryExport` to a YAML's `callbacks`, with what it needs of the keys of their `hf_checkpointer`."""
    keys = callbacks["hf_checkpointer"] or {}
    if "save_folder" in keys:  # Foundry reports that it is missing.
        registry.callbacks.register(_NAME, func=FoundryExport)
        shared = ("save_folder", "huggingface_folder_name", "overwrite")
        callbacks[_NAME] = {key: keys[key] for key in shared if key in keys}
        if "merge_lora" in keys:  # Foundry's own callback does not know this key.
            callbacks[_NAME]["merge_lora"] = keys.pop("merge_lora")


class FoundryExport(Export):
    """This callback stands beside Foundry's checkpointer, and fills the hooks that it has for subclasses."""

    def __init__(
        self,
        save_folder: str,
        huggingface_folder_name: str = "ba{batch}",
        overwrite: bool | None = None,
        merge_lora: bool | None = None,
    ) -> None:
        super().__init__(save_folder, huggingface_folder_name, overwrite, merge_lora)
        self._generation_config: GenerationConfig | None = None
        self._tokenizer: PreTrainedTokenizerBase | None = None
        self._merging_checkpointers: list[HuggingFaceCheckpointer] = []

    def init(self, state: "State", logger: "Logger") -> None:
        for callback in state.callbacks:
            if isinstance(callback, HuggingFaceCheckpointer):
                self._fill_hooks(callback, state)

    def run_event(self, event: "Event", state: "State", logger: "Logger") -> None:
        super().run_event(event, state, logger)
        while self._merging_checkpointers:  # Their next export begins from the adapter again.
            self._merging_checkpointers.pop().using_peft = True

    def _fill_hooks(self, checkpointer: HuggingFaceCheckpointer, state: "State") -> None:
        stock_transform = checkpointer.transform_model_and_tokenizer
        stock_save = checkpointer.save_additional_contents

        def transform(
            model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase"
        ) -> tuple["PreTrainedModel", "PreTrainedTokenizerBase"]:
            if self.merges(unwrapped_model(state)):
                # On a CPU, its weights may be those of the model that is trained.
                model, checkpointer.using_peft = merged(copy.deepcopy(model).float()).to(checkpointer.dtype), False
                self._merging_checkpointers.append(checkpointer)
            self._generation_config, self._tokenizer = self.generation_config(model), self.tokenizer(tokenizer)
            return stock_transform(model, self._tokenizer)

        def save(state: "State", logger: "Logger", save_dir: str) -> None:
            if self._generation_config:
                self._generation_config.save_pretrained(save_dir)
            self.complete(save_dir, unwrapped_model(state), self._tokenizer)
            stock_save(state, logger, save_dir)

        checkpointer.transform_model_and_tokenizer = transform
        checkpointer.save_additional_contents = save
