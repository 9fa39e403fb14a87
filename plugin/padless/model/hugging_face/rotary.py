"""LongRoPE and dynamic RoPE choose their frequencies by length, which must be each sequence's own."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from padless.batching.tree import Tree
from padless.model.device import to_device


def length_of_usual_frequencies(config: Any) -> int | None:
    """The longest sequence that has them, or None if all do."""
    settings = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    limits = []
    for own in [settings, *(each for each in settings.values() if isinstance(each, dict))]:
        kind = str(own.get("rope_type") or own.get("type"))
        if "dynamic" in kind:
            limits.append(config.max_position_embeddings)
        elif kind in ("longrope", "su"):
            name = "original_max_position_embeddings"
            limits += filter(None, (own.get(name), getattr(config, name, None), config.max_position_embeddings))
    return min(limits, default=None)


def is_rotary_embedding(module: nn.Module) -> bool:
    return hasattr(module, "rope_type") and "position_ids" in inspect.signature(module.forward).parameters


@torch.compiler.disable
def embed_by_length(
    own_forward: Callable[..., Any],
    tree: Tree,
    limit: int,
    hidden: Tensor,
    position_ids: Tensor,
    *rest: Any,
    **named: Any,
) -> Any:
    """The embedding goes by the highest position that it is shown, so it is shown one length at a time."""
    kinds = np.repeat(np.where(tree.lengths > limit, tree.lengths, 0), np.diff(tree.branch_bounds))
    result = None
    for kind in np.unique(kinds).tolist():
        is_own = to_device(kinds == kind, position_ids.device)
        own_forward(hidden, 0 * position_ids, *rest, **named)  # Dynamic RoPE keeps a length until it sees a short one.
        found = own_forward(hidden, position_ids * is_own, *rest, **named)
        result = tree_map(
            lambda new, old, is_own=is_own: torch.where(is_own[:, None], new, old),
            found,
            found if result is None else result,
        )
    own_forward(hidden, 0 * position_ids, *rest, **named)
    return result
