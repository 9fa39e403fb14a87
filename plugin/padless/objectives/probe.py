"""Telling models apart by what they compute. A list of the settings that change a result would always miss one."""

from collections.abc import Sequence

import numpy as np
import torch

from padless.batching.distributed import gather_objects
from padless.batching.flat import Batch, flat_bounds
from padless.model.patching import Patch, patched_attributes
from padless.model.scores import Scores
from padless.objectives.weights import Candidate
from padless.util.errors import PadlessError

_PROBE_TOKENS = 17


def in_eval_mode(candidate: Candidate) -> list[Patch]:
    return [(module, "training", False) for module in candidate.scorer.backbone.inner.modules()]


def score_without_gradients(candidate: Candidate, microbatch: Batch) -> Scores:
    """Score a microbatch in eval mode, and refuse a result that is not finite."""
    with torch.no_grad(), patched_attributes(*in_eval_mode(candidate)):
        scores = candidate.score(microbatch)
        torch.clear_autocast_cache()  # It holds copies of the weights that lead no gradient back.
    if not scores.logprobs.isfinite().all():
        raise PadlessError("The reference gives a pair no finite log-probability. Use a wider `precision`.")
    return scores


def probe_of(candidate: Candidate) -> list[float]:
    """Return the log-probabilities of a few fixed tokens, as rank 0 finds them. All ranks call this together."""
    tokens = (torch.arange(_PROBE_TOKENS)[None] * 37 + 11) % candidate.scorer.backbone.config.vocab_size
    scores = score_without_gradients(candidate, {"input_ids": tokens, "labels": tokens, **flat_bounds([_PROBE_TOKENS])})
    return gather_objects([round(value, 6) for value in scores.logprobs.tolist()])[0]


def are_close(first: Sequence[float] | np.ndarray, second: Sequence[float] | np.ndarray, tolerance: float) -> bool:
    """Tell whether two lists of log-probabilities agree, each to this part of its size."""
    return len(first) == len(second) and np.allclose(first, second, tolerance, tolerance)
