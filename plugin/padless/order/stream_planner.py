"""How streams are shuffled in a mixture. Every order here is Streaming's, so that few shards are needed at a time."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from padless.config.loader import LoaderConfig
from padless.order.cycle import pass_at
from padless.order.interleaving import Interleaving
from padless.order.mixtures import Mixture, Share, SourceRecord
from padless.order.order import ORDER_VERSION
from padless.order.permutation import derive_key
from padless.order.planner import Draws, JointEnd, MixturePlanner
from padless.order.shard_packs import ShardPacks
from padless.order.streams import StreamOrder, kept_order
from padless.util.checked import CheckedArray
from padless.util.disk import digest
from padless.util.ranges import bounds_of, expand, find_in_runs

_SAMPLES_IN_A_SCAN = 1 << 20


class StreamPlanner(MixturePlanner):
    """A joint mixture is Streaming's order of all streams. In any other, each pass is its order of one stream.

    Args:
        config: The loader's keys.
        records: Every stream that the run has had. Their shards' sizes are all that an order needs.
        packs: The packs of each stream whose data is open, by its number, or None for one that is not packed.
        present: Streaming's order of the YAML's streams and weights.
    """

    def __init__(
        self,
        config: LoaderConfig,
        records: Sequence[SourceRecord],
        packs: dict[int, ShardPacks | None],
        present: StreamOrder,
    ) -> None:
        super().__init__(records, shuffles=config.dataset.shuffle)
        self._config, self._packs, self._present = config, packs, present
        self._bounds = bounds_of([record.weighed_tokens for record in records])
        self._joint_order = functools.cache(self._make_joint_order)
        self._stream_order = functools.cache(self._make_stream_order)
        self._leftovers = functools.cache(self._order_leftovers)

    def can_be_joint(self, shares: Sequence[Share]) -> bool:
        return True

    def joint(self, shares: list[Share]) -> Mixture:
        return joint_mixture(self._records, shares, self._present.chosen)

    def neighbourhoods(self, mixture: Mixture, epoch: int, places: np.ndarray) -> np.ndarray:
        nodes = self._config.dataset.num_canonical_nodes
        if mixture.is_joint or nodes == 1:
            return places % nodes
        interleaving, neighbourhoods = Interleaving(mixture), np.zeros_like(places)
        sources, positions = interleaving.draws(places[places < interleaving.filled_places(epoch)], epoch)
        for source in np.unique(sources).tolist():
            own = np.flatnonzero(sources == source)
            offsets = [offsets for _, offsets in _by_pass(mixture.shares[source], positions[own])]
            neighbourhoods[own] = np.concatenate(offsets) % nodes
        return neighbourhoods

    def _is_open(self, source: int) -> bool:
        return source in self._packs

    def _places_of_pass(self, source: int) -> int:
        return self._records[source].weighed_tokens

    def _draw_joint(self, mixture: Mixture, epoch: int, places: np.ndarray) -> Draws:
        all_samples = self._joint_order(mixture.joint_passes).at(epoch, places).indices
        sources, samples = find_in_runs(self._bounds, all_samples)
        if not self._config.dataset.packing:
            return Draws(sources, samples, places)
        parts = [np.empty((3, 0), np.int64)]
        for source in filter(self._is_open, np.unique(sources).tolist()):
            indices, sample_indices = self._indices_in(source, samples[sources == source])
            parts.append(np.stack([np.full(len(indices), source), indices, places[sources == source][sample_indices]]))
        table = np.concatenate(parts, axis=1)
        return Draws(*table[:, np.argsort(table[2], kind="stable")])

    def _draw_source(
        self, source: int, share: Share, positions: np.ndarray, epoch_span: tuple[int, int], joint_end: JointEnd | None
    ) -> tuple[np.ndarray, np.ndarray]:
        samples = []
        for number, offsets in _by_pass(share, positions):
            if number < 0:
                size = (share.cursor.leftovers or [])[number]
                samples.append(self._leftovers(joint_end, source, number, size)[offsets])
            else:
                samples.append(self._stream_order(source).at(number + 1, offsets).indices)
        return self._indices_in(source, np.concatenate(samples))

    def _leftover_sizes(self, joint_end: JointEnd, source: int) -> tuple[int, list[int]]:
        passes_begun, unseen = self._unseen(joint_end, source)
        return passes_begun, list(map(len, unseen))

    def _joint_bounds(self, source_count: int) -> np.ndarray:
        return self._bounds[: source_count + 1]

    def _joint_items(self, passes: tuple[float, ...], epoch: int, end: int | None) -> Iterator[np.ndarray]:
        order = self._joint_order(passes)
        end = order.size(epoch) if end is None else end
        for first in range(0, end, _SAMPLES_IN_A_SCAN):
            yield order.at(epoch, np.arange(first, min(first + _SAMPLES_IN_A_SCAN, end))).indices

    def _indices_in(self, source: int, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the dataset's indices in these rows or packs of a stream, and for each the index of its sample."""
        packs = self._packs[source]
        return packs.examples_in(samples) if packs else (samples, np.arange(len(samples)))

    def _make_joint_order(self, passes: tuple[float, ...]) -> StreamOrder:
        records = self._records[: len(passes)]
        chosen = [round(count * record.weighed_tokens) for count, record in zip(passes, records, strict=True)]
        return StreamOrder(self._config, [record.shard_sizes for record in records], 1, chosen, records[0].seed)

    def _make_stream_order(self, source: int) -> StreamOrder:
        record, seed = self._records[source], int(derive_key("stream", self._config.seed, source)) >> 33
        return StreamOrder(self._config, [record.shard_sizes], 1, [record.weighed_tokens], seed)

    def _order_leftovers(self, joint_end: JointEnd, source: int, number: int, size: int) -> np.ndarray | CheckedArray:
        """Put what an unfinished pass lacks in the stream's own order, with the canonical nodes taking turns."""
        order = self._stream_order(source)

        def make() -> np.ndarray:
            places = np.arange(order.size(0))
            samples = order.at(0, places).indices
            is_lacking = np.isin(samples, self._unseen(joint_end, source)[1][number], kind="table")
            samples, nodes = samples[is_lacking], order.neighbourhoods(0, places[is_lacking])
            turns = expand(np.bincount(nodes))[1]
            return samples[np.argsort(nodes, kind="stable")][np.argsort(turns, kind="stable")]

        name = digest([self._joint_order(joint_end.passes).file_name, order.file_name, joint_end, source, number])
        return kept_order(self._config.dataset.cache, f"{name}/leftovers", size, make)


def joint_mixture(records: Sequence[SourceRecord], shares: Sequence[Share], chosen: Sequence[int]) -> Mixture:
    """Return the mixture in which Streaming chooses so many samples of each stream for an epoch."""
    shares = [
        share.model_copy(update={"places": record.weighed_tokens, "rate": float(count)})
        for record, share, count in zip(records, shares, chosen, strict=True)
    ]
    return Mixture(shares=shares, size=sum(chosen), first_size=sum(chosen), is_joint=True, version=ORDER_VERSION)


def _by_pass(share: Share, positions: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the number of each pass that these ascending positions fall in, and their offsets in it."""
    done = 0
    while done < len(positions):
        number, start, end = pass_at(share, int(positions[done]))
        pass_done = int(np.searchsorted(positions, end))
        yield number, positions[done:pass_done] - start
        done = pass_done
