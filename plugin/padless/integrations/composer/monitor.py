"""Logging what the model is really fed."""

import re
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
import yaml
from composer.callbacks import CheckpointSaver
from composer.core import Callback, Event, State
from composer.loggers import Logger
from composer.utils import dist

from padless.batching.counters import count_with_padding
from padless.batching.metadata import METADATA, BatchMetadata
from padless.batching.rank_batches import RankBatches
from padless.batching.state import HISTORY, fingerprint_at
from padless.cli.run_config import LOADERS
from padless.config.keys import plain
from padless.config.values import YamlMapping, YamlValue
from padless.data.examples.encoded import TOKEN_ENTRIES
from padless.integrations.composer.data_spec import Loader
from padless.integrations.composer.internals import unwrapped_model
from padless.integrations.composer.kept_losses import KeptLosses
from padless.integrations.composer.object_stores import Destination
from padless.integrations.composer.outputs import OutputGuard
from padless.model.sequence_losses import group_losses, sequence_losses
from padless.order.order import ORDER_VERSION
from padless.reports import loss_files
from padless.util.errors import PadlessError

__all__ = ["Monitor"]

_LOST, _OF_SKIPPED_STEPS = ("truncated", "dropped", "skipped_rows"), ("skipped_sequences", "skipped_tokens")


