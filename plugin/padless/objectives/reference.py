"""The reference's log-probabilities, computed once for each sequence, before training needs them."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypedDict, cast

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from padless.batching.distributed import gather_integers, gather_objects, rank_and_world_size
from padless.batching.rank_batches import RankBatches
from padless.data.examples.encoded import Example
from padless.model.backbone import Backbone
from padless.model.device import autocast_dtype, is_sharded, to_device
from padless.model.objective import LiveModel
from padless.model.patching import patched_attributes
from padless.model.scores import Scores
from padless.objectives import weights
from padless.objectives.table import REFERENCE_VERSION, Table, entries_of
from padless.objectives.weights import Candidate
from padless.util.disk import digest
from padless.util.errors import PadlessError, warn_once

_Opener = Callable[[], contextlib.AbstractContextManager[Candidate]]


class _Origin(TypedDict):
    """Says which model the reference is. Checkpoints hold it under these keys, as the objective's state."""

    weights: str  # A digest, as is the next.
    config: str
    checkpoint: str | None  # What the starting weights were loaded from.


class Reference:
    """The model that a preference loss compares with, kept as a table of its log-probabilities.

    Which weights it has is settled once in a run, and saved with the loaders' state.
    """

    def __init__(self, backbone: Backbone, name: str | None) -> None:
        """Without a `name`, the reference is the backbone's model at the start of the run."""
        self._name, self._backbone = name, backbone
        self._first_adapter = weights.adapter_weights(backbone.inner)
        self._table = Table()
        self._covered_loaders = weakref.WeakSet[RankBatches]()
        self._origin: _Origin | None = None

    def log_probs_of(self, scores: Scores) -> Tensor:
        """Return the reference's log-probability of each sequence of a microbatch."""
        log_probs = self._table.look_up(_sequence_keys(scores))
        if np.isnan(log_probs).any():
            raise PadlessError(
                "The reference has not seen these pairs. In a loop of your own, call `model.compute_reference` "
                "before training, with the `Steps` of training and of evaluation."
            )
        return to_device(log_probs, scores.device)

    def compute(self, live: LiveModel, loaders: Sequence[RankBatches]) -> None:
        """Put every sequence of these loaders in the table. All ranks call this together."""
        saved = next((loader.objective_state for loader in loaders if loader.objective_state), None)
        if saved and saved != self._origin:
            self._origin, self._table, self._covered_loaders = cast(_Origin, saved), Table(), weakref.WeakSet()
        with contextlib.ExitStack() as stack:
            settled = None
            if self._origin is None or (self._name and not self._covered_loaders):
                settled = stack.enter_context(self._settle_origin(live))

            @functools.cache
            def open_model() -> Candidate:
                return settled or stack.enter_context(self._find_model(live))

            for loader in loaders:
                if loader not in self._covered_loaders:
                    self._cover(loader, live, open_model)
                    self._covered_loaders.add(loader)
        for loader in loaders:
            loader.objective_state = loader.prepared_state = dict(self._settled_origin)

    @property
    def _settled_origin(self) -> _Origin:
        assert self._origin is not None
        return self._origin

    @contextlib.contextmanager
    def _settle_origin(self, live: LiveModel) -> Iterator[Candidate]:
        """Open the model that is to be the reference, and note its digests or check them against those saved."""
        is_live_model = live.is_at_start and not self._name
        if not live.is_at_start and not self._name:
            warn_once(f"The reference is {self._backbone.inner.name_or_path}, not the weights of the checkpoint.")
        opening = weights.as_it_is(live) if is_live_model else self._openers(live)[0]()
        with opening as candidate:
            if self._origin is None:
                self._origin = {
                    "weights": candidate.weights_digest,
                    "config": weights.config_digest(candidate.scorer.backbone.config),
                    "checkpoint": live.checkpoint if is_live_model else None,
                }
            elif self._origin["weights"] != candidate.weights_digest:
                raise PadlessError(
                    f"This run began with another reference than {self._name}. Restore "
                    "`reference_model_name_or_path`, or start a new run with `load_weights_only: true`."
                )
            yield candidate

    def _openers(self, live: LiveModel) -> list[_Opener]:
        """List where the reference's weights may be, once the model that is trained no longer has them."""
        inner = self._backbone.inner
        if self._name:
            return [partial(weights.loaded, live, self._name)]
        if not hasattr(inner, "peft_config"):
            checkpoint = self._origin["checkpoint"] if self._origin else None
            return [partial(weights.loaded, live, inner.name_or_path, config=inner.config, checkpoint=checkpoint)]
        if is_sharded(live.root):  # A sharded adapter cannot be swapped.
            return [partial(weights.without_adapter, live)]
        return [partial(weights.with_adapter, live, self._first_adapter), partial(weights.without_adapter, live)]

    @contextlib.contextmanager
    def _find_model(self, live: LiveModel) -> Iterator[Candidate]:
        """Open the first candidate that has the weights that the run began with."""
        openers: list[_Opener] = [partial(weights.as_it_is, live), *self._openers(live)]
        for opener in openers:
            with opener() as candidate:
                if candidate.weights_digest == self._settled_origin["weights"]:
                    yield candidate
                    return
        raise PadlessError(
            "The cache lacks the reference's log-probabilities for some pairs, and the weights that this run began "
            "with cannot be found. Restore the cache's `references` folder, or name those weights in "
            "`reference_model_name_or_path`."
        )

    def _cache_folder(self, loader: RankBatches, live: LiveModel) -> Path:
        origin = self._settled_origin
        fsdp_policies = (getattr(module, "mixed_precision", None) for module in live.root.modules())
        fsdp_dtype = next((policy.param_dtype for policy in fsdp_policies if policy), None)
        precision = autocast_dtype(live.device), fsdp_dtype
        dtype = next(live.root.parameters()).dtype
        key = [REFERENCE_VERSION, origin["weights"], origin["config"], precision, dtype]
        return loader.config.dataset.cache / "references" / digest(key)

    def _cover(self, loader: RankBatches, live: LiveModel, open_model: Callable[[], Candidate]) -> None:
        """Put one loader's sequences in the table. The model is opened only if the cache lacks some.

        Ranks take turns through the pairs, and tell each other what they find, since each may have its own cache.
        """
        rank, world_size = rank_and_world_size()
        replication = loader.config.dataset.replication if world_size > 1 else 1
        folder = self._cache_folder(loader, live)
        self._table.read(folder)
        of_all_ranks = []
        with tqdm(desc="Reference", total=loader.example_count(), unit=" pairs", delay=1, disable=rank > 0) as progress:
            for pairs in loader.examples():
                end = progress.n + len(pairs)
                cached, missing = self._split_by_cache(pairs[rank // replication :: world_size // replication])
                of_this_rank = [cached]
                # A sharded model needs every rank for each pass, even one that has nothing to score.
                if gather_integers([len(missing)]).any():
                    for entries in _score(missing, loader, open_model()):
                        self._table.write(folder, entries)
                        of_this_rank.append(entries)
                        progress.update(min(len(entries) // 2 * world_size, end - progress.n))
                progress.update(end - progress.n)
                of_all_ranks += gather_objects(np.concatenate(of_this_rank))
        self._table.add(of_all_ranks)

    def _split_by_cache(self, pairs: list[Example]) -> tuple[np.ndarray, list[Example]]:
        """Return the entries of the pairs that the table has whole, and the other pairs."""
        keys = [sequence.key() for pair in pairs for sequence in pair.sequences()]
        entries = entries_of(keys, self._table.look_up(keys))
        is_missing = np.isnan(entries["log_prob"]).reshape(-1, 2).any(axis=1)
        return entries[~is_missing.repeat(2)], [pairs[index] for index in np.flatnonzero(is_missing)]


def _score(pairs: list[Example], loader: RankBatches, candidate: Candidate) -> Iterator[np.ndarray]:
    """Yield the table's entries for some pairs, in microbatches of one row, which fit wherever training does."""
    eval_mode = [(module, "training", False) for module in candidate.scorer.backbone.inner.modules()]
    with patched_attributes(*eval_mode):
        options = candidate.scorer.layout_options()
    for microbatch in loader.microbatches(pairs, options):
        with torch.no_grad(), patched_attributes(*eval_mode):
            scores = candidate.score(microbatch)
            log_probs = scores.sequence_logprobs.float().cpu().numpy()
            torch.clear_autocast_cache()  # It holds copies of the weights that lead no gradient back.
        if not np.isfinite(log_probs).all():
            raise PadlessError("The reference gives a pair no finite log-probability. Use a wider `precision`.")
        yield entries_of(_sequence_keys(scores), log_probs)


def _sequence_keys(scores: Scores) -> list[int]:
    """Return the checksum of each sequence of a microbatch, from the host's copy. Filler has none."""
    host_copy = scores.host_copy
    if not scores.metadata.lengths or host_copy.is_target is None:
        return []
    masks = np.split(host_copy.is_target, host_copy.bounds[1:-1])
    return [Example(tokens, mask).key() for tokens, mask in zip(host_copy.sequences(), masks, strict=True)]
