"""Putting requests that begin alike into one flat batch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from padless.batching.flat import Batch, flat_bounds
from padless.util.labels import IGNORED

_MOST_FED_TOKENS = 1 << 21  # The host holds a few numbers for each token of a batch, shared or not.


class Request(NamedTuple):
    """A context and its continuation, end to end."""

    number: int  # Its place among the harness's requests.
    tokens: list[int]
    context_length: int


def group_by_prefix(requests: Sequence[Request], tree_tokens: int, *, shares_prefixes: bool) -> Iterator[list[Request]]:
    """Sort the requests by their tokens, and cut them into groups whose trees have at most `tree_tokens` tokens.

    A group has no more targets than that either. A request that is too long for this is a group by itself.
    """
    group: list[Request] = []
    computed = fed = targets = 0
    for request in sorted(requests, key=lambda request: request.tokens):
        length = len(request.tokens)
        # In sorted order, no earlier request has more in common with this one than the last has.
        shared = _common_length(group[-1].tokens, request.tokens) if group and shares_prefixes else 0
        computed += length - shared
        fed += length
        targets += length - request.context_length
        if group and (max(computed, targets) > tree_tokens or fed > _MOST_FED_TOKENS):
            yield group
            group, computed, fed, targets = [], length, length, length - request.context_length
        group.append(request)
    if group:
        yield group


def _common_length(first: list[int], second: list[int]) -> int:
    for index, (first_token, second_token) in enumerate(zip(first, second, strict=False)):
        if first_token != second_token:
            return index
    return min(len(first), len(second))


def flat_batch(requests: Sequence[Request]) -> Batch:
    """Lay the requests end to end, with their continuations as labels."""
    tokens = np.concatenate([request.tokens for request in requests], dtype=np.int64)
    is_target = np.concatenate([np.arange(len(request.tokens)) >= request.context_length for request in requests])
    return {
        "input_ids": torch.from_numpy(tokens)[None],
        "labels": torch.from_numpy(np.where(is_target, tokens, IGNORED))[None],
        **flat_bounds([len(request.tokens) for request in requests]),
    }
