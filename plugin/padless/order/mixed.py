"""The order of prepared sources or of streams, whose mixture may change in mid-run."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from padless.data.concat import ConcatDataset
from padless.order import past_sources
from padless.order.changes import change, describe_content, share_changes
from padless.order.interleaving import Interleaving
from padless.order.mixtures import Mixture, Share, SourceRecord
from padless.order.order import DEFAULT_ORDER, Order, Picks
from padless.order.planner import MixturePlanner, passes_made
from padless.order.source_pool import SourcePool
from padless.util.errors import warn_once
from padless.util.json_value import JsonValue


@dataclass(frozen=True)
class MixedOrder(Order):
    """Each place is drawn from the mixture that holds there. A change of mixture gives a new object."""

    pool: SourcePool
    records: list[SourceRecord]  # Every source that the run has had.
    mixtures: list[Mixture]  # In order of time.
    first_batch_size: int

    name = DEFAULT_ORDER

    def __post_init__(self) -> None:
        object.__setattr__(self, "keys_followed", self.pool.keys_followed)

    @classmethod
    def first(cls, pool: SourcePool, batch_size: int) -> "MixedOrder":
        """Return the order of a new run."""
        planner, config = pool.planner(pool.records, batch_size), pool.config
        if config.keys.evaluation or (not config.stages and planner.can_be_joint(pool.shares)):
            return cls(pool, pool.records, [planner.joint(pool.shares)], batch_size)
        return cls(pool, pool.records, [planner.following([], 0, 0, pool.shares)], batch_size)

    def of_unlisted(self, data_digest: str, settings: Mapping[str, JsonValue], batch_size: int) -> "MixedOrder":
        """Return the order of a checkpoint that lists no sources. It has no mixture if they cannot be identified."""
        identified = self.pool.joint_mixture_of(data_digest, settings, batch_size)
        if identified is None:
            return MixedOrder(self.pool, [], [], batch_size)
        return MixedOrder(self.pool, identified[0], [identified[1]], batch_size)

    def latest(self) -> "MixedOrder":
        """Return an order that is the same from the last mixture on. It forgets most others, so it is small."""
        # The first two say what a joint mixture has left of its passes.
        return replace(self, mixtures=[*self.mixtures[:2], *self.mixtures[2:][-1:]])

    def size(self, epoch: int) -> int:
        return self._last_of(epoch).size_of(epoch)

    def filled_places(self, epoch: int) -> int:
        mixture = self._last_of(epoch)
        return Interleaving(mixture).filled_places(epoch) if mixture.empty_rate else mixture.size_of(epoch)

    def neighbourhoods(self, epoch: int, places: np.ndarray) -> np.ndarray:
        mixture = self.mixtures[bisect.bisect_right(self._starts, (epoch, places[0])) - 1]
        return self._planner.neighbourhoods(mixture, epoch, places)

    def at(self, epoch: int, places: np.ndarray) -> Picks:
        parts, done = [np.empty((2, 0), np.int64)], 0
        while done < len(places):
            following = bisect.bisect_right(self._starts, (epoch, places[done]))
            end = len(places)
            if following < len(self._starts) and self._starts[following][0] == epoch:
                end = int(np.searchsorted(places, self._starts[following][1]))
            sources, examples, drawn_places = self._planner.draw(self.mixtures, following - 1, epoch, places[done:end])
            firsts = self._dataset_and_firsts[1][sources]
            parts.append(np.stack([firsts + examples, drawn_places])[:, firsts >= 0])
            done = end
        return Picks(*np.concatenate(parts, axis=1))

    def fingerprint(self) -> dict[str, object]:
        return self.pool.fingerprint()

    def whole_passes(self) -> list[int] | None:
        first, passes = self.mixtures[0], [share.passes for share in self.pool.shares]
        if any(count % 1 for count in first.joint_passes):  # Streaming's rounding may have moved a row.
            return None
        is_exact = first.is_joint or all(share.quota is not None for share in first.shares)
        if len(self.mixtures) > 1 or not is_exact or any(count % 1 for count in passes):
            return None
        return [int(count) for count in passes]

    def indices_per_place(self) -> float:
        return self._mean_per_place([record.examples for record in self.records])

    def tokens_per_place(self) -> float:
        """Return the mean tokens of a place in the last mixture."""
        return self._mean_per_place(self.pool.tokens_of(self.records))

    def tokens_before(self, epoch: int, place: int) -> int:
        """Estimate the tokens before a place of the last mixture, from the passes that have been made."""
        tokens, total = self.pool.tokens_of(self.records), 0.0
        ends = [*self._starts[1:], (epoch, place)]
        for mixture, end in zip(self.mixtures, ends, strict=True):
            total += np.dot(passes_made(mixture, *end), tokens[: len(mixture.shares)])
        return round(total)

    @property
    def dataset(self) -> ConcatDataset:
        """What the order's indices point into: the present sources, and then any of the past that are open."""
        return self._dataset_and_firsts[0]

    @property
    def missing_sources(self) -> list[int]:
        """The recorded sources whose data is not open. Their places hold nothing."""
        return np.flatnonzero(self._dataset_and_firsts[1] < 0).tolist()

    def passes_at(self, epoch: int, places: np.ndarray) -> np.ndarray:
        """Return how much of a pass over each recorded source these places hold. All the sources must be open."""
        firsts, examples = self._dataset_and_firsts[1], np.array([record.examples for record in self.records])
        indices = np.sort(self.at(epoch, places).indices)
        return (np.searchsorted(indices, firsts + examples) - np.searchsorted(indices, firsts)) / examples

    def changes(self) -> list[str]:
        """List how the YAML's sources and shares differ from those of the last mixture."""
        if not self.mixtures:
            present = " and ".join(map(describe_content, self.pool.records))
            return [change("data", "other than any here or in the cache", present)]
        return share_changes(self.records, self.mixtures[-1].shares, self.pool.records, self.pool.shares)

    def present_names(self) -> dict[str, str]:
        """Map the recorded name of each active source that is still there to its name in the YAML."""
        return {
            record.name: self.pool.records[present].name
            for record, share, present in zip(self.records, self.mixtures[-1].shares, self._present, strict=False)
            if share.passes and present is not None
        }

    def with_present_sources(self) -> "MixedOrder":
        """Return the same order, with the YAML's names and keys on its records, and records for new sources."""
        records = [
            record if present is None else self.pool.records[present].model_copy(update={"seed": record.seed})
            for record, present in zip(self.records, self._present, strict=True)
        ]
        recorded = set(self._present)
        added = [record for present, record in enumerate(self.pool.records) if present not in recorded]
        return replace(self, records=records + added)

    def with_present_shares(self, epoch: int, place: int) -> "MixedOrder":
        """Return the order that goes on from this place with the YAML's sources and shares."""
        active = {
            record.name for record, share in zip(self.records, self.mixtures[-1].shares, strict=False) if share.passes
        }
        order = self.with_present_sources()
        for record in order.records[len(self.records) :]:
            if record.name in active:
                warn_once(
                    f"The data of `{record.name}` has changed since the checkpoint, so that source starts afresh."
                )
        wanted = [Share(passes=0) if present is None else self.pool.shares[present] for present in order._present]
        return replace(order, mixtures=[*self.mixtures, order._planner.following(self.mixtures, epoch, place, wanted)])

    def reweighted(self, epoch: int, place: int, weights: Mapping[str, float]) -> "MixedOrder":
        """Return the order that goes on from this place with these weights, by the sources' names in the YAML."""
        by_record = [0 if present is None else weights[self.pool.records[present].name] for present in self._present]
        return replace(
            self, mixtures=[*self.mixtures, self._planner.reweighted(self.mixtures, epoch, place, by_record)]
        )

    @cached_property
    def _planner(self) -> MixturePlanner:
        return self.pool.planner(self.records, self.first_batch_size)

    @cached_property
    def _present(self) -> list[int | None]:
        """For each recorded source, its number in the YAML, or None."""
        return past_sources.match(self.records, self.pool.records)

    @cached_property
    def _starts(self) -> list[tuple[int, int]]:
        return [(mixture.epoch, mixture.place) for mixture in self.mixtures]

    @cached_property
    def _dataset_and_firsts(self) -> tuple[ConcatDataset, np.ndarray]:
        """The dataset, and the first index of each recorded source in it, or -1."""
        dataset, numbers = self.pool.dataset, list(self._present)
        for source, record in enumerate(self.records if self.pool.reopens_past_sources else ()):
            past = self.pool.past_dataset(record) if numbers[source] is None else None
            if past is not None:
                numbers[source] = len(dataset.sources)
                dataset = ConcatDataset([*dataset.names, record.name], [*dataset.sources, past])
        return dataset, np.array([-1 if number is None else dataset.bounds[number] for number in numbers])

    def _last_of(self, epoch: int) -> Mixture:
        return self.mixtures[bisect.bisect_right(self.mixtures, epoch, key=lambda mixture: mixture.epoch) - 1]

    def _mean_per_place(self, amounts: Sequence[float]) -> float:
        mixture = self.mixtures[-1]
        amounts = amounts[: len(mixture.shares)]
        if mixture.is_joint:
            return float(np.dot(amounts, mixture.joint_passes) / mixture.size)
        means = [amount / max(share.places, 1) for amount, share in zip(amounts, mixture.shares, strict=True)]
        return float(np.average(means, weights=[share.rate for share in mixture.shares]))
