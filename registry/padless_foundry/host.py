"""What Foundry's registries add to a YAML's names. Foundry is imported only for a name that it alone may know."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from padless.integrations.composer.host import ComposerHost
from padless.util.errors import PadlessError

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedTokenizerBase

    from padless.config.values import YamlMapping, YamlValue


def tokenizer_arguments(name: str, arguments: Mapping[str, YamlValue]) -> YamlMapping:
    """Return the arguments with which Foundry builds a tokenizer, and does not ask whether to trust its code."""
    from llmfoundry.registry import tokenizers

    from padless.cli.tokenizer import with_explicit_trust

    return dict(arguments) if name in tokenizers else with_explicit_trust(arguments)


class FoundryHost(ComposerHost):
    """This host looks up names in Foundry's registries, and has Foundry build the model to evaluate."""

    def check(self, config: YamlMapping) -> None:
        """Accept a YAML that `padless train` or Foundry takes. The first is much quicker to ask."""
        try:
            super().check(config)
        except PadlessError:
            from padless_foundry.check import check_keys

            check_keys(config)

    def run_code(self, path: str) -> None:
        from llmfoundry.utils.registry_utils import import_file

        import_file(path)

    def tokenizer(
        self, name: str, arguments: Mapping[str, YamlValue], *, has_run_code: bool
    ) -> PreTrainedTokenizerBase:
        needs_foundry = has_run_code or name == "tiktoken" or name in entry_points(group="llmfoundry_tokenizers").names
        if not needs_foundry:
            return super().tokenizer(name, arguments, has_run_code=has_run_code)
        from llmfoundry.utils.builders import build_tokenizer

        from padless.cli.tokenizer import TRUST_KEY
        from padless.model.remote_code import explain_remote_code

        with explain_remote_code(name, TRUST_KEY):
            return build_tokenizer(name, tokenizer_arguments(name, arguments))

    def registered_preprocessing(self, name: str) -> Callable[..., object] | None:
        from llmfoundry.data.finetuning.tasks import dataset_constructor

        return dataset_constructor._task_preprocessing_registry.get(name)

    def build_composer_model(
        self, keys: YamlMapping, tokenizer: PreTrainedTokenizerBase, fsdp: YamlMapping | None
    ) -> nn.Module:
        from llmfoundry.utils.builders import build_composer_model
        from llmfoundry.utils.config_utils import process_init_device

        init_context = process_init_device(keys, fsdp)
        name, dtype = keys.pop("name"), keys.pop("master_weights_dtype", None)
        return build_composer_model(name, keys, tokenizer, init_context, dtype)
