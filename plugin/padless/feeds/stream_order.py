"""Streaming's own mixing and shuffling, asked for the whole order as if there were one rank."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from streaming import Stream, StreamingDataset
from streaming.base.batching import generate_work
from streaming.base.util import number_abbrev_to_int
from streaming.base.world import World

from padless.config.dataset import StreamingKeys, StreamKeys
from padless.util.checked import CheckedArray, make_once
from padless.util.disk import digest
from padless.util.errors import PadlessError
from padless.util.ranges import bounds_of

_ORDER_KEYS = ("sampling_method", "sampling_granularity", "partition_algo", "num_canonical_nodes", "shuffle_algo")
_WEIGHTS = {"proportion", "repeat", "choose"}
_FILE_VERSION = 1
_WORTH_A_FILE = 1 << 18  # Samples in an epoch.


class _Shape:
    """What Streaming's ordering reads of a data set. A sample here is a row, or a pack."""

    resample_streams = StreamingDataset.resample_streams
    initial_physical_nodes = 1

    def __init__(self, settings: dict[str, Any], samples_per_shard: Sequence[np.ndarray]) -> None:
        vars(self).update(settings["keys"])
        shards = [samples[samples > 0] for samples in samples_per_shard]
        self.samples_per_shard = np.concatenate(shards).astype(np.int64)
        self.sample_offset_per_shard = bounds_of(self.samples_per_shard)[:-1]
        self.shards_per_stream = np.array([len(each) for each in shards])
        self.shard_offset_per_stream = bounds_of(self.shards_per_stream)[:-1]
        self.streams = [SimpleNamespace(**weights) for weights in settings["weights"]]
        self.num_streams = len(self.streams)
        samples = np.array([each.sum() for each in shards])
        self.epoch_size = Stream.apply_weights(
            self.streams, samples, settings["epoch_size"], settings["keys"]["shuffle_seed"]
        )

    def order(self, method: str, epoch: int) -> np.ndarray:
        if method != "random":
            ids = generate_work(method, self, World(1, 1, 1, 0), epoch, 0).ravel()
            return ids[ids >= 0]
        # Streaming repeats a few samples to even out its canonical nodes. Ordering stand-ins shows which.
        units, samples = self.resample_streams(epoch)
        stand_ins = SimpleNamespace(**vars(self), initial_physical_nodes=1)
        stand_ins.resample_streams = lambda epoch: (units, np.arange(len(samples)))
        ids = generate_work(method, stand_ins, World(1, 1, 1, 0), epoch, 0).ravel()
        ids = ids[ids >= 0]
        if stand_ins.num_canonical_nodes > 1:
            ids = _without_repeats(ids)
            ids = np.append(ids, np.setdiff1d(np.arange(len(samples)), ids, assume_unique=True))
        return samples[ids]


def _without_repeats(ids: np.ndarray) -> np.ndarray:
    return ids[np.sort(np.unique(ids, return_index=True)[1])]


class StreamOrder:
    """A long epoch's order is made once, into a file that the ranks and workers of a node share."""

    def __init__(
        self,
        dataset: StreamingKeys,
        streams: Sequence[StreamKeys],
        samples_per_shard: Sequence[np.ndarray],
        *,
        batch_size: int,
        shuffle: bool,
        seed: int,
        is_evaluation: bool,
        cache: Path,
    ) -> None:
        self.lanes = 1 if is_evaluation else dataset.num_canonical_nodes
        self._cache, self._is_evaluation = cache, is_evaluation
        # The other methods leave out the rows that do not fill a batch.
        self._method = "random" if self._is_evaluation else dataset.batching_method
        keys = {
            **{key: getattr(dataset, key) for key in _ORDER_KEYS},
            "num_canonical_nodes": self.lanes,
            "batch_size": batch_size if self._method != "random" else 1,
            "shuffle": shuffle,
            "shuffle_seed": seed,
            "shuffle_block_size": dataset.shuffle_block_size or max(4_000_000 // self.lanes, 1 << 18),
            "epoch_seed_change": shuffle and dataset.sampling_method == "balanced",
        }
        weights = [stream.model_dump(include=_WEIGHTS, exclude_none=True) for stream in streams]
        self._epoch: tuple[int, np.ndarray | CheckedArray] | None = None
        try:
            epoch_size = number_abbrev_to_int(dataset.epoch_size) if dataset.epoch_size else None
            self._settings: dict[str, Any] = {
                "keys": keys,
                "weights": weights,
                "epoch_size": epoch_size,
                "method": self._method,
            }
            self._shape = _Shape(self._settings, samples_per_shard)
            self._probe = self._probe_digest()
            self._name = digest([_FILE_VERSION, self._settings, self._probe, [s.tolist() for s in samples_per_shard]])
            if self.lanes > self._shape.epoch_size > 0:
                raise ValueError(f"`num_canonical_nodes` is over the {self._shape.epoch_size} samples of an epoch")
            is_plain = self._method == "random" and not self._is_evaluation
            self._size = self._shape.epoch_size if is_plain else len(self._load(0))
        except PadlessError:
            raise
        except (ValueError, IndexError) as error:
            raise PadlessError(f"Streaming cannot order these streams: {error}") from error
        if not self._size:
            raise PadlessError(
                "The streams' weights leave no rows in an epoch. Raise `repeat`, `choose` or `epoch_size`."
            )

    def _probe_digest(self) -> str:
        """Streaming shuffles with numpy's generators. If an upgrade changes those, this small order shows it."""
        keys = {
            **self._settings["keys"],
            "batch_size": 1,
            "num_canonical_nodes": 1,
            "shuffle_block_size": 64,
            "shuffle_seed": 0,
        }
        probe = _Shape({"keys": keys, "weights": [{"repeat": 1.5}], "epoch_size": None}, [np.array([9, 17, 12])])
        return digest(probe.order("random", 0).tolist())

    def __len__(self) -> int:
        return self._size

    def at(self, places: np.ndarray, epoch: int) -> np.ndarray:
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch = epoch, self._load(epoch)
        return self._epoch[1][places]

    @property
    def whole_passes(self) -> list[int] | None:
        repeats = [stream.repeat for stream in self._shape.streams]
        if self._method != "random" or any(each != int(each) for each in repeats):
            return None
        return [min(int(each), 1) if self._is_evaluation else int(each) for each in repeats]

    def _load(self, epoch: int) -> np.ndarray | CheckedArray:
        def make() -> np.ndarray:
            ids = self._shape.order(self._method, epoch)
            return (_without_repeats(ids) if self._is_evaluation else ids).astype("<i8")

        if self._shape.epoch_size < _WORTH_A_FILE:
            return make()
        path = self._cache / "orders" / self._name / f"{'evaluation' if self._is_evaluation else epoch}.bin"
        make_once(path, self._cache, lambda output: output.write(make().data))
        return CheckedArray(path, "<i8", "Delete both to make the order again.")

    def fingerprint(self) -> dict[str, Any]:
        settings = self._settings
        is_whole = all(stream.repeat == int(stream.repeat) for stream in self._shape.streams)
        is_seeded = settings["keys"]["shuffle"] or not is_whole or self._method != "random"
        return {
            **{key: settings["keys"][key] for key in (*_ORDER_KEYS, "shuffle_block_size")},
            "seed": settings["keys"]["shuffle_seed"] if is_seeded else None,
            "batching_method": self._method,
            "mix": [int(stream.choose) for stream in self._shape.streams],
            "shuffle of the installed numpy and Streaming": self._probe,
        }