class Monitor(Callback):
    """The callback `padless_monitor`, which logs the real, trained and computed tokens of each step.

    It also saves an order file, from which `padless show` and `padless find` answer for this very run.

    Args:
        save_folder: Where its files go. By default, beside the run's local checkpoints.
        keep_losses: Whether to save the loss of every sequence too, for `padless losses`.
        overwrite: Whether another run's kept losses may be removed. By default, the trainer's `save_overwrite`.
    """

    def __init__(
        self, save_folder: str | Path | None = None, keep_losses: bool = False, overwrite: bool | None = None
    ) -> None:
        self._save_folder, self._keeps_losses = save_folder, keep_losses
        self._kept: KeptLosses | None = None
        self._guard = OutputGuard("kept losses", "padless_monitor", overwrite)

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        self._guard.run_event(event, state)
        super().run_event(event, state, logger)

    def fit_start(self, state: State, logger: Logger) -> None:
        if not isinstance(state.train_dataloader, Loader):
            raise PadlessError(f"`padless_monitor` needs a `train_loader` named {' or '.join(LOADERS)}.")
        self._batches: RankBatches = state.train_dataloader.dataset
        self._source_names = self._batches.schedule.dataset.names
        if stores := self._batches.schedule.dataset.known_stores():
            entries = (*TOKEN_ENTRIES, "rows", "examples", "truncated_rows", "dropped_rows", "skipped_rows")
            logger.log_metrics({f"padless/ledger/{key}": sum(store.counts[key] for store in stores) for key in entries})
        savers = [callback for callback in state.callbacks if isinstance(callback, CheckpointSaver)]
        folder = self._save_folder or next((saver.folder for saver in savers if not saver.remote_uploader), None)
        self._destination = Destination(folder, state.run_name) if folder else None
        self._has_saved_order = False
        if self._keeps_losses:
            if self._destination is None:
                raise PadlessError("`keep_losses` needs a `save_folder`: the run's, or the monitor's own.")
            self._guard.check(state, f"{str(folder).rstrip('/')}/{loss_files.FOLDER}", ["from-step-*.parquet"])
            self._kept = KeptLosses(self._batches, self._destination, state.timestamp.batch.value)

    def _save_order(self, state: State, destination: Destination) -> None:
        """A run keeps to one file through all its changes. Another run in the same folder overwrites nothing."""
        position = state.train_dataloader.sampler.position(None)
        fingerprint = fingerprint_at(self._batches.schedule, position)
        fingerprint[HISTORY]["skipped"] = self._batches.schedule.skipped_steps  # An override may have named them.
        order = {"order_version": ORDER_VERSION, **position._asdict(), "started": time.time()}
        variables = {"padless": {**order, "folder": destination.folder, "fingerprint": fingerprint}}
        config = _escaped(plain({**self._run_config(state), "variables": variables}))
        destination.save(f"padless-order-{fingerprint[HISTORY]['origin']}.yaml", yaml.safe_dump(config).encode())

    def state_dict(self) -> YamlMapping:
        """Composer asks for this as it saves a checkpoint, before which the losses so far must be safe."""
        self._save_losses()
        return {}

    def fit_end(self, state: State, logger: Logger) -> None:
        self._save_losses()

    def close(self, state: State, logger: Logger) -> None:
        self._save_losses()

    def _save_losses(self) -> None:
        if self._kept:
            self._kept.save()

    def _run_config(self, state: State) -> YamlMapping:
        """Return as much of a training YAML as the command line needs."""
        config, length = self._batches.config, state.train_dataloader.sampler.run_length
        return {
            "tokenizer": {"name": self._batches.tokenizer.name_or_path},
            "global_train_batch_size": self._batches.schedule.batch_size * config.dataset.replication,
            "max_duration": str(length.max_duration or state.max_duration),
            "train_subset_num_batches": length.subset or -1,
            "train_loader": {
                "name": next(name for name, kind in LOADERS.items() if type(config.dataset) is kind),
                **config.keys.model_dump(exclude_unset=True, exclude={"dataset"}),
                "dataset": config.dataset.given_values(),
            },
        }

    def batch_start(self, state: State, logger: Logger) -> None:
        self._metadata: BatchMetadata = state.batch[METADATA]
        if self._destination and not self._has_saved_order:  # Only now has the loader met the run's duration.
            self._save_order(state, self._destination)
            self._has_saved_order = True

    def before_train_batch(self, state: State, logger: Logger) -> None:
        # Here, since `auto` microbatching runs a batch again after running out of memory.
        self._computed = 0
        self._losses: list[tuple[BatchMetadata, torch.Tensor]] = []

    def before_forward(self, state: State, logger: Logger) -> None:
        self._spared_before = _spared_padded_tokens(state)

    def after_forward(self, state: State, logger: Logger) -> None:
        batch, outputs, metadata = state.batch, state.outputs, state.batch[METADATA]
        if not metadata.lengths:
            return
        computed = count_with_padding(batch) - (_spared_padded_tokens(state) - self._spared_before)
        self._computed += outputs.get("computed_tokens", computed) if isinstance(outputs, Mapping) else computed
        if not (self._kept or len(self._source_names) > 1):
            return
        if metadata.keeps_groups_whole:
            losses = group_losses(outputs, metadata)
        else:
            losses = sequence_losses(outputs, batch, shifts_labels=self._batches.config.collator.is_causal)
        if losses is not None:
            self._losses.append((metadata, losses.detach()[: len(metadata.lengths)]))
        elif self._kept:
            raise PadlessError("`keep_losses` needs a model whose output has `sequence_losses`, or padded `logits`.")

    def batch_end(self, state: State, logger: Logger) -> None:
        config, names = self._batches.config, self._source_names
        if self._kept:
            self._kept.add(state.timestamp.batch.value, self._metadata, self._losses)
        by_rank = _from_every_rank(state, self._own_counts(), config.dataset.replication)
        total = {key: values.sum() for key, values in by_rank.items()}
        real, trained = (int(sum(total[f"{name}/{key}"] for name in names)) for key in ("tokens", "trained"))
        padded = int(total["sequences"]) * config.padded_row_tokens
        avoided = padded - max(real, int(total["computed"]))
        metrics: dict[str, float] = {
            "tokens/real": real,
            "tokens/trained": trained,
            "tokens/computed": int(total["computed"]),
            "tokens/padding_avoided": avoided,
            "padding_avoided": avoided / max(padded, 1),
            "rank_balance": float(by_rank["work"].mean() / by_rank["work"].max()) if real else 1.0,
        }
        if self._metadata.counts is not None:
            lost = _OF_SKIPPED_STEPS if self._metadata.is_skipped else _LOST
            metrics.update({f"lost/{key}": int(total[key]) for key in lost})
        if len(names) > 1:
            for name in names:
                metrics.update({f"sources/{name}/{key}": int(total[f"{name}/{key}"]) for key in ("tokens", "trained")})
                if total[f"{name}/loss"]:
                    metrics[f"sources/{name}/loss"] = float(total[f"{name}/loss"] / total[f"{name}/trained"])
        logger.log_metrics({f"padless/{key}": value for key, value in metrics.items()})

    def _own_counts(self) -> dict[str, float]:
        metadata, names = self._metadata, self._source_names
        # Sharing lightens a rank in proportion to the tokens that it saves.
        cost = self._batches.assignment.cost
        work = cost(np.array(metadata.lengths)).sum() * self._computed / max(sum(metadata.lengths), 1)
        counts = {"work": work, "sequences": len(metadata.lengths), "computed": self._computed}
        counts.update({key: metadata.counts[key] if metadata.counts else 0 for key in (*_LOST, *_OF_SKIPPED_STEPS)})
        counts.update({f"{name}/{key}": 0 for name in names for key in ("tokens", "trained", "loss")})
        for source, length, targets in zip(metadata.sources, metadata.distinct_tokens, metadata.targets, strict=True):
            counts[f"{names[source]}/tokens"] += length
            counts[f"{names[source]}/trained"] += targets
        if len(names) > 1 and not metadata.keeps_groups_whole:
            for microbatch, losses in self._losses:
                for source, loss in zip(microbatch.sources, losses.tolist(), strict=True):
                    counts[f"{names[source]}/loss"] += loss
        return counts


def _spared_padded_tokens(state: State) -> int:
    """Return the model's running count. A stock model computes every position."""
    return getattr(unwrapped_model(state), "spared_padded_tokens", 0)


def _from_every_rank(state: State, counts: dict[str, float], replication: int) -> dict[str, np.ndarray]:
    rows = [torch.tensor(list(counts.values()), dtype=torch.float64)]
    if dist.get_world_size() > 1:
        rows = list(dist.all_gather(state.device.tensor_to_device(rows[0])))
    return dict(zip(counts, torch.stack(rows[::replication]).cpu().numpy().T, strict=True))


def _escaped(value: YamlValue) -> YamlValue:
    """Escape a value so that OmegaConf reads it back as it stands."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
