"""The rows of an optimizer step, and the tokens that they would cost in one arrangement or another."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padless.batching.prefixes import find_prefixes

Inputs = Mapping[str, Any]  # A microbatch, with whatever the user's collator puts into it.


class StepRows:
    """The real tokens of some microbatches' rows, on the host.

    An arrangement is an array that has the index of each row's microbatch.

    Args:
        microbatches: The token ids and the attention mask of each microbatch.
    """

    def __init__(self, microbatches: Sequence[tuple[Tensor, Tensor]]) -> None:
        sequences = []
        for token_ids, mask in microbatches:
            rows = zip(token_ids.cpu().numpy(), mask.bool().cpu().numpy(), strict=True)
            sequences += [tokens[is_real].astype(np.int64) for tokens, is_real in rows]
        self._forest = find_prefixes(sequences)
        self.fed = int(self._forest.lengths.sum())
        self.microbatch_count = len(microbatches)
        self.as_given = np.repeat(np.arange(len(microbatches)), [len(token_ids) for token_ids, _ in microbatches])

    @classmethod
    def of_padded(cls, microbatches: Sequence[Inputs]) -> "StepRows | None":
        """Return the rows of microbatches of padded text, or None if they are packed, or hold anything else."""
        pairs = []
        for inputs in microbatches:
            if not isinstance(inputs, Mapping) or "pixel_values" in inputs:
                return None
            token_ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
            if not isinstance(token_ids, Tensor) or token_ids.ndim != 2:
                return None
            if mask is None and "position_ids" not in inputs:
                mask = torch.ones_like(token_ids)
            if not isinstance(mask, Tensor) or mask.shape != token_ids.shape:
                return None
            pairs.append((token_ids, mask))
        return cls(pairs) if pairs else None

    def by_prefix(self) -> np.ndarray:
        """Return the arrangement in which rows that begin alike are neighbours. Microbatches keep their sizes."""
        arrangement = np.empty_like(self.as_given)
        arrangement[self._forest.order] = self.as_given
        return arrangement

    def computed(self, arrangement: np.ndarray) -> int:
        """Return the tokens that are computed if each microbatch shares its prefixes."""
        return self.fed - int(self._forest.grouped(arrangement).common.sum())

    def saving(self, arrangement: np.ndarray, baseline: np.ndarray | None = None) -> float:
        """Return the share of tokens that an arrangement saves, against another one or against sharing nothing."""
        before = self.fed if baseline is None else self.computed(baseline)
        return 1 - self.computed(arrangement) / before if before else 0.0
