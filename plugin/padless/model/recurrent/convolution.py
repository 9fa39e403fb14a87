"""A causal convolution over a tree, in one call of the model's own."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from padless.batching.tree import Tree
from padless.model.device import select_with_zeros, to_device
from padless.util.ranges import expand


def convolve_tree(convolve: Callable[[Tensor], Tensor], inputs: Tensor, tree: Tree, reach: int) -> Tensor:
    """Convolve each of the tree's tokens with those before it on its own path.

    Each branch is put behind the last tokens of its prefix, or behind zeros, and the outputs at those are dropped.

    Args:
        convolve: The causal convolution of a row.
        inputs: The tree's tokens, as `[1, channels, tokens]`, which is also the shape of the result.
        tree: The tree that they form.
        reach: How many earlier tokens an output depends on.
    """
    device = inputs.device
    input_index, output_index = tree.cached(("convolution", reach, device), partial(_indices, tree, reach, device))
    # Tokens are selected as whole rows, which leaves the channels last in memory, as the fused kernel wants them.
    outputs = convolve(select_with_zeros(inputs.squeeze(0).T, 0, input_index).T[None])
    return outputs.squeeze(0).T.index_select(0, output_index).T[None]


def _indices(tree: Tree, reach: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the tree's token at each place of the longer row, and the place of each of the tree's tokens."""
    branch_sizes = np.diff(tree.branch_bounds)
    sequences = np.flatnonzero(branch_sizes)
    places = np.arange(tree.size) + reach * (expand(branch_sizes[sequences])[0] + 1)
    tokens = np.full(tree.size + reach * len(sequences), tree.size)  # One past the end stands for zeros.
    tokens[places] = np.arange(tree.size)
    for sequence in sequences[tree.common[sequences] > 0].tolist():
        common, start = tree.common[sequence], places[tree.branch_bounds[sequence]]
        window = tree.paths[sequence][max(0, common - reach) : common]
        tokens[start - len(window) : start] = window
    return to_device(tokens, device), to_device(places, device)
