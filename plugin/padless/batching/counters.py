"""Counting a batch's samples and tokens for Composer."""

from collections.abc import Callable, Mapping
from typing import Any

from padless.batching.metadata import METADATA
from padless.util.extensions import choose


def _non_padding(batch: Mapping[str, Any]) -> int:
    return sum(batch[METADATA].own_tokens)


def count_with_padding(batch: Mapping[str, Any]) -> int:
    return sum(batch[key].numel() for key in ("input_ids", "decoder_input_ids") if key in batch)


def count_samples(batch: Mapping[str, Any]) -> int:
    metadata = batch[METADATA]
    return 0 if metadata.is_replica else metadata.is_later.count(False) or metadata.targets_against_zero_division


def token_counter(name: str) -> Callable[[Mapping[str, Any]], dict[str, int]]:
    """Only the total is the user's to choose. The other count weighs the loss, so it is always the true one."""
    total = choose("token_counter", name, {"non_padding": _non_padding, "all": count_with_padding})

    def count_tokens(batch: Mapping[str, Any]) -> dict[str, int]:
        metadata = batch[METADATA]
        return {
            "total": int(total(batch)) if metadata.lengths and not metadata.is_replica else 0,
            "loss_generating": metadata.loss_terms + metadata.targets_against_zero_division,
        }

    return count_tokens
