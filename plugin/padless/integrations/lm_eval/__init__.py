"""The model `padless` of lm-evaluation-harness.

Its release 0.4.13 reads no entry points. So `padless_lm_eval.pth`, which is installed beside this package, calls
`register` when Python starts a program named `lm_eval` or `lm-eval`. This module must stay quick to import.
"""

import importlib.util

__all__ = ["register"]


def register() -> None:
    """Add the model `padless` to lm-evaluation-harness, if that is installed. Its command does this by itself.

    Example:
        >>> register()
        >>> lm_eval.simple_evaluate("padless", model_args={"pretrained": name}, tasks=["arc_easy"])
    """
    if importlib.util.find_spec("lm_eval") is None:
        return
    # The harness adds its own models only to an empty registry, so they must come first.
    models = importlib.import_module("lm_eval.models")
    if not hasattr(models, "MODEL_MAPPING"):  # An earlier release, which cannot register a model by its name alone.
        return
    from lm_eval.api.registry import model_registry

    if "padless" not in model_registry:
        model_registry.register("padless", target="padless.integrations.lm_eval.model:PadlessLM")
