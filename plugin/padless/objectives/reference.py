"""The reference's log-probabilities, computed once for each sequence, before training needs them."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from padless.batching.distributed import gather_integers, gather_objects, rank_and_world_size
from padless.batching.layout import HostCopy
from padless.batching.loader import RankBatches
from padless.batching.metadata import METADATA
from padless.data.examples.encoded import Example
from padless.model.backbone import Backbone
from padless.model.device import autocast_dtype, is_sharded
from padless.model.patching import patched_attributes
from padless.objectives import weights
from padless.objectives.table import REFERENCE_VERSION, Table, entries_of
from padless.objectives.weights import Candidate, Live
from padless.util.disk import digest
from padless.util.errors import PadlessError, warn_once

Opener = Callable[[], contextlib.AbstractContextManager[Candidate]]


def sequence_keys(batch: Mapping[str, Any]) -> list[int]:
    if not batch[METADATA].lengths:
        return []
    row = batch[METADATA].host_copy or HostCopy(batch)
    masks = np.split(row.is_target, row.bounds[1:-1])
    return [Example(tokens, mask).key() for tokens, mask in zip(row.sequences(), masks, strict=True)]


class Reference:
    """Which weights it has is settled once in a run, and goes into the loader's state as `origin`."""

    def __init__(self, backbone: Backbone, name: str | None) -> None:
        self._name, self._backbone = name, backbone
        self._first_adapter = weights.adapter_weights(backbone.inner)
        self._table, self._known = Table(), weakref.WeakSet[RankBatches]()
        self.origin: dict[str, Any] | None = None
        self.is_computing = False

    def look_up(self, keys: Sequence[int]) -> np.ndarray:
        found = self._table.look_up(keys)
        if np.isnan(found).any():
            raise PadlessError(
                "The reference has not seen these pairs. In a loop of your own, call `model.compute_reference` "
                "before training, with the `Steps` of training and of evaluation."
            )
        return found

    def compute(
        self, loaders: Sequence[RankBatches], live: Live, *, is_at_start: bool, checkpoint: str | None = None
    ) -> None:
        """All ranks call this together. At the start, the model has the starting weights, perhaps from `checkpoint`."""
        saved = next((each.objective_state for each in loaders if each.objective_state), None)
        if saved and saved != self.origin:
            self.origin, self._table, self._known = saved, Table(), weakref.WeakSet()
        with contextlib.ExitStack() as stack:
            candidate = None
            if self.origin is None or (self._name and not self._known):
                candidate = stack.enter_context(self._settle(live, is_at_start, checkpoint))

            def open_once() -> Candidate:
                nonlocal candidate
                candidate = candidate or stack.enter_context(self._find(live))
                return candidate

            for batches in (each for each in loaders if each not in self._known):
                self._fill(batches, live, open_once)
                self._known.add(batches)
        for batches in loaders:
            batches.objective_state = batches.prepared_state = self.origin

    @contextlib.contextmanager
    def _settle(self, live: Live, is_at_start: bool, checkpoint: str | None) -> Iterator[Candidate]:
        is_live = is_at_start and not self._name
        if not (is_at_start or self._name):
            warn_once(f"The reference is {self._backbone.inner.name_or_path}, not the weights of the checkpoint.")
        with weights.as_it_is(live) if is_live else self._openers(live)[0]() as candidate:
            if self.origin and self.origin["weights"] != candidate.weights:
                raise PadlessError(
                    f"This run began with another reference than {self._name}. Restore "
                    "`reference_model_name_or_path`, or start a new run with `load_weights_only: true`."
                )
            self.origin = self.origin or {
                "weights": candidate.weights,
                "config": weights.config_digest(candidate.runner.backbone.config),
                "checkpoint": checkpoint if is_live else None,
            }
            yield candidate

    def _openers(self, live: Live) -> list[Opener]:
        """Where the weights may be, once the model no longer has them."""
        inner = self._backbone.inner
        if self._name:
            return [partial(weights.loaded, live, self._name)]
        if hasattr(inner, "peft_config"):
            swaps = [] if is_sharded(live.root) else [partial(weights.with_adapter, live, self._first_adapter)]
            return [*swaps, partial(weights.without_adapter, live)]
        checkpoint = self.origin["checkpoint"] if self.origin else None
        return [partial(weights.loaded, live, inner.name_or_path, config=inner.config, checkpoint=checkpoint)]

    @contextlib.contextmanager
    def _find(self, live: Live) -> Iterator[Candidate]:
        assert self.origin is not None
        openers: list[Opener] = [partial(weights.as_it_is, live), *self._openers(live)]
        for opener in openers:
            with opener() as candidate:
                if candidate.weights == self.origin["weights"]:
                    yield candidate
                    return
        raise PadlessError(
            "The cache lacks the reference's log-probabilities for some pairs, and the weights that this run began "
            "with cannot be found. Restore the cache's `references` folder, or name those weights in "
            "`reference_model_name_or_path`."
        )

    def _folder(self, batches: RankBatches, live: Live) -> Path:
        assert self.origin is not None
        sharded = [getattr(each, "mixed_precision", None) for each in live.root.modules()]
        precision = autocast_dtype(live.device), next((each.param_dtype for each in sharded if each), None)
        dtype = next(live.root.parameters()).dtype
        key = [REFERENCE_VERSION, self.origin["weights"], self.origin["config"], precision, dtype]
        return batches.config.dataset.cache / "references" / digest(key)

    def _fill(self, batches: RankBatches, live: Live, candidate: Callable[[], Candidate]) -> None:
        """Ranks take turns through the pairs, and tell each other what they find, since caches may be apart."""
        rank, world_size = rank_and_world_size()
        replication = batches.config.dataset.replication if world_size > 1 else 1
        folder, found = self._folder(batches, live), []
        self._table.read(folder)
        total = batches.example_count()
        with tqdm(desc="Reference", total=total, unit=" pairs", delay=1, disable=rank > 0) as progress:
            for items in batches.examples():
                own = items[rank // replication :: world_size // replication]
                keys = [path.key() for pair in own for path in pair.sequences()]
                known = entries_of(keys, self._table.look_up(keys))
                is_missing = np.isnan(known["log_prob"]).reshape(-1, 2).any(1)
                parts, end = [known[~is_missing.repeat(2)]], progress.n + len(items)
                if gather_integers([int(is_missing.any())]).any():
                    missing = [pair for pair, lacks in zip(own, is_missing, strict=True) if lacks]
                    for entries in self._score(missing, batches, candidate()):
                        self._table.write(folder, entries)
                        parts.append(entries)
                        progress.update(min(len(entries) // 2 * world_size, end - progress.n))
                progress.update(end - progress.n)
                found += gather_objects(np.concatenate(parts))
        self._table.add(found)

    def _score(self, pairs: list[Example], batches: RankBatches, candidate: Candidate) -> Iterator[np.ndarray]:
        """In microbatches of one row, which fit wherever training does."""
        modes = [(each, "training", False) for each in candidate.runner.backbone.inner.modules()]
        for microbatch in batches.microbatches(pairs, candidate.runner.layout_options(False)):
            with torch.no_grad(), patched_attributes((self, "is_computing", True), *modes):
                keys = sequence_keys(microbatch)
                log_probs = -candidate.forward(microbatch).sequence_losses[: len(keys)].float().cpu().numpy()
                torch.clear_autocast_cache()  # It holds copies of the weights that lead no gradient back.
            if not np.isfinite(log_probs).all():
                raise PadlessError("The reference gives a pair no finite log-probability. Use a wider `precision`.")
            yield entries_of(keys, log_probs)
