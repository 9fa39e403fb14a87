"""Counting a batch's samples and tokens for Composer."""

from collections.abc import Callable

from padless.batching.flat import Batch
from padless.batching.metadata import METADATA, BatchMetadata
from padless.util.extensions import choose


def count_without_padding(batch: Batch) -> int:
    """Count the real tokens. Those that the sequences of one example have in common count once."""
    return sum(batch[METADATA].distinct_tokens)


def count_with_padding(batch: Batch) -> int:
    """Count every position of the batch's inputs."""
    return sum(batch[key].numel() for key in ("input_ids", "decoder_input_ids") if key in batch)


def count_samples(batch: Batch) -> int:
    """Count the examples, each in the microbatch that holds its first sequence."""
    metadata: BatchMetadata = batch[METADATA]
    if metadata.is_replica:
        return 0
    return sum(metadata.is_first) or metadata.targets_against_zero_division


def token_counter(name: str) -> Callable[[Batch], dict[str, int]]:
    """Return the counter of this name. It decides only the total: the count that weighs the loss is the true one."""
    built_in = {"non_padding": count_without_padding, "all": count_with_padding}
    count_total = choose("token_counter", name, built_in, takes=["batch"])

    def count_tokens(batch: Batch) -> dict[str, int]:
        metadata: BatchMetadata = batch[METADATA]
        is_counted = metadata.lengths and not metadata.is_replica
        return {
            "total": int(count_total(batch)) if is_counted else 0,
            "loss_generating": metadata.loss_terms + metadata.targets_against_zero_division,
        }

    return count_tokens
