"""What Foundry's registries add to a YAML's names. Foundry is imported only for a name that it alone may know."""

from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any

from padless.__main__ import ComposerHost


class FoundryHost(ComposerHost):
    def run_code(self, path: str) -> None:
        from llmfoundry.utils.registry_utils import import_file

        import_file(path)

    def tokenizer(self, name: str, arguments: Mapping[str, Any], *, has_run_code: bool) -> Any:
        if not (has_run_code or name == "tiktoken" or name in entry_points(group="llmfoundry_tokenizers").names):
            return super().tokenizer(name, arguments, has_run_code=has_run_code)
        from llmfoundry.utils.builders import build_tokenizer

        return build_tokenizer(name, arguments)

    def registered_preprocessing(self, name: str) -> Callable[..., Any] | None:
        from llmfoundry.data.finetuning.tasks import dataset_constructor

        return dataset_constructor._task_preprocessing_registry.get(name)

    def build_composer_model(self, keys: dict[str, Any], tokenizer: Any, fsdp: dict[str, Any] | None) -> Any:
        from llmfoundry.utils.builders import build_composer_model
        from llmfoundry.utils.config_utils import process_init_device

        context = process_init_device(keys, fsdp)
        name, dtype = keys.pop("name"), keys.pop("master_weights_dtype", None)
        return build_composer_model(name, keys, tokenizer, context, dtype)
