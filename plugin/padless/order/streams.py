"""Streaming's own mixing and shuffling, asked for the whole order as if there were one rank.

Streaming orders *samples*. A sample here is a row, or with `packing` a pack.
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TypedDict

import numpy as np
from streaming import Stream, StreamingDataset
from streaming.base.batching import generate_work
from streaming.base.util import number_abbrev_to_int
from streaming.base.world import World

from padless.config.loader import LoaderConfig
from padless.order.order import DEFAULT_ORDER, Order, Picks
from padless.order.shard_packs import ShardPacks
from padless.util.checked import CheckedArray, make_once
from padless.util.disk import digest
from padless.util.errors import PadlessError
from padless.util.ranges import bounds_of, find_in_runs

_ORDER_KEYS = ("sampling_method", "sampling_granularity", "partition_algo", "num_canonical_nodes", "shuffle_algo")
_WEIGHT_KEYS = {"proportion", "repeat", "choose"}
_FILE_VERSION = 1
_WORTH_A_FILE = 1 << 18  # Samples in an epoch.
_MOST_SAMPLES = 10**10  # Streaming makes an epoch's order in memory, at some tens of bytes a sample.


class _Settings(TypedDict):
    """All that Streaming's ordering is told. Its digest names the files of an order."""

    keys: dict[str, object]  # Attributes of a `StreamingDataset`.
    weights: list[dict[str, float]]
    epoch_size: int | None
    method: str


class _DatasetStandIn:
    """What Streaming's ordering reads of a `StreamingDataset`."""

    resample_streams = StreamingDataset.resample_streams
    initial_physical_nodes = 1

    def __init__(self, settings: _Settings, samples_per_shard: Sequence[np.ndarray]) -> None:
        vars(self).update(settings["keys"])
        shards = [samples[samples > 0] for samples in samples_per_shard]
        self.samples_per_shard = np.concatenate(shards).astype(np.int64)
        self.sample_offset_per_shard = bounds_of(self.samples_per_shard)[:-1]
        self.shards_per_stream = np.array([len(stream) for stream in shards])
        self.shard_offset_per_stream = bounds_of(self.shards_per_stream)[:-1]
        self.streams = [SimpleNamespace(**weights) for weights in settings["weights"]]
        self.num_streams = len(self.streams)
        samples_per_stream = np.array([stream.sum() for stream in shards])
        self.epoch_size = Stream.apply_weights(
            self.streams, samples_per_stream, settings["epoch_size"], settings["keys"]["shuffle_seed"]
        )

    def order(self, method: str, epoch: int) -> np.ndarray:
        """Return the samples of an epoch, in their order."""
        if method != "random":
            return _work(method, self, epoch)
        # Streaming repeats a few samples to even out its canonical nodes. Ordering their positions shows which.
        shuffle_units, samples = self.resample_streams(epoch)
        by_position = SimpleNamespace(**vars(self), initial_physical_nodes=1)
        by_position.resample_streams = lambda epoch: (shuffle_units, np.arange(len(samples)))
        positions = _work(method, by_position, epoch)
        if by_position.num_canonical_nodes > 1:
            positions = _without_repeats(positions)
            positions = np.append(positions, np.setdiff1d(np.arange(len(samples)), positions, assume_unique=True))
        return samples[positions]


def _work(method: str, dataset: object, epoch: int) -> np.ndarray:
    samples = generate_work(method, dataset, World(1, 1, 1, 0), epoch, 0).ravel()
    return samples[samples >= 0]


def _without_repeats(samples: np.ndarray) -> np.ndarray:
    return samples[np.sort(np.unique(samples, return_index=True)[1])]


def kept_order(cache: Path, name: str, size: int, make: Callable[[], np.ndarray]) -> np.ndarray | CheckedArray:
    """Return an order of samples. A long one is made once, into a file that the ranks and workers of a node share."""
    if size < _WORTH_A_FILE:
        return make()
    path = cache / "orders" / f"{name}.bin"
    make_once(path, cache, lambda output: output.write(make().astype("<i8").data))
    return CheckedArray(path, "<i8", "Delete both to make the order again.")


