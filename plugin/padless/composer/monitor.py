"""Logging what the model is really fed."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from composer.callbacks import CheckpointSaver
from composer.core import Callback, State
from composer.loggers import Logger
from composer.utils import dist

from padless.batches.counters import count_with_padding
from padless.batches.tally import TALLY, Tally
from padless.cli.run_config import LOADERS
from padless.composer.data_spec import Loader
from padless.composer.object_stores import Destination
from padless.examples.encoded import TOKEN_ENTRIES
from padless.feeds.feed import Feed
from padless.model.sequence_losses import sequence_losses
from padless.plan.dealing import cost
from padless.plan.order import ORDER_VERSION
from padless.util.disk import digest
from padless.util.errors import PadlessError

__all__ = ["Monitor"]

_LOST = ("truncated", "dropped", "skipped_rows")
_SECRETS = ("token", "use_auth_token", "storage_options")


class Monitor(Callback):
    """`padless_monitor`. `save_folder` is where the order's description goes: by default, beside local checkpoints."""

    def __init__(self, save_folder: str | Path | None = None) -> None:
        self._save_folder = save_folder

    def fit_start(self, state: State, logger: Logger) -> None:
        if not isinstance(state.train_dataloader, Loader):
            raise PadlessError(f"`padless_monitor` needs a `train_loader` named {' or '.join(LOADERS)}.")
        self._feed: Feed = state.train_dataloader.dataset.feed
        if stores := self._feed.known_stores():
            entries = (*TOKEN_ENTRIES, "rows", "examples", "truncated_rows", "dropped_rows", "skipped_rows")
            logger.log_metrics({f"padless/ledger/{key}": sum(store.ledger[key] for store in stores) for key in entries})
        savers = [each for each in state.callbacks if isinstance(each, CheckpointSaver) and not each.remote_uploader]
        if folder := self._save_folder or next((saver.folder for saver in savers), None):
            order = {"order_version": ORDER_VERSION, "fingerprint": self._feed.fingerprint()}
            config = _plain({**self._run_config(state), "variables": {"padless": order}})
            # Named by its order, so that a run that goes on with other data overwrites nothing.
            Destination(folder, state.run_name).save(
                f"padless-order-{digest(order)[:8]}.yaml", yaml.safe_dump(config).encode()
            )

    def _run_config(self, state: State) -> dict[str, Any]:
        """As much of a training YAML as the command line needs."""
        config = self._feed.config
        return {
            "tokenizer": {"name": self._feed.tokenizer.original.name_or_path},
            "global_train_batch_size": self._feed.global_batch_size * config.dataset.replication,
            "max_duration": str(state.max_duration),
            "train_subset_num_batches": int(state.dataloader_len or -1),
            "train_loader": {
                "name": next(name for name, kind in LOADERS.items() if type(config.dataset) is kind),
                **config.keys.model_dump(exclude_unset=True, exclude={"dataset"}),
                "dataset": config.dataset.given_values(),
            },
        }

    def batch_start(self, state: State, logger: Logger) -> None:
        self._tally: Tally = state.batch[TALLY]

    def before_train_batch(self, state: State, logger: Logger) -> None:
        # Here, since `auto` microbatching runs a batch again after running out of memory.
        self._computed = 0
        self._losses: list[tuple[list[int], torch.Tensor]] = []

    def after_forward(self, state: State, logger: Logger) -> None:
        batch, outputs, tally = state.batch, state.outputs, state.batch[TALLY]
        if not tally.lengths:
            return
        fed = count_with_padding(batch)
        self._computed += outputs.get("computed_tokens", fed) if isinstance(outputs, Mapping) else fed
        if len(self._feed.source_names) > 1:
            losses = sequence_losses(outputs, batch, shifts_labels=self._feed.config.collator.is_causal)
            if losses is not None:
                self._losses.append((tally.sources, losses))

    def batch_end(self, state: State, logger: Logger) -> None:
        config, names = self._feed.config, self._feed.source_names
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
        if self._tally.ledger is not None:
            metrics.update({f"lost/{key}": int(total[key]) for key in _LOST})
        for name in names if len(names) > 1 else ():
            metrics.update({f"sources/{name}/{key}": int(total[f"{name}/{key}"]) for key in ("tokens", "trained")})
            if total[f"{name}/loss"]:
                metrics[f"sources/{name}/loss"] = float(total[f"{name}/loss"] / total[f"{name}/trained"])
        logger.log_metrics({f"padless/{key}": value for key, value in metrics.items()})

    def _own_counts(self) -> dict[str, float]:
        tally, names = self._tally, self._feed.source_names
        # Sharing lightens a rank in proportion to the tokens that it saves.
        work = cost(np.array(tally.lengths)).sum() * self._computed / max(sum(tally.lengths), 1)
        counts = {"work": work, "sequences": len(tally.lengths), "computed": self._computed}
        counts.update({key: tally.ledger[key] if tally.ledger else 0 for key in _LOST})
        counts.update({f"{name}/{key}": 0 for name in names for key in ("tokens", "trained", "loss")})
        for source, length, targets in zip(tally.sources, tally.own_tokens, tally.targets, strict=True):
            counts[f"{names[source]}/tokens"] += length
            counts[f"{names[source]}/trained"] += targets
        for sources, losses in self._losses:
            for source, loss in zip(sources, losses.tolist(), strict=True):
                counts[f"{names[source]}/loss"] += loss
        return counts


def _from_every_rank(state: State, counts: dict[str, float], replication: int) -> dict[str, np.ndarray]:
    rows = [torch.tensor(list(counts.values()), dtype=torch.float64)]
    if dist.get_world_size() > 1:
        rows = list(dist.all_gather(state.device.tensor_to_device(rows[0])))
    return dict(zip(counts, torch.stack(rows[::replication]).cpu().numpy().T, strict=True))


def _plain(value: Any) -> Any:
    """A copy that holds no secret, and that OmegaConf reads back as it stands."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if key not in _SECRETS}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    if callable(value):
        return f"{value.__module__}:{getattr(value, '__qualname__', type(value).__name__)}"
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))
