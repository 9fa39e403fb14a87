"""Making Foundry's own `hf_checkpointer` save what was trained, and spare what another run has saved."""

from typing import TYPE_CHECKING

from llmfoundry import registry
from llmfoundry.callbacks import HuggingFaceCheckpointer

from padless.config.values import YamlMapping
from padless.integrations.composer.exports import Export

if TYPE_CHECKING:
    from composer.core import State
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


class FoundryExport(Export):
    """This callback stands beside Foundry's checkpointer, and fills the hooks that it has for subclasses."""

    def __init__(
        self, save_folder: str, huggingface_folder_name: str = "ba{batch}", overwrite: bool | None = None
    ) -> None:
        super().__init__(save_folder, huggingface_folder_name, overwrite)
        self._generation_config: GenerationConfig | None = None

    def init(self, state: "State", logger: "Logger") -> None:
        for callback in state.callbacks:
            if isinstance(callback, HuggingFaceCheckpointer):
                self._fill_hooks(callback)

    def _fill_hooks(self, checkpointer: HuggingFaceCheckpointer) -> None:
        stock_transform = checkpointer.transform_model_and_tokenizer
        stock_save = checkpointer.save_additional_contents

        def transform(
            model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase"
        ) -> tuple["PreTrainedModel", "PreTrainedTokenizerBase"]:
            self._generation_config = self.generation_config(model)
            return stock_transform(model, self.tokenizer(tokenizer))

        def save(state: "State", logger: "Logger", save_dir: str) -> None:
            if self._generation_config:
                self._generation_config.save_pretrained(save_dir)
            stock_save(state, logger, save_dir)

        checkpointer.transform_model_and_tokenizer = transform
        checkpointer.save_additional_contents = save
