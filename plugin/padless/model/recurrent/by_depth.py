"""A scan over a tree: each node starts from its parent's final state, and the nodes of one depth go together."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless.batching.tree import Tree
from padless.model.device import select_with_zeros, to_device
from padless.model.recurrent.scans import Scan
from padless.util.ranges import expand, similar_sizes

_LEAST_FILL = 0.7  # The least share of its row's chunks that a node fills, where nodes are padded to one length.


class _Call(NamedTuple):
    """One call of the scan, for some nodes of one depth."""

    shape: tuple[int, int]  # Rows and tokens.
    bounds: Tensor | None  # None where each node is a row, padded with zeros.
    parents: Tensor | None  # For each node, the index of its parent's state among those that the depth before gave.
    wants_states: bool


class _Plan(NamedTuple):
    depths: list[list[_Call]]
    input_index: Tensor  # The tree's token at each place of all calls, end to end.
    output_index: Tensor  # The place of each of the tree's tokens.


def scan_tree(scan: Scan, tree: Tree, *, uses_bounds: bool) -> Tensor:
    """Return the scan's output at each of the tree's tokens. Gradients flow back through the states.

    Args:
        scan: The model's call, whose inputs are the tree's tokens.
        tree: The tree that they form.
        uses_bounds: Whether the scan's function takes the bounds of sequences, as only the fused kernels do.
    """
    device = scan.inputs[0].device
    key = "scan", type(scan), scan.chunk, uses_bounds, device
    if uses_bounds and not tree.is_shared:
        bounds = tree.cached(key, partial(scan.bounds, tree.lengths, device))
        return scan.run(scan.inputs, None, bounds, wants_states=False)[0]
    plan = tree.cached(key, partial(_plan, scan, tree, uses_bounds, device))
    sizes = [call.shape[0] * call.shape[1] for calls in plan.depths for call in calls]
    # One selection for all calls has one backward pass, where one for each would fill a whole gradient each.
    split_inputs = [select_with_zeros(values.squeeze(0), 0, plan.input_index).split(sizes) for values in scan.inputs]
    inputs_by_call = zip(*split_inputs, strict=True)
    outputs, parent_states = [], torch.empty(0)
    for calls in plan.depths:
        final_states = []
        for call in calls:
            inputs = [values.unflatten(0, call.shape) for values in next(inputs_by_call)]
            initial_states = None if call.parents is None else parent_states.index_select(0, call.parents)
            output, states = scan.run(inputs, initial_states, call.bounds, wants_states=call.wants_states)
            outputs.append(output.flatten(0, 1))
            if call.wants_states and states is not None:
                final_states.append(states)
        if final_states:
            parent_states = torch.cat(final_states)
    return torch.cat(outputs).index_select(0, plan.output_index)[None]


def _plan(scan: Scan, tree: Tree, uses_bounds: bool, device: torch.device) -> _Plan:
    starts, ends, subtree_ends = np.array(tree.nodes).T
    lengths, has_children = ends - starts, subtree_ends > ends
    parents, depths = tree.ancestry
    state_index = np.empty(len(starts), np.int64)
    calls_by_depth, token_indices = [], []
    for depth in range(depths.max() + 1):
        calls, state_count = [], 0
        nodes = np.flatnonzero(depths == depth)
        has_bounds = np.full(len(nodes), uses_bounds)
        if not scan.has_states_with_bounds:
            has_bounds &= (depth == 0) & ~has_children[nodes]
        for chosen, is_one_row in _calls(nodes, has_bounds, -(-lengths // scan.chunk)):
            if is_one_row:
                node, offset = expand(lengths[chosen])
                token_index = (starts[chosen][node] + offset)[None]
            else:
                offsets = np.arange(lengths[chosen].max())
                token_index = np.where(offsets < lengths[chosen, None], starts[chosen, None] + offsets, tree.size)
            bounds = scan.bounds(lengths[chosen], device) if is_one_row else None
            parent_index = to_device(state_index[parents[chosen]], device) if depth else None
            wants_states = bool(has_children[chosen].any())
            if wants_states:
                state_index[chosen] = state_count + np.arange(len(chosen))
                state_count += len(chosen)
            calls.append(_Call(token_index.shape, bounds, parent_index, wants_states))
            token_indices.append(token_index.ravel())
        calls_by_depth.append(calls)
    input_index = np.concatenate(token_indices)
    output_index = np.empty(tree.size + 1, np.int64)
    output_index[input_index] = np.arange(len(input_index))
    return _Plan(calls_by_depth, to_device(input_index, device), to_device(output_index[:-1], device))


def _calls(nodes: np.ndarray, has_bounds: np.ndarray, chunks: np.ndarray) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield the nodes of each call of one depth, and whether they go end to end in one row."""
    if has_bounds.any():
        yield nodes[has_bounds], True
    in_rows = nodes[~has_bounds]
    for bucket in similar_sizes(chunks[in_rows], _LEAST_FILL):
        yield in_rows[bucket], False
