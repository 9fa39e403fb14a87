"""What the model computes of a flat row. It is worked out on the host, so that the device is never waited for."""

import itertools
from typing import NamedTuple

import numpy as np

from padless.batching.flat import BOUNDS, Batch
from padless.batching.prefixes import LEAST_SAVING, Forest, find_prefixes_in
from padless.batching.tree import Tree
from padless.util.errors import PadlessError, has_warned, warn_once
from padless.util.labels import IGNORED
from padless.util.ranges import expand, find_in_runs

SHARING_OFF = "`share_prefixes` is off"


class LayoutOptions(NamedTuple):
    """What a model can do with a flat row."""

    shares_prefixes: bool = False
    token_multiple: int = 1  # FP8 matrix products need a multiple of 16 tokens.
    longest_sharing: int | None = None  # A longer sequence shares nothing.
    skips_unlabelled_ends: bool = False  # Whether it leaves out the tokens after a sequence's last label.
    obstacle: str | None = None  # Why it does not share, though it was asked to.
    unfolds_paths: bool = False  # Whether some layer computes each sequence whole, and so needs memory for all.

    def report_obstacle(self, row: "HostCopy") -> None:
        """Warn that prefixes are not shared, once, at the first row where that matters."""
        if not self.obstacle or has_warned(SHARING_OFF):
            return
        saving = find_prefixes_in(row.tokens, row.bounds[:-1], row.lengths).saving
        if saving > LEAST_SAVING:
            stake = f"Sharing would save {saving:.0%} of this batch's tokens."
            warn_once(f"{SHARING_OFF}, since {self.obstacle}. {stake}", SHARING_OFF)


class Layout(NamedTuple):
    """How a flat row becomes a tree.

    A token is *fed* in the flat row, and *computed* in the tree. An index's name says which of the two it points into.
    """

    tree: Tree
    real_tokens: int  # Any others fill the tree up to `token_multiple`.
    fed_index: np.ndarray  # For each computed token.
    computed_index: np.ndarray  # For each fed token, or -1 if it follows its sequence's last label.
    target_index: np.ndarray | None  # The fed token of each target. None without labels.
    sequence_of_target: np.ndarray | None


class HostCopy:
    """The host's copy of a flat row, which stays behind when the row goes to a device."""

    def __init__(self, batch: Batch, budget: int | None = None) -> None:
        """A row of more tokens than the `budget` was made for a model that shares, however little that saves."""
        self.bounds = batch[BOUNDS].cpu().numpy().astype(np.int64)
        self.lengths = np.diff(self.bounds)
        shape = tuple(batch["input_ids"].shape)
        if shape != (1, self.bounds[-1]) or self.bounds[0] != 0 or self.lengths.min() < 1:
            raise PadlessError(
                f"The batch's `{BOUNDS}` does not describe its `input_ids`. Remove whatever cuts batches after the "
                "loader, such as sequence-length warm-up, and give Composer the loader's whole `DataSpec`."
            )
        self.tokens = batch["input_ids"][0].cpu().numpy()
        self.must_be_shared = budget is not None and len(self.tokens) > budget and len(self.lengths) > 1
        self.is_target = None
        if batch.get("labels") is not None:
            self.is_target = batch["labels"][0].cpu().numpy() != IGNORED
            self.is_target[self.bounds[:-1]] = False  # Nothing predicts a sequence's first token.
        self._layouts: dict[LayoutOptions, Layout] = {}

    def sequences(self) -> list[np.ndarray]:
        """Return the tokens of each sequence."""
        return [self.tokens[start:end] for start, end in itertools.pairwise(self.bounds.tolist())]

    def layout(self, options: LayoutOptions) -> Layout:
        """Return the tree that a model with these options computes."""
        if options not in self._layouts:
            options.report_obstacle(self)
            self._layouts[options] = self._lay_out(options)
        return self._layouts[options]

    def _lay_out(self, options: LayoutOptions) -> Layout:
        lengths, targets, sequence_of_target = self.lengths, None, None
        if self.is_target is not None:
            # Filler keeps one ignored target, so that every weight still gets a gradient, of zero.
            targets = np.flatnonzero(self.is_target) if self.is_target.any() else np.zeros(1, np.int64)
            sequence_of_target, positions = find_in_runs(self.bounds, targets)
            if options.skips_unlabelled_ends:
                lengths = np.minimum(lengths, 2)
                np.maximum.at(lengths, sequence_of_target, positions + 1)
        order, lengths, common = self._forest(lengths, options)
        branch, offset = expand(lengths - common)
        fed_index = (self.bounds[order] + common)[branch] + offset
        real_tokens = len(fed_index)
        if filler := -real_tokens % options.token_multiple:
            lengths, common = np.append(lengths, [1] * filler), np.append(common, [0] * filler)
            fed_index = np.append(fed_index, [0] * filler)
        tree, computed_index = Tree(lengths, common), np.full(len(self.tokens), -1)
        for start, path in zip(self.bounds[order].tolist(), tree.paths, strict=False):
            computed_index[start : start + len(path)] = path
        return Layout(tree, real_tokens, fed_index, computed_index, targets, sequence_of_target)

    def _forest(self, lengths: np.ndarray, options: LayoutOptions) -> Forest:
        if options.shares_prefixes:
            forest = find_prefixes_in(self.tokens, self.bounds[:-1], lengths, options.longest_sharing)
            if self.must_be_shared or forest.saving > LEAST_SAVING:
                return forest
        return Forest(np.arange(len(lengths)), lengths, 0 * lengths)
