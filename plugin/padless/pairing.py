"""Keeping flat rows away from models that would let their sequences attend to each other."""

from typing import Any

from padless.errors import PadlessError


def leaking_pair_error(model: str) -> PadlessError:
    return PadlessError(
        f"A padding-free loader cannot feed {model}: the examples of a flat row would attend to each other. Set the "
        "model's `name` to `padless_causal_lm` or `padless_mpt` (in Python, wrap it in `padless.CausalLM`), or give "
        "the loader `collator: padded`."
    )


def check_model_reads_flat_rows(model: Any) -> None:
    """A `HuggingFaceModel` drops the keys that it does not list. What any other model does is its author's affair."""
    known_keys = getattr(model, "model_forward_args", None)
    if known_keys is not None and "cu_seq_lens_q" not in known_keys:
        raise leaking_pair_error(type(model).__name__)
