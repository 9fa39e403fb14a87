"""The reference's log-probabilities, computed once for each sequence, before training needs them."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypedDict, cast

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from typing_extensions import NotRequired

from padless.batching.rank_batches import RankBatches, resumed_loaders
from padless.model.backbone import Backbone
from padless.model.device import autocast_dtype, is_sharded, to_device
from padless.model.objective import LiveModel
from padless.model.scores import Scores
from padless.objectives import weights
from padless.objectives.probe import are_close, probe_of
from padless.objectives.reference_pass import ReferencePass, sequence_keys
from padless.objectives.table import Table, folder_for_probe
from padless.objectives.weights import Candidate
from padless.util.disk import digest
from padless.util.errors import PadlessError, warn_once
from padless.util.json_value import JsonValue
from padless.util.secrets import config_without_secrets, name_without_secrets

_NAMING_VERSION = 1  # Entries of any version are found under the same name.
# How far rounding on another device may move a log-probability, as a part of its size.
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-4, 1e-2
_Opener = Callable[[], contextlib.AbstractContextManager[Candidate]]


class _Origin(TypedDict):
    """Says which model the reference is. Checkpoints hold it under these keys, as the objective's state."""

    weights: str  # A digest, as is the next.
    config: str
    checkpoint: str | None  # What the starting weights were loaded from.
    probes: NotRequired[dict[str, list[float]]]  # What it computes, by precision. Earlier releases did not save it.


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
        self._was_saved = False  # Whether the origin comes from a checkpoint.

    def log_probs_of(self, scores: Scores) -> Tensor:
        """Return the reference's log-probability of each sequence of a microbatch."""
        log_probs = self._table.look_up(sequence_keys(scores))
        if np.isnan(log_probs).any():
            raise PadlessError(
                "The reference has not seen these pairs. In a loop of your own, call `model.compute_reference` "
                "before training, with the `Steps` of training and of evaluation."
            )
        return to_device(log_probs, scores.device)

    def compute(self, live: LiveModel, loaders: Sequence[RankBatches]) -> None:
        """Put every sequence of these loaders in the table. All ranks call this together."""
        saved = config_without_secrets(self._saved_origin(loaders))  # An earlier padless kept signatures.
        if saved and saved != self._origin:
            self._origin, self._was_saved = cast(_Origin, copy.deepcopy(saved)), True
            self._table, self._covered_loaders = Table(), weakref.WeakSet()
        with contextlib.ExitStack() as stack:
            settled = None
            if self._origin is None and not self._name and not live.is_at_start:
                self._check_start_is_known(loaders)
            if self._origin is None or (self._name and not self._covered_loaders):
                settled = stack.enter_context(self._settle_origin(live))

            @functools.cache
            def open_model() -> Candidate:
                return settled or stack.enter_context(self._find_model(live))

            uncovered = [loader for loader in loaders if loader not in self._covered_loaders]
            probe = self._probe(live, open_model) if uncovered else None
            for loader in uncovered:
                parent = self._cache_folder(loader, live)
                folder = folder_for_probe(parent, probe) if probe else None
                one_pass = ReferencePass(loader, folder, parent, open_model, _tolerance(live))
                self._table.add(one_pass.run(checks_cache=settled is not None))
                self._covered_loaders.add(loader)
        for loader in loaders:
            loader.objective_state = loader.prepared_state = copy.deepcopy(dict(self._settled_origin))

    def __getstate__(self) -> dict[str, object]:
        """A copy keeps the table. Loaders are not copied, so it looks their pairs up in the cache again if asked."""
        return {**vars(self), "_covered_loaders": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _covered_loaders=weakref.WeakSet())

    def _saved_origin(self, loaders: Sequence[RankBatches]) -> dict[str, JsonValue] | None:
        """Return the origin in the loaders' state. One that was loaded counts before one that a call left there."""
        training = [loader for loader in loaders if not loader.config.keys.evaluation]
        candidates = [*training, *loaders]
        if not training and self._origin is None:  # The loader of training may have been given a state already.
            candidates += resumed_loaders()
        for loader in candidates:
            if loader.objective_state and loader.objective_state != loader.prepared_state:
                return loader.objective_state
        if self._origin is None:  # A model may be wrapped anew in the midst of its run.
            return next((loader.objective_state for loader in training if loader.objective_state), None)
        return None

    def _check_start_is_known(self, loaders: Sequence[RankBatches]) -> None:
        """Refuse to train on from a checkpoint that does not say which weights its run began with."""
        pretrained = self._backbone.inner.name_or_path
        if not all(loader.config.keys.evaluation for loader in loaders):
            raise PadlessError(
                "This run goes on from a checkpoint that names no reference. Name one in "
                f"`reference_model_name_or_path`, such as {pretrained}. To start from the checkpoint's weights, with "
                "those as the reference, set `load_weights_only: true`."
            )
        warn_once(f"The reference is {pretrained}, not the weights of the checkpoint.")

    @property
    def _settled_origin(self) -> _Origin:
        assert self._origin is not None
        return self._origin

    @contextlib.contextmanager
    def _settle_origin(self, live: LiveModel) -> Iterator[Candidate]:
        """Open the model that is to be the reference, and note its digests or check them against those saved."""
        is_live_model = live.is_at_start and not self._name
        opening = weights.as_it_is(live) if is_live_model else self._openers(live)[0]()
        with opening as candidate:
            if self._origin is None:
                self._origin = {
                    "weights": candidate.weights_digest,
                    "config": weights.config_digest(candidate.scorer.backbone.config),
                    "checkpoint": name_without_secrets(live.checkpoint) if is_live_model and live.checkpoint else None,
                }
            elif not self._is_reference(candidate, live):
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
                if self._is_reference(candidate, live):
                    yield candidate
                    return
        raise PadlessError(
            "The cache lacks the reference's log-probabilities for some pairs, and the weights that this run began "
            "with cannot be found, or now compute otherwise. Restore the cache's `references` folder or the model's "
            "settings, or name those weights in `reference_model_name_or_path`."
        )

    def _is_reference(self, candidate: Candidate, live: LiveModel) -> bool:
        origin = self._settled_origin
        if candidate.weights_digest != origin["weights"]:
            return False
        probe = origin.get("probes", {}).get(_precision_name(live))
        return probe is None or are_close(probe_of(candidate), probe, _tolerance(live))

    def _probe(self, live: LiveModel, open_model: Callable[[], Candidate]) -> list[float] | None:
        """Return what the reference computes in the present precision, or None if that can no longer be learnt."""
        origin, precision = self._settled_origin, _precision_name(live)
        if precision not in origin.get("probes", {}):
            try:
                probe = probe_of(open_model())
            except PadlessError:
                if "probes" in origin or not self._was_saved:
                    raise
                return None  # A checkpoint of an earlier release resumes on its cache alone, as it did then.
            origin.setdefault("probes", {})[precision] = probe
        return origin["probes"][precision]

    def _cache_folder(self, loader: RankBatches, live: LiveModel) -> Path:
        origin, (autocast, fsdp_dtype, dtype) = self._settled_origin, _dtypes(live)
        key = [_NAMING_VERSION, origin["weights"], origin["config"], (autocast, fsdp_dtype), dtype]
        return loader.config.dataset.cache / "references" / digest(key)


