"""What the model computes of a flat row. It is worked out on the host, so that the device is never waited for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from padless.batches.flat import BOUNDS
from padless.batches.tree import Tree
from padless.plan.prefixes import find_prefixes
from padless.util.errors import PadlessError
from padless.util.labels import IGNORED
from padless.util.ranges import expand, find_in_runs


class LayoutOptions(NamedTuple):
    shares_prefixes: bool = False
    token_multiple: int = 1  # FP8 matrix products need a multiple of 16 tokens.
    longest_sharing: int | None = None  # A longer sequence shares nothing.


class Layout(NamedTuple):
    """A token is *fed* in the flat row, and *computed* in the tree. Indices say which of the two they point into."""

    tree: Tree
    real_tokens: int  # Any others fill the tree up to `token_multiple`.
    fed_index: np.ndarray  # For each computed token.
    computed_index: np.ndarray  # For each fed token.
    target_index: np.ndarray | None  # The fed token of each target. None without labels.
    sequence_of_target: np.ndarray | None


class HostRow:
    """The host's copy of a flat row, which stays behind when the row goes to a device."""

    def __init__(self, batch: Mapping[str, Any]) -> None:
        self.bounds = batch[BOUNDS].cpu().numpy().astype(np.int64)
        self.lengths = np.diff(self.bounds)
        shape = tuple(batch["input_ids"].shape)
        if shape != (1, self.bounds[-1]) or self.bounds[0] != 0 or self.lengths.min() < 1:
            raise PadlessError(
                f"The batch's `{BOUNDS}` does not describe its `input_ids`. Remove whatever cuts batches after the "
                "loader, such as sequence-length warm-up, and give Composer the loader's whole `DataSpec`."
            )
        self.tokens = batch["input_ids"][0].cpu().numpy()
        self.is_target = None
        if batch.get("labels") is not None:
            self.is_target = batch["labels"][0].cpu().numpy() != IGNORED
            self.is_target[self.bounds[:-1]] = False  # Nothing predicts a sequence's first token.
        self._layouts: dict[LayoutOptions, Layout] = {}

    def sequences(self) -> list[np.ndarray]:
        return np.split(self.tokens, self.bounds[1:-1])

    def layout(self, options: LayoutOptions) -> Layout:
        if options not in self._layouts:
            self._layouts[options] = self._lay_out(options)
        return self._layouts[options]

    def _lay_out(self, options: LayoutOptions) -> Layout:
        prefixes = find_prefixes(self.sequences(), options.longest_sharing) if options.shares_prefixes else None
        order = np.array(prefixes.order) if prefixes else np.arange(len(self.lengths))
        lengths, common = self.lengths[order], np.array(prefixes.common) if prefixes else 0 * order
        branch, offset = expand(lengths - common)
        fed_index = (self.bounds[order] + common)[branch] + offset
        real_tokens = len(fed_index)
        if filler := -real_tokens % options.token_multiple:
            lengths, common = np.append(lengths, [1] * filler), np.append(common, [0] * filler)
            fed_index = np.append(fed_index, [0] * filler)
        tree = Tree(lengths, common)
        if prefixes:
            computed_index = np.concatenate([tree.paths[each] for each in np.argsort(order).tolist()])
        else:
            computed_index = np.arange(len(self.tokens))
        if self.is_target is None:
            return Layout(tree, real_tokens, fed_index, computed_index, None, None)
        # Filler keeps one ignored target, so that every weight still gets a gradient, of zero.
        targets = np.flatnonzero(self.is_target) if self.is_target.any() else np.zeros(1, np.int64)
        return Layout(tree, real_tokens, fed_index, computed_index, targets, find_in_runs(self.bounds, targets)[0])
