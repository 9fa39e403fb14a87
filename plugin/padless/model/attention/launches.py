"""Planning the calls of a variable-length kernel for one tree, so that little is gathered and launches are few.

Such a kernel aligns causality to the bottom right, so a branch can attend to its whole path if the path's keys are
gathered before its own. That copies a prefix for every branch. So a prefix that is longer than the branches below it is
*attended to apart*: all its descendants see its keys in one call without a mask, and the results are merged by their
log-sum-exp.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless.batching.tree import Node, Tree
from padless.model.attention.options import AttentionOptions
from padless.model.device import to_device
from padless.util.ranges import bounds_of

# One launch gathers this many times as many keys as the tree has tokens, or the least number if that is more.
_KEYS_PER_TOKEN, _LEAST_KEYS_AT_ONCE = 2, 1 << 15

Selection = slice | Tensor  # Some of the tree's tokens. A slice copies nothing.


class Bounds(NamedTuple):
    """Where the runs of a launch begin and end. The fields are in the order of the kernels' arguments."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class Launch(NamedTuple):
    """One call of the kernel. No query is in it twice."""

    queries: Selection
    keys: Selection
    bounds: Bounds
    is_causal: bool  # The causal launches come first, and have every query once, in the tree's order.


class _Run(NamedTuple):
    """Queries that the kernel takes for one sequence, and the keys that they see."""

    queries: np.ndarray
    keys: np.ndarray


def plan_launches(tree: Tree, options: AttentionOptions, device: torch.device) -> list[Launch]:
    """Return the launches of one layer. Their number goes by the tree's depth, and not by its width."""
    # A window, a chunk and ALiBi go by the distance within a run, which holds only along a whole path.
    goes_by_distance = options.window or options.chunk or options.slopes is not None
    apart_by_depth = [] if goes_by_distance or not tree.is_shared else _nodes_apart(tree)
    causal_runs = _causal_runs(tree, options, [node for nodes in apart_by_depth for node in nodes])
    launches = [_launch(runs, device, is_causal=True) for runs in _within_limit(causal_runs, tree)]
    for nodes in apart_by_depth:
        runs = [_Run(np.arange(node.end, node.subtree_end), np.arange(node.start, node.end)) for node in nodes]
        launches.append(_launch(runs, device, is_causal=False))
    return launches


def _nodes_apart(tree: Tree) -> list[list[Node]]:
    """Return the nodes that are attended to apart, by how many of their ancestors are."""
    branch_starts = np.unique(tree.branch_bounds)
    by_depth: list[list[Node]] = []
    ancestors: list[Node] = []
    for node in tree.nodes:
        first_branch, end_branch = np.searchsorted(branch_starts, [node.end, node.subtree_end])
        copied_keys = (node.end - node.start) * (end_branch - first_branch)
        if copied_keys <= node.subtree_end - node.end:  # Its descendants' results would cost more to merge.
            continue
        while ancestors and ancestors[-1].subtree_end <= node.start:
            ancestors.pop()
        if len(ancestors) == len(by_depth):
            by_depth.append([])
        by_depth[len(ancestors)].append(node)
        ancestors.append(node)
    return by_depth


def _causal_runs(tree: Tree, options: AttentionOptions, nodes_apart: list[Node]) -> Iterator[_Run]:
    """Yield a run for each branch. One is cut where a chunk ends, and where a node that is attended to apart does."""
    is_gathered = np.ones(tree.size, bool)
    for node in nodes_apart:
        is_gathered[node.start : node.end] = False
    cuts = np.array([*sorted(node.end for node in nodes_apart), tree.size])
    for common, path in zip(tree.common.tolist(), tree.paths, strict=True):
        start = common
        while start < len(path):
            next_cut = cuts[np.searchsorted(cuts, path[start], "right")]
            first_key, end = 0, min(len(path), start + next_cut - path[start])
            if options.chunk:
                first_key = start - start % options.chunk
                end = min(end, first_key + options.chunk)
            if options.window:
                first_key = max(first_key, start + 1 - options.window)
            earlier, queries = path[first_key:start], path[start:end]
            yield _Run(queries, np.concatenate([earlier[is_gathered[earlier]], queries]))
            start = end


def _within_limit(runs: Iterator[_Run], tree: Tree) -> list[list[_Run]]:
    """Return the runs of each launch, so that none gathers too many keys."""
    most_keys = max(_KEYS_PER_TOKEN * tree.size, _LEAST_KEYS_AT_ONCE)
    groups: list[list[_Run]] = [[]]
    key_count = 0
    for run in runs:
        if key_count + len(run.keys) > most_keys:
            groups.append([])
            key_count = 0
        groups[-1].append(run)
        key_count += len(run.keys)
    return groups


def _launch(runs: list[_Run], device: torch.device, *, is_causal: bool) -> Launch:
    queries, keys = [run.queries for run in runs], [run.keys for run in runs]
    query_counts, key_counts = list(map(len, queries)), list(map(len, keys))
    bounds = Bounds(
        to_device(bounds_of(query_counts).astype(np.int32), device),
        to_device(bounds_of(key_counts).astype(np.int32), device),
        # Told of single queries, the kernel would take its path for decoding, whose outputs have another layout.
        max(2, *query_counts),
        max(2, *key_counts),
    )
    return Launch(_selection(queries, device), _selection(keys, device), bounds, is_causal)


def _selection(parts: list[np.ndarray], device: torch.device) -> Selection:
    index = np.concatenate(parts)
    if (np.diff(index) == 1).all():
        return slice(int(index[0]), int(index[-1]) + 1)
    return to_device(index, device)
