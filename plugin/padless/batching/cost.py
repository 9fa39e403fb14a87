"""The work of a sequence, by which ranks are balanced. Attention's part grows with the square of its length."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from padless.util.json_value import JsonValue

# Costs are multiples of 1 / COST_UNITS, so that their sums are exact and every rank reaches the same assignment.
COST_UNITS = 1 << 20


class Cost(NamedTuple):
    """A sequence of n tokens costs `n + n² / attention_breaks_even`. The default suits a small dense model."""

    attention_breaks_even: float = 8192

    def __call__(self, lengths: np.ndarray) -> np.ndarray:
        """Return the work of each sequence, in units of one token without attention."""
        return lengths * (1 + lengths * (round(COST_UNITS / self.attention_breaks_even) / COST_UNITS))


DEFAULT_COST = Cost()


def cost_of_model(config: Mapping[str, JsonValue], max_seq_len: int) -> Cost:
    """Return the cost under a model, from its config as a mapping. One that names no sizes gets the default.

    A token takes a multiply-add for each weight that it meets, and in each layer of attention one for each earlier
    token and each channel of the heads. Scores and values take that each, and on average half the tokens are earlier.
    """
    config = config.get("text_config") or config

    def size(*names: str) -> float:
        return next((config[name] for name in names if type(config.get(name)) in (int, float) and config[name]), 0)

    hidden, layer_types = size("hidden_size", "d_model", "n_embd"), _layer_types(config)
    layers = len(layer_types) or size("num_hidden_layers", "n_layers", "n_layer")
    if not (hidden and layers):
        return DEFAULT_COST
    heads = size("num_attention_heads", "n_heads", "n_head")
    width = heads * size("head_dim") or hidden
    key_width = width * size("num_key_value_heads") / heads if heads and size("num_key_value_heads") else width
    inner = size("intermediate_size", "ffn_dim", "n_inner")
    feed_forward = 3 * hidden * inner if inner else 2 * hidden * hidden * (size("expansion_ratio") or 4)
    if size("num_local_experts", "num_experts", "n_routed_experts"):
        expert = 3 * hidden * size("moe_intermediate_size") or feed_forward
        shared = size("n_shared_experts") * expert + 3 * hidden * size("shared_expert_intermediate_size")
        feed_forward = (size("num_experts_per_tok") or 1) * expert + shared
    weights = layers * (2 * hidden * (width + key_width) + feed_forward) + hidden * size("vocab_size")

    # Beyond its window, a layer's work grows only as the length does.
    window = min(1, 2 * (size("sliding_window", "attention_chunk_size") or max_seq_len) / max_seq_len)
    attention_layers = layers * bool(heads) * (1 if config.get("use_sliding_window") is False else window)
    if layer_types:
        attention_layers = sum(_reach(kind, window) for kind in layer_types)
    return Cost(weights / (attention_layers * width) if attention_layers else np.inf)


def _layer_types(config: Mapping[str, JsonValue]) -> list[str]:
    listed = config.get("layer_types") or config.get("layers_block_type")
    return list(map(str, listed)) if isinstance(listed, list | tuple) else []


def _reach(layer_type: str, window: float) -> float:
    """Return the part of full attention's work that a layer of this type does."""
    if "sliding" in layer_type or "chunked" in layer_type:
        return window
    return float(layer_type == "hybrid" or ("attention" in layer_type and "linear" not in layer_type))