class StreamOrder(Order):
    """Streaming's order of some streams.

    Args:
        config: The loader's keys.
        samples_per_shard: The sizes of each stream's shards.
        batch_size: The samples of a step, which only some batching methods look at.
        chosen: The samples of each stream in an epoch, in the place of the weights in `config`.
        seed: A seed in the place of that in `config`.

    Attributes:
        chosen: The samples of each stream in an epoch.
        file_name: A digest of all that decides the order.
    """

    name = DEFAULT_ORDER

    def __init__(
        self,
        config: LoaderConfig,
        samples_per_shard: Sequence[np.ndarray],
        batch_size: int,
        chosen: Sequence[int] | None = None,
        seed: int | None = None,
    ) -> None:
        dataset, self._is_evaluation = config.dataset, config.keys.evaluation
        self._nodes = 1 if self._is_evaluation else dataset.num_canonical_nodes
        if chosen:  # One stream of a mixture may have fewer samples than there are nodes.
            self._nodes = min(self._nodes, sum(chosen))
        self._cache = dataset.cache
        # The other methods leave out the rows that do not fill a batch.
        self._method = "random" if self._is_evaluation else dataset.batching_method
        self._samples = functools.lru_cache(2)(self._load)  # Downloads run ahead, into the next pass.
        try:
            self._settings = self._settings_of(config, batch_size, chosen, seed)
            _check_size(self._settings, samples_per_shard)
            self._dataset = _DatasetStandIn(self._settings, samples_per_shard)
            self._probe = self._probe_digest()
            shard_sizes = [stream.tolist() for stream in samples_per_shard]
            self.chosen = [int(stream.choose) for stream in self._dataset.streams]
            self.file_name = digest([_FILE_VERSION, self._settings, self._probe, shard_sizes])
            if self._nodes > self._dataset.epoch_size > 0:
                raise ValueError(f"`num_canonical_nodes` is over the {self._dataset.epoch_size} samples of an epoch")
            takes_all = self._method == "random" and not self._is_evaluation
            self._size = self._dataset.epoch_size if takes_all else len(self._samples(0))
        except PadlessError:
            raise
        except (ValueError, IndexError) as error:
            raise PadlessError(f"Streaming cannot order these streams: {error}") from error
        if not self._size:
            raise PadlessError(
                "The streams' weights leave no rows in an epoch. Raise `repeat`, `choose` or `epoch_size`."
            )

    def size(self, epoch: int) -> int:
        return self._size

    def at(self, epoch: int, places: np.ndarray) -> Picks:
        return Picks(self._samples(epoch)[places], places)

    def neighbourhoods(self, epoch: int, places: np.ndarray) -> np.ndarray:
        return places % self._nodes  # Streaming's canonical nodes take turns.

    def whole_passes(self) -> list[int] | None:
        repeats = [stream.repeat for stream in self._dataset.streams]
        if self._method != "random" or any(repeat % 1 for repeat in repeats):
            return None
        return [min(int(repeat), 1) if self._is_evaluation else int(repeat) for repeat in repeats]

    def fingerprint(self) -> dict[str, object]:
        keys, streams = self._settings["keys"], self._dataset.streams
        is_seeded = keys["shuffle"] or self._method != "random" or any(stream.repeat % 1 for stream in streams)
        return {
            **{key: keys[key] for key in (*_ORDER_KEYS, "shuffle_block_size")},
            "seed": keys["shuffle_seed"] if is_seeded else None,
            "batching_method": self._method,
            "mix": self.chosen,
            "shuffle of the installed numpy and Streaming": self._probe,
        }

    def _settings_of(
        self, config: LoaderConfig, batch_size: int, chosen: Sequence[int] | None, seed: int | None
    ) -> _Settings:
        dataset, nodes = config.dataset, self._nodes
        keys = {
            **{key: getattr(dataset, key) for key in _ORDER_KEYS},
            "num_canonical_nodes": nodes,
            "batch_size": 1 if self._method == "random" else batch_size,
            "shuffle": dataset.shuffle,
            "shuffle_seed": config.seed if seed is None else seed,
            "shuffle_block_size": dataset.shuffle_block_size or max(4_000_000 // nodes, 1 << 18),
            "epoch_seed_change": dataset.shuffle and dataset.sampling_method == "balanced",
        }
        if chosen:
            weights: list[dict[str, float]] = [{"choose": count} for count in chosen]
            return {"keys": keys, "weights": weights, "epoch_size": None, "method": self._method}
        streams = dataset.stream_keys().values()
        weights = [stream.model_dump(include=_WEIGHT_KEYS, exclude_none=True) for stream in streams]
        epoch_size = number_abbrev_to_int(dataset.epoch_size) if dataset.epoch_size else None
        return {"keys": keys, "weights": weights, "epoch_size": epoch_size, "method": self._method}

    def _probe_digest(self) -> str:
        """Streaming shuffles with numpy's generators. If an upgrade changes those, this small order shows it."""
        small = {"batch_size": 1, "num_canonical_nodes": 1, "shuffle_block_size": 64, "shuffle_seed": 0}
        keys = {**self._settings["keys"], **small}
        settings: _Settings = {"keys": keys, "weights": [{"repeat": 1.5}], "epoch_size": None, "method": "random"}
        return digest(_DatasetStandIn(settings, [np.array([9, 17, 12])]).order("random", 0).tolist())

    def _load(self, epoch: int) -> np.ndarray | CheckedArray:
        def make() -> np.ndarray:
            samples = self._dataset.order(self._method, epoch)
            return (_without_repeats(samples) if self._is_evaluation else samples).astype("<i8")

        name = f"{self.file_name}/{'evaluation' if self._is_evaluation else epoch}"
        return kept_order(self._cache, name, self._dataset.epoch_size, make)


def _check_size(settings: _Settings, samples_per_shard: Sequence[np.ndarray]) -> None:
    sizes = [
        weights.get("choose", weights.get("repeat", 1) * int(samples.sum()))
        for weights, samples in zip(settings["weights"], samples_per_shard, strict=True)
    ]
    size = settings["epoch_size"] or sum(sizes)
    if size > _MOST_SAMPLES:
        raise PadlessError(
            f"An epoch of these streams has {size:.3g} samples, and Streaming can order {_MOST_SAMPLES:.0e} at most. "
            "Lower `repeat`, `choose` or `epoch_size`, and train for several epochs."
        )


class PackedStreamOrder(StreamOrder):
    """Streaming's order of each stream's packs."""

    keys_followed = ("packing",)

    def __init__(self, config: LoaderConfig, packs: Sequence[ShardPacks], batch_size: int) -> None:
        super().__init__(config, [stream.per_shard for stream in packs], batch_size)
        self._packs = packs
        self._pack_bounds = bounds_of([int(stream.per_shard.sum()) for stream in packs])
        self._example_bounds = bounds_of([stream.example_count for stream in packs])

    def at(self, epoch: int, places: np.ndarray) -> Picks:
        streams, packs = find_in_runs(self._pack_bounds, super().at(epoch, places).indices)
        parts = [np.empty((2, 0), np.int64)]
        for stream in np.unique(streams).tolist():
            examples, pack_of_example = self._packs[stream].examples_in(packs[streams == stream])
            parts.append(
                np.stack([self._example_bounds[stream] + examples, places[streams == stream][pack_of_example]])
            )
        table = np.concatenate(parts, axis=1)
        return Picks(*table[:, np.argsort(table[1], kind="stable")])

    def indices_per_place(self) -> float:
        return float(self._example_bounds[-1] / self._pack_bounds[-1])
