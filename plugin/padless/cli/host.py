"""What a YAML's names mean. Foundry has registries that add to this."""

import runpy
from collections.abc import Callable, Mapping
from typing import Any

from padless.util.errors import PadlessError

# Foundry reshapes the rows of these data sets unasked, with functions that it alone has.
_RESHAPED_BY_FOUNDRY = {
    *("tatsu-lab/alpaca", "HuggingFaceH4/databricks_dolly_15k", "bigscience/P3", "Muennighoff/P3"),
    *("Muennighoff/flan", "teknium/OpenHermes-2.5", "math-ai/StackMathQA", "AI-MO/NuminaMath-CoT"),
}


class Host:
    """padless-core alone."""

    def run_code(self, path: str) -> None:
        """One of `code_paths`."""
        runpy.run_path(path)

    def tokenizer(self, name: str, arguments: Mapping[str, Any], *, has_run_code: bool) -> Any:
        from padless.cli.tokenizer import load_tokenizer

        if name == "tiktoken":
            raise PadlessError("`tokenizer.name: tiktoken` needs LLM Foundry. Name a tokenizer of transformers.")
        return load_tokenizer(name, arguments)

    def registered_preprocessing(self, name: str) -> Callable[..., Any] | None:
        if name in _RESHAPED_BY_FOUNDRY:
            raise PadlessError(
                f"The preprocessing of `{name}` is LLM Foundry's own. Set `preprocessing_fn` to a `module:function` "
                "of yours, or name the fields in `prompt_template` and `response_template`."
            )
        return None

    def train(self, config: Any) -> None:
        raise NotImplementedError

    def evaluate(self, config: Any, checkpoint: str | None) -> dict[str, dict[str, Any]]:
        from padless.cli.evaluate import evaluate_without_trainer

        return evaluate_without_trainer(config, checkpoint)
