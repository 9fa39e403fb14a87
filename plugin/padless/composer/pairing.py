"""Keeping flat rows away from models that would let their sequences attend to each other."""

from padless.util.errors import PadlessError


def leaking_pair_error(model: str) -> PadlessError:
    return PadlessError(
        f"A padding-free loader cannot feed {model}: the examples of a flat row would attend to each other. Set the "
        "model's `name` to `padless_causal_lm` or `padless_mpt` (in Python, wrap it in `padless.CausalLM`), or give "
        "the loader `collator: padded`."
    )
