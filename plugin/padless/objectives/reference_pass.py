"""One pass over a loader's pairs, which takes each log-probability from the cache or computes it."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from padless.batching.distributed import gather_integers, gather_objects, has_peers
from padless.batching.rank_batches import RankBatches
from padless.data.examples.encoded import Example
from padless.model.patching import patched_attributes
from padless.model.scores import Scores
from padless.objectives.probe import are_close, in_eval_mode, score_without_gradients
from padless.objectives.table import ENTRY, Table, drop, entries_of
from padless.objectives.weights import Candidate
from padless.util.errors import warn_once

_PAIRS_SCORED_AGAIN = 6


class ReferencePass:
    """Ranks take turns through the pairs, and tell each other what they find, since each may have its own cache.

    Args:
        loader: Has the pairs.
        folder: The cache of this very model. None where that cannot be told, since its weights are gone.
        parent: The cache of its weights and config, where version 1 kept its entries.
        open_model: Gives the reference. It is called only if the model is needed.
        tolerance: How far rounding may move a log-probability, as a part of its size.
    """

    def __init__(
        self,
        loader: RankBatches,
        folder: Path | None,
        parent: Path,
        open_model: Callable[[], Candidate],
        tolerance: float,
    ) -> None:
        self._loader, self._folder, self._open_model, self._tolerance = loader, folder, open_model, tolerance
        self._cached, self._of_version_1 = Table(), Table()
        if folder is None:
            self._cached.read_version_1(parent)
        else:
            self._cached.read(folder)
            self._of_version_1.read_version_1(parent)

    def run(self, *, checks_cache: bool) -> list[np.ndarray]:
        """Return the entries of all pairs. With `checks_cache`, a few cached ones are scored again first."""
        loader, of_all_ranks = self._loader, []
        # A rank that is simulated has nobody to share the work with.
        rank, ranks = (loader.data_rank, loader.data_ranks) if has_peers() else (0, 1)
        with tqdm(desc="Reference", total=loader.example_count(), unit=" pairs", delay=1, disable=rank > 0) as progress:
            for all_pairs in loader.examples():
                pairs, end = all_pairs[rank::ranks], progress.n + len(all_pairs)
                if checks_cache:
                    self._check_cache(pairs)
                    checks_cache = False
                cached, _, missing = _split(pairs, self._cached)
                inherited, missing = self._inherit(missing)
                of_this_rank = [cached, inherited]
                for entries in self._score(missing):
                    self._write(entries)
                    of_this_rank.append(entries)
                    progress.update(min(len(entries) // 2 * ranks, end - progress.n))
                progress.update(end - progress.n)
                of_all_ranks += gather_objects(np.concatenate(of_this_rank))
        return of_all_ranks

    def _check_cache(self, pairs: list[Example]) -> None:
        entries, cached_pairs, _ = _split(pairs, self._cached)
        if not self._agree_with_model(cached_pairs, entries):
            warn_once("The reference's cached log-probabilities are not what it gives now, so they are computed again.")
            self._cached = Table()
            if self._folder:
                drop(self._folder)
            gather_integers([0])  # No rank writes until all have deleted.

    def _inherit(self, pairs: list[Example]) -> tuple[np.ndarray, list[Example]]:
        """Return the entries of version 1 for these pairs, if a sample of them is right, and the other pairs."""
        entries, known_pairs, others = _split(pairs, self._of_version_1)
        was_rounded = len(entries) > 2 and not (entries["log_prob"].view("<u4") & 0xFFFF).any()  # To bfloat16.
        if not self._agree_with_model(known_pairs, entries) or was_rounded:
            return entries[:0], pairs
        self._write(entries)
        return entries, others

    def _agree_with_model(self, pairs: list[Example], entries: np.ndarray) -> bool:
        """Score a few of these pairs again, with those whose values look least likely. All ranks get one answer."""
        chosen = []
        if pairs:
            per_token = entries["log_prob"].reshape(-1, 2) / [[pair.trained().sum()] for pair in pairs]
            spread = np.linspace(0, len(pairs) - 1, _PAIRS_SCORED_AGAIN).astype(int).tolist()
            chosen = sorted({*spread, int(per_token.min(1).argmin()), int(per_token.max(1).argmax())})
        fresh = np.concatenate([np.empty(0, ENTRY), *self._score([pairs[index] for index in chosen])])
        known = Table()
        known.add([entries])
        differs = not are_close(known.look_up(fresh["key"].tolist()), fresh["log_prob"], self._tolerance)
        return not gather_integers([differs]).any()

    def _score(self, pairs: list[Example]) -> Iterator[np.ndarray]:
        """Yield the entries of some pairs, in microbatches of one row, which fit wherever training does."""
        # A sharded model needs every rank for each pass, even one that has nothing to score.
        if not gather_integers([len(pairs)]).any():
            return
        candidate = self._open_model()
        with patched_attributes(*in_eval_mode(candidate)):
            options = candidate.scorer.layout_options()
        for microbatch in self._loader.microbatches(pairs, options):
            scores = score_without_gradients(candidate, microbatch)
            yield entries_of(sequence_keys(scores), scores.sequence_logprobs.float().cpu().numpy())

    def _write(self, entries: np.ndarray) -> None:
        if self._folder and len(entries):
            self._cached.write(self._folder, entries)


def _split(pairs: list[Example], table: Table) -> tuple[np.ndarray, list[Example], list[Example]]:
    """Return the entries of the pairs that a table has whole, those pairs, and the other pairs."""
    keys = [sequence.key() for pair in pairs for sequence in pair.sequences()]
    entries = entries_of(keys, table.look_up(keys))
    is_missing = np.isnan(entries["log_prob"]).reshape(-1, 2).any(axis=1)
    known, others = ([pairs[index] for index in np.flatnonzero(flags)] for flags in (~is_missing, is_missing))
    return entries[~is_missing.repeat(2)], known, others


def sequence_keys(scores: Scores) -> list[int]:
    """Return the checksum of each sequence of a microbatch, from the host's copy. Filler has none."""
    host_copy = scores.host_copy
    if not scores.metadata.lengths or host_copy.is_target is None:
        return []
    masks = np.split(host_copy.is_target, host_copy.bounds[1:-1])
    return [Example(tokens, mask).key() for tokens, mask in zip(host_copy.sequences(), masks, strict=True)]
