"""What the names in a training YAML mean. Foundry has registries that add to this."""

from __future__ import annotations

import runpy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from padless.util.errors import PadlessError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from padless.config.values import YamlMapping, YamlValue

# Foundry reshapes the rows of these data sets unasked, with functions that it alone has.
_RESHAPED_BY_FOUNDRY = {
    "tatsu-lab/alpaca",
    "HuggingFaceH4/databricks_dolly_15k",
    "bigscience/P3",
    "Muennighoff/P3",
    "Muennighoff/flan",
    "teknium/OpenHermes-2.5",
    "math-ai/StackMathQA",
    "AI-MO/NuminaMath-CoT",
}


class HostRegistry:
    """A host looks up a YAML's code, tokenizer and preprocessing with these methods. These need only padless-core."""

    def check(self, config: YamlMapping) -> None:
        """Refuse the keys that training would, of those that the host reads itself, such as `optimizer`."""

    def run_code(self, path: str) -> None:
        """Run one of the files in `code_paths`."""
        runpy.run_path(path)

    def tokenizer(
        self, name: str, arguments: Mapping[str, YamlValue], *, has_run_code: bool
    ) -> PreTrainedTokenizerBase:
        """Load the tokenizer of this name. If the YAML `has_run_code`, that code may have registered it."""
        from padless.cli.tokenizer import load_tokenizer

        if name == "tiktoken":
            raise PadlessError("`tokenizer.name: tiktoken` needs LLM Foundry. Name a tokenizer of transformers.")
        return load_tokenizer(name, arguments)

    def registered_preprocessing(self, name: str) -> Callable[..., object] | None:
        """Return the preprocessing function that is registered under this name, if there is one."""
        if name in _RESHAPED_BY_FOUNDRY:
            raise PadlessError(
                f"The preprocessing of `{name}` is LLM Foundry's own. Set `preprocessing_fn` to a `module:function` "
                "of yours, or name the fields in `prompt_template` and `response_template`."
            )
        return None
