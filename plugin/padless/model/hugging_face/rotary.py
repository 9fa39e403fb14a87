"""LongRoPE and dynamic RoPE choose their frequencies by length, which must be each sequence's own."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from padless.batching.tree import Tree
from padless.model.device import to_device

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_Embedding = Tensor | tuple[Tensor, ...]  # Most models give cosines and sines, and some give one complex tensor.

_ORIGINAL_LENGTH = "original_max_position_embeddings"


def length_of_usual_frequencies(config: "PretrainedConfig") -> int | None:
    """Return the length up to which the rotary frequencies stay the same, or None if they never change."""
    settings = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    settings_by_layer_type = [value for value in settings.values() if isinstance(value, dict)]
    limits = []
    for rope in [settings, *settings_by_layer_type]:
        rope_type = str(rope.get("rope_type") or rope.get("type"))
        if "dynamic" in rope_type:
            limits.append(config.max_position_embeddings)
        elif rope_type in ("longrope", "su"):
            lengths = rope.get(_ORIGINAL_LENGTH), getattr(config, _ORIGINAL_LENGTH, None)
            limits += [length for length in (*lengths, config.max_position_embeddings) if length]
    return min(limits, default=None)


def is_rotary_embedding(module: nn.Module) -> bool:
    """Tell whether the module is one of transformers' that turn positions into rotary embeddings."""
    return hasattr(module, "rope_type") and "position_ids" in inspect.signature(module.forward).parameters


@torch.compiler.disable
def embed_by_length(
    original_forward: Callable[..., _Embedding],
    tree: Tree,
    limit: int,
    hidden: Tensor,
    position_ids: Tensor,
    *args: object,
    **kwargs: object,
) -> _Embedding | None:
    """Stand in for a rotary embedding's `forward`, and give each sequence the frequencies that it would get alone.

    The module goes by the highest position that it is shown, so it is shown one length at a time. All sequences of up
    to `limit` tokens have the same frequencies, and are shown together.
    """

    def embed(positions: Tensor) -> _Embedding:
        return original_forward(hidden, positions, *args, **kwargs)

    def reset_frequencies() -> None:
        embed(0 * position_ids)  # Dynamic RoPE keeps a length until it sees a short one.

    long_lengths = np.where(tree.lengths > limit, tree.lengths, 0)
    length_of_token = np.repeat(long_lengths, np.diff(tree.branch_bounds))
    merged = None
    for length in np.unique(length_of_token).tolist():
        has_length = to_device(length_of_token == length, position_ids.device)
        reset_frequencies()
        embedding = embed(position_ids * has_length)
        so_far = embedding if merged is None else merged
        merged = tree_map(partial(_where, has_length[:, None]), embedding, so_far)
    reset_frequencies()
    return merged


def _where(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Under a `device_map`, the embedding may come back on another device than the positions."""
    return torch.where(condition.to(if_true.device), if_true, if_false)