def _dtypes(live: LiveModel) -> tuple[torch.dtype | None, torch.dtype | None, torch.dtype]:
    """Return the types of autocast, of FSDP's computation, and of the weights."""
    fsdp_policies = (getattr(module, "mixed_precision", None) for module in live.root.modules())
    fsdp_dtype = next((policy.param_dtype for policy in fsdp_policies if policy), None)
    return autocast_dtype(live.device), fsdp_dtype, next(live.root.parameters()).dtype


def _fsdp2_dtypes(live: LiveModel) -> list[torch.dtype]:
    """Return the types in which FSDP2 computes, and passes on what a layer gives."""
    modules: list[object] = list(live.root.modules())
    policies = [module._get_fsdp_state()._mp_policy for module in modules if isinstance(module, FSDPModule)]
    dtypes = {dtype for policy in policies for dtype in (policy.param_dtype, policy.output_dtype)}
    return sorted((dtype for dtype in dtypes if dtype is not None), key=str)


def _precision_name(live: LiveModel) -> str:
    return " ".join(str(dtype).removeprefix("torch.") for dtype in (*_dtypes(live), *_fsdp2_dtypes(live)))


def _tolerance(live: LiveModel) -> float:
    dtypes = (*_dtypes(live), *_fsdp2_dtypes(live))
    is_exact = live.device.type == "cpu" and all(dtype is None or dtype.itemsize >= 4 for dtype in dtypes)
    return _TOLERANCE if is_exact else _HALF_PRECISION_TOLERANCE  # An accelerator may compute fp32 as TF32.
